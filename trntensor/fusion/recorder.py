"""Running a function once on tracers, under torch's function mode, to record what it does."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trntensor.compiler.context import context_of
from trntensor.compiler.pipeline import Executable
from trntensor.contract.einsum import einsum
from trntensor.errors import CastingError
from trntensor.fusion import inference
from trntensor.fusion.calls import Call, Window, Write, name_of, reusing_writes
from trntensor.fusion.effects import EffectTracker, OpEffects, with_index
from trntensor.fusion.errors import CaptureError, Unrecordable, frames, user_line
from trntensor.fusion.lowering import Unfused, lower, lower_in_place
from trntensor.fusion.options import CaptureOptions, contraction
from trntensor.fusion.rng import default_generators
from trntensor.fusion.tracer import Memory, Tracer, meta_like, stride_order
from trntensor.fusion.treespec import builder, flatten, objects_in
from trntensor.ir.equation import Equation, identity, shaped
from trntensor.ir.graph import Graph
from trntensor.ir.ops import BINARY, CALL, CONTRACT, PICK, VIEW
from trntensor.ir.program import Program, Step
from trntensor.ir.types import TensorType, dtype_name
from trntensor.nki.backend import get_backend
from trntensor.nki.launch import memory_order
from trntensor.runtime.dtypes import CPU, WIDE_DTYPES, is_inexact
from trntensor.runtime.operands import needs_gradient, type_of
from trntensor.runtime.storage import as_tensor
from trntensor.torch_internals import mark_as_parameter, storage_id

ARGUMENT = "an argument"
CLOSED_OVER = "a tensor that it closes over"

# Whether these give a view depends on a layout that a replay need not keep.
_VIEWS_OR_COPIES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_MAY_ALIAS = {*_VIEWS_OR_COPIES, "unflatten", "to", "cpu"}
_FILLS = {
    torch.zeros: torch.zeros,
    torch.zeros_like: torch.zeros,
    Tensor.new_zeros: torch.zeros,
    torch.ones: torch.ones,
    torch.ones_like: torch.ones,
    Tensor.new_ones: torch.ones,
}


class Recorder(TorchFunctionMode):
    """Turns each torch call into steps. `tensors` are the real inputs, in the order of the program's."""

    def __init__(self, options: CaptureOptions) -> None:
        super().__init__()
        self.options = options
        self._constants: set[int] = set()  # the values that depend on no input and no random number
        self.graph = Graph()
        self.tensors: list[Tensor] = []
        self.tracker = EffectTracker()
        self.failure: CaptureError | Unrecordable | None = None
        self.generators: set[torch.Generator] = set()  # those that it may have drawn from
        self._lifted: dict[int, tuple[object, Tracer]] = {}
        self._fills: dict[int, int] = {}
        self._backend, self._grad_enabled = get_backend(), torch.is_grad_enabled()

    def add_input(self, tensor: Tensor, owner: str) -> Tracer:
        if not inference.is_ordinary(tensor):
            raise Unrecordable(f"it uses a {type(tensor).__name__} of layout {tensor.layout}")
        if inference.changes_meaning():
            raise Unrecordable(f"{user_line()} is under autocast or one of torch.func's transforms")
        wanted = tensor.requires_grad and self._grad_enabled
        kind = type_of(tensor).but(tracked=wanted, strides=tensor.stride())
        kind = kind if kind.format == "parts" else kind.but(format="tensor")
        self.tensors.append(tensor)
        value, meta = self.graph.add_input(kind), meta_like(tensor)
        if (cast := self._cast(value, owner)) != value:
            value, meta = cast, meta.to(self.graph.types[cast].dtype)
        tracer = self._tracer(value, meta, Memory(value, meta, owner))
        mark_as_parameter(tracer, isinstance(tensor, torch.nn.Parameter))
        tracer.python_attributes = frozenset(vars(tensor))
        return tracer

    def finish(self, results: Sequence[Any], may_view_arguments: bool) -> Program:
        """The recording that gives these results, which share memory only where eager torch's would."""
        values = []
        holders: dict[int, Memory] = {}
        for result in map(self._lift, results):
            value = self._current(result)
            source = self.graph.memory_of(value)
            may_share = may_view_arguments and result.memory.owner == ARGUMENT
            is_foreign = not may_share and (
                self.graph.steps[source] is None or result.memory.owner is not None
            )
            if is_foreign or not may_share and holders.setdefault(source, result.memory) is not result.memory:
                call = Call(torch.clone, flatten(((result,), {}), []))
                step = Step(shaped(result.meta.shape), (value,), CALL, (call,), line="its end")
                value = self.graph.append(step, self.graph.types[value])
            values.append(self._cast(value, "a result"))
        return reusing_writes(self.graph.finish(values))

    def _cast(self, value: int, name: str) -> int:
        """A floating-point value in the dtype that the whole function computes in, if it has one."""
        kind, dtype = self.graph.types[value], self.options.dtype
        if dtype is None or kind.dtype == dtype or not is_inexact(kind.dtype):
            return value
        if kind.dtype.is_complex and not dtype.is_complex:
            raise CastingError(f"capture: dtype={dtype_name(dtype)} would drop the imaginary part of {name}")
        # Tiles hold 16-bit values in float32, and would skip the rounding. Only a transfer can split float64.
        if dtype.itemsize < 4 or (kind.resident and {dtype, kind.dtype} & set(WIDE_DTYPES)):
            return self.graph.transfer(value, dtype=dtype)
        return self.graph.add(
            Step(identity(kind.shape), (value,), "cast", (None,), line="its start"), kind.but(dtype=dtype)
        )

    def release(self) -> None:
        """Let go of the inputs, which a tracer that the function stored would otherwise keep alive."""
        self.tensors = [torch.empty(0, device="meta")] * len(self.tensors)
        self._lifted.clear()

    def constant(self, tensor: Tracer) -> Tensor | None:
        """The data of a tracer, if it depends on no input."""
        return self._evaluate([tensor])[0].clone() if self._current(tensor) in self._constants else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with self.tracker.tracking(OpEffects(on_meta=False)):
                return self._note_layout(func, args, kwargs or {}, self._record(func, args, kwargs or {}))
        except (CaptureError, Unrecordable) as failure:
            self.failure = self.failure or failure  # torch's argument parser, or the user, may swallow it
            raise

    def _note_layout(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Track the tensors whose strides are unspecified, and the reshapes that may be views of them."""
        if not isinstance(result, Tracer):
            return result
        if func is einsum and kwargs.get("order") is None and kwargs.get("out") is None:
            is_view = any(isinstance(arg, Tracer) and arg.memory is result.memory for arg in args)
            result.memory.has_unknown_layout |= not is_view
        elif name_of(func) in _VIEWS_OR_COPIES and args and isinstance(args[0], Tracer):
            memory = args[0].memory
            if memory.has_unknown_layout and sum(extent > 1 for extent in args[0].meta.shape) > 1:
                memory.possible_aliases = group = memory.possible_aliases or [memory]
                meta = torch.empty(result.meta.shape, dtype=result.meta.dtype, device="meta")
                group.append(
                    Memory(result.value, meta, None, has_unknown_layout=True, possible_aliases=group)
                )
                return self._tracer(result.value, meta, group[-1])
        return result

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.type and len(args) == 2 and isinstance(args[1], torch.dtype):
            func = Tensor.to
        name = name_of(func)
        if isinstance(device := kwargs.get("device"), str | torch.device):
            indexed = with_index(torch.device(device))  # the function may have selected another GPU
            kwargs = kwargs if indexed == torch.device(device) else {**kwargs, "device": indexed}
        leaves: list[Any] = []
        if func is torch.tensor and args and isinstance(args[0], np.ndarray):
            func, kwargs = torch.asarray, {**kwargs, "copy": True}  # the array is about to become a tensor
        spec = flatten((tuple(args), kwargs), leaves)
        operands = [self._lift(leaf) for leaf in leaves]
        args, kwargs = builder(spec)(operands)
        for operand in operands:
            self._current(operand)
        if operands and name in inference.PLACE_QUERIES and len(args) == 1 and not kwargs:
            return inference.PLACE_QUERIES[name](operands[0].kind)
        if name in inference.READS_DATA:
            return self._read_data(func, spec, operands)
        if operands:
            self._check_modes(name, kwargs, operands)

        backend = None if get_backend() == self._backend else get_backend()
        # Under another precision, a sum is scaled and added to before it is rounded, which only einsum does.
        is_whole = (
            func is einsum
            and self.options.shared.precision != "fast"
            and (kwargs.get("alpha", 1), kwargs.get("beta", 0)) != (1, 0)
        )
        if backend is None and not is_whole:
            with suppress(Unfused):
                return lower(self._emit, func, args, kwargs)
            with suppress(Unfused):
                result = lower_in_place(self._emit, func, args, kwargs)
                return self._replace(args[0] if kwargs.get("out") is None else kwargs["out"], result)
        if (passed := self.options.passed_to(func, kwargs)) != {}:
            spec = flatten((tuple(args), kwargs | passed), operands := [])
        call = Call(func, spec, backend)
        generators = {item for item in objects_in(spec) if isinstance(item, torch.Generator)}
        generators.update(default_generators(operand.kind.device for operand in operands))
        inferred = inference.infer(call, operands, self.tracker, self._evaluate, generators | self.generators)
        if inferred.effects.random:
            self.generators.update(generators, default_generators(filter(None, [inferred.effects.device])))
        written = [operand for operand in operands if storage_id(operand.meta) in inferred.effects.written]
        if written or inferred.effects.reshapes_in_place:
            target = kwargs.get("out", (written or operands)[0])
            self._write(call, operands, target, inferred)
            return None if name == "__setitem__" else target
        if inferred.effects.random:
            call = replace(call, memory_orders=tuple(stride_order(operand.meta) for operand in operands))
        if inferred.metas or (inferred.effects.computes and inferred.gives_nothing):
            results = self._call(call, operands, inferred, passed.get("memory_limit"))
            if func in _FILLS and results[0].meta.numel() > 1 and not kwargs.get("requires_grad"):
                self._note_fill(_FILLS[func], results[0])
            return inferred.build(results)
        if inferred.measured and operands:
            return self._read_data(func, spec, operands)
        return inferred.build([])

    def _note_fill(self, make: Any, tensor: Tracer) -> None:
        """Let arithmetic read zeros or ones as a broadcast scalar, so that the tensor is never filled."""
        if tensor.kind.device.type in ("cpu", "meta") and not tensor.kind.resident:
            number = self._record(make, ((),), {"dtype": tensor.meta.dtype, "device": tensor.kind.device})
            self._fills[tensor.value] = lower(
                self._emit, Tensor.expand, (number, *tensor.meta.shape), {}
            ).value

    def _check_modes(self, name: str, kwargs: dict[str, Any], operands: Sequence[Tracer]) -> None:
        if name in inference.NOT_RECORDED or kwargs.get("requires_grad"):
            raise Unrecordable(f"{user_line()} uses `{name}`, which reaches autograd or memory directly")
        if name.startswith("as_strided") and self.graph.steps[operands[0].value] is not None:
            raise Unrecordable(f"{user_line()} depends on the layout of an intermediate")
        if inference.changes_meaning():
            raise Unrecordable(f"{user_line()} is under autocast or one of torch.func's transforms")
        if torch.is_grad_enabled() and not self._grad_enabled and any(t.requires_grad for t in self.tensors):
            raise Unrecordable(f"{user_line()} turns on the gradients that its caller turned off")
        if not torch.is_grad_enabled() and any(operand.kind.tracked for operand in operands):
            modules = (frame.f_globals.get("__name__") for frame in frames())
            if "torch.autograd.function" in modules:
                raise Unrecordable(f"{user_line()} is in an autograd.Function, which has its own backward")

    def _lift(self, leaf: Any) -> Tracer:
        """The tracer of any tensor or array that the function touches."""
        if isinstance(leaf, Tracer) and leaf.recorder is self:
            return leaf
        if isinstance(leaf, np.ndarray):  # the function may fill it anew before the step runs
            return self.add_input(as_tensor(leaf.copy()), CLOSED_OVER)
        if id(leaf) not in self._lifted:
            tensor = leaf.escaped() if isinstance(leaf, Tracer) else leaf
            self._lifted[id(leaf)] = leaf, self.add_input(tensor, CLOSED_OVER)
        return self._lifted[id(leaf)][1]

    def _tracer(self, value: int, meta: Tensor, memory: Memory, has_known_offset: bool = True) -> Tracer:
        result = Tracer(meta, self.graph.types[value])
        result.meta, result.memory, result.has_known_offset, result.recorder = (
            meta,
            memory,
            has_known_offset,
            self,
        )
        self._assign(result, value)
        return result

    def _assign(self, tensor: Tracer, value: int) -> None:
        tensor.value, tensor.kind, tensor.version = value, self.graph.types[value], tensor.memory.writes
        step = self.graph.steps[value]
        tensor.line, tensor.may_alias = ("its start", False) if step is None else (step.line, step.aliases)

    def _result(self, value: int, meta: Tensor, operands: Sequence[Tracer]) -> Tracer:
        for operand in operands:
            if storage_id(operand.meta) == storage_id(meta):
                same_kind = meta.dtype == operand.meta.dtype and not (meta.is_conj() or meta.is_neg())
                return self._tracer(value, meta, operand.memory, operand.has_known_offset and same_kind)
        is_unknown = any(operand.memory.has_unknown_layout for operand in operands)
        return self._tracer(value, meta, Memory(value, meta, None, has_unknown_layout=is_unknown))

    def _current(self, tensor: Tracer) -> int:
        """A tensor's value, after whatever has been written to its memory through other views."""
        memory = tensor.memory
        if memory.may_be_overwritten:
            raise Unrecordable(
                f"whether a write reaches the tensor made at {tensor.line} depends on the strides of "
                "an einsum's result, which only `order` fixes"
            )
        if tensor.version != memory.writes:
            value, window = memory.value, self._window(tensor)
            if not _spans_memory(tensor):
                step = Step(shaped(window.shape), (value,), CALL, (window,), aliases=True)
                value = self._add(step, self.graph.types[value].like(window.shape))
            self._assign(tensor, value)
        return tensor.value

    def _window(self, tensor: Tracer) -> Window:
        base, meta = tensor.memory.meta, tensor.meta
        order = memory_order(base)
        if not (
            tensor.has_known_offset and base.permute(order).is_contiguous() and base.storage_offset() == 0
        ):
            raise Unrecordable(f"{user_line()} needs a write to be seen through a view of another kind")
        return Window(order, tuple(meta.shape), meta.stride(), int(meta.storage_offset()))

    def _read(self, tensor: Tracer) -> int:
        """The value for a step to read: under `no_grad`, one through which no gradient flows."""
        value = self._current(tensor)
        if torch.is_grad_enabled() or not tensor.kind.tracked:
            return value
        call = Call(torch.detach, flatten(((tensor,), {}), []))
        step = Step(shaped(tensor.meta.shape), (value,), CALL, (call,), aliases=True)
        return self._add(step, tensor.kind.but(tracked=False))

    def _type(self, values: Sequence[int], meta: Tensor, **more: Any) -> TensorType:
        """The type of a step's result, which eager torch would make like `meta`."""
        read = [self.graph.types[value] for value in values]
        away = max(read, key=lambda kind: (kind.resident, kind.device.type != "cpu"), default=None)
        tracked = any(kind.tracked for kind in read) and is_inexact(meta.dtype)
        kind = TensorType(tuple(meta.shape), meta.dtype, CPU, tracked=tracked, strides=meta.stride())
        return (kind if away is None else kind.but(device=away.device, place=away.place)).but(**more)

    def _add(self, step: Step, kind: TensorType) -> int:
        value = self.graph.add(step.but(line=user_line()), kind)
        if not step.effect and self._constants.issuperset(step.operands):
            self._constants.add(value)
        return value

    def _emit(
        self, op: str, equation: Equation, operands: Sequence[Tracer], meta: Tensor, constants: Any = ()
    ) -> Tracer:
        values = tuple(map(self._read, operands))
        if op in BINARY and not set(values) <= self._fills.keys():
            values = tuple(self._fills.get(value, value) for value in values)
        step, kind = Step(equation, values, op, constants), self._type(values, meta)
        if op == CONTRACT and not any(storage_id(operand.meta) == storage_id(meta) for operand in operands):
            step, kind = contraction(step, [self.graph.types[value] for value in values], kind, self.options)
        else:
            step = step.but(aliases=op in (VIEW, CONTRACT, "contiguous", "conj"))
        return self._result(self._add(step, kind), meta, operands)

    def _call(
        self, call: Call, operands: Sequence[Tracer], inferred: inference.Inferred, limit_bytes: int | None
    ) -> list[Tracer]:
        metas, values = inferred.metas, tuple(map(self._read, operands))
        shapes = tuple(tuple(meta.shape) for meta in metas)
        call = replace(call, several=not inferred.is_one_tensor, shapes=shapes if inferred.measured else None)
        memories = {storage_id(operand.meta) for operand in operands}
        aliases = call.name in _MAY_ALIAS or any(storage_id(meta) in memories for meta in metas)
        more = dict(inferred.place)
        # A decomposition among the arguments brings in its factors' gradients.
        factors = [
            tensor
            for item in objects_in(call.spec)
            if hasattr(item, "as_network")
            for tensor in item.as_network()[0]
        ]
        if call.name in ("detach", "data") or needs_gradient(factors):
            more["tracked"] = needs_gradient(factors)
        first = metas[0] if metas else torch.empty((), device="meta")
        kind = self._type(values, first, **more)
        kind = kind.like((), format="list") if call.several else kind
        step = Step(shaped(kind.shape), values, CALL, (call,), aliases=aliases and bool(operands))
        step = step.but(
            effect=inferred.effects.random or not metas, checked=inferred.measured, scratch_bytes=limit_bytes
        )
        value = self._add(step, kind)
        results = []
        for position, meta in enumerate(metas):
            picked = value
            if call.several:
                pick = Step(shaped(meta.shape), (value,), PICK, (position,), aliases=step.aliases)
                picked = self._add(pick, self._type(values, meta, **more))
            results.append(self._result(picked, meta, operands))
            results[-1].has_known_offset &= not (inferred.measured and aliases)
        return results

    def _check_writable(self, target: Tracer) -> None:
        if target.memory.owner is not None:
            raise CaptureError(
                f"{user_line(quoted=True)} writes into {target.memory.owner}, which a captured function may "
                "not do. Compute a new tensor and return it, or clone this one first."
            )
        if target.kind.tracked and not torch.is_grad_enabled():
            raise Unrecordable(f"{user_line()} writes under no_grad into a tensor that has a gradient")

    def _replace(self, target: Any, result: Tracer) -> Tracer:
        """Make an in-place operation on a whole tensor an ordinary step, which can fuse."""
        self._check_writable(target)
        if not _spans_memory(target) or (result.meta.shape, result.meta.dtype) != (
            target.meta.shape,
            target.meta.dtype,
        ):
            raise Unfused
        target.memory.write(result.value)
        return target

    def _write(
        self, call: Call, operands: Sequence[Tracer], target: Any, inferred: inference.Inferred
    ) -> None:
        for operand in operands:
            if operand is target or storage_id(operand.meta) in inferred.effects.written:
                self._check_writable(operand)
        if inferred.effects.reshapes_in_place or not isinstance(target, Tracer):
            raise Unrecordable(f"{user_line()} changes a tensor's shape in place, or writes several at once")
        memory = target.memory
        others = {storage_id(operand.meta) for operand in operands} - {storage_id(target.meta)}
        if others & inferred.effects.written or any(
            storage_id(meta) != storage_id(target.meta) for meta in inferred.metas
        ):
            raise Unrecordable(f"{user_line()} has more results than the one tensor that it writes")
        positions = tuple(position for position, operand in enumerate(operands) if operand is target)
        write = Write(call, self._window(target), positions)
        values = (memory.value, *(self._read(operand) for operand in operands if operand is not target))
        base = self.graph.types[memory.value]
        step = Step(shaped(memory.meta.shape), values, CALL, (write,), effect=inferred.effects.random)
        memory.write(self._add(step, self._type(values, memory.meta, device=base.device, place=base.place)))

    def _read_data(self, func: Any, spec: Any, operands: Sequence[Tracer]) -> Any:
        tensors = [self.constant(operand) for operand in operands]
        if any(tensor is None for tensor in tensors):
            raise CaptureError(
                f"{user_line(quoted=True)} needs a tensor's values in Python (`{name_of(func)}`), so what "
                "the function does would depend on data. Keep them in tensors, choose with torch.where, or "
                "move this line out of the captured function."
            )
        args, kwargs = builder(spec)(tensors)
        return func(*args, **kwargs)

    def _evaluate(self, operands: Sequence[Tracer]) -> list[Tensor]:
        values = [self._current(operand) for operand in operands]
        # Every earlier draw moves the generator, so all are repeated, read or not.
        draws = bool(self.generators) and not self._constants.issuperset(values)
        program = self.graph.finish(values, effects=draws)
        with torch.no_grad():
            return Executable(program, context_of(self.tensors))(*self.tensors)


def _spans_memory(tensor: Tracer) -> bool:
    """Whether a tensor is the whole of its memory, in that memory's own order."""
    meta, base = tensor.meta, tensor.memory.meta
    return tensor.has_known_offset and (meta.shape, meta.stride()) == (base.shape, base.stride())
