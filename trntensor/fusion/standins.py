"""The tensors that a function sees while it is recorded: they have a shape and a place, and no data."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trntensor.fusion.graph import Facts
from trntensor.fusion.refusals import CaptureError, user_line
from trntensor.fusion.structure import builder, flatten


@dataclass
class Memory:
    """What would be one allocation in eager torch. A write gives it a new value."""

    value: int
    meta: Tensor  # the tensor that first held it
    owner: str | None  # whose it is, if the function did not make it
    writes: int = 0


class _Recorder(Protocol):
    def constant(self, tensor: "StandIn") -> Tensor | None: ...


class StandIn(Tensor):
    """One tensor of the function being recorded. `meta` lies in its memory as eager torch would put it."""

    __module__ = "torch"  # opt_einsum and its kin pick a library by the module of an operand's class

    value: int
    facts: Facts
    meta: Tensor
    memory: Memory
    writes_seen: int  # how many of its memory's writes `value` includes
    placed: bool  # whether `meta` really tells where in that memory it lies
    recorder: _Recorder
    _data: Tensor | None = None

    @staticmethod
    def __new__(cls, meta: Tensor, facts: Facts) -> "StandIn":
        return Tensor._make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device=facts.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only outside a recording, by a stand-in that the function stored somewhere."""
        leaves: list[Any] = []
        build = builder(flatten((args, kwargs or {}), leaves))
        if not any(isinstance(leaf, StandIn) for leaf in leaves):
            raise CaptureError(f"{user_line(quoted=True)} uses a tensor that was left over from a recording")
        args, kwargs = build([leaf.escaped() if isinstance(leaf, StandIn) else leaf for leaf in leaves])
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(func, types, args, kwargs)

    def escaped(self) -> Tensor:
        """The data of a stand-in that outlived its recording, as a table built on first use may."""
        if self._data is None:
            self._data = self.recorder.constant(self)
        if self._data is None:
            raise CaptureError(
                f"{user_line(quoted=True)} uses a tensor that a captured function made at {self.facts.line} "
                "and stored outside itself. A replay runs no Python and so stores nothing: return it instead."
            )
        return self._data

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<tensor being recorded: shape {tuple(self.meta.shape)}, {self.meta.dtype}>"


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def memory_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
