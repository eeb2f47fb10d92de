"""How results are pickled, so that `torch.load` takes them with its default `weights_only=True`.

A file holds plain data, tensors, and calls of `restore`. Files name that function, so it must never move.
Torch is imported only on use: `allow_loading` runs while the rest of the package is still unloaded.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from trntensor.errors import EinsumError, prefixed

VERSION = 1
_TORCH_PROTOCOL = 2  # torch.save's, and the only one that a default torch.load reads
_RESULTS = "trntensor.decompose.results"
_HOMES = {
    "Leg": "trntensor.structure.leg",
    "BlockTensor": "trntensor.contract.blocks.tensor",
    **dict.fromkeys(("CPResult", "TuckerResult", "TTResult"), _RESULTS),
}


class Saved:
    """Pickles as the keywords of `_restored`, which must check them: a file may hold anything."""

    def _saved(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _restored(cls, **fields: Any) -> Any:
        return cls(**fields)

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = type(self)
        if _HOMES.get(kind.__name__) != kind.__module__:  # a user's subclass
            return super().__reduce_ex__(protocol)
        fields = self._saved()
        if protocol == _TORCH_PROTOCOL:
            fields = {name: _without_arrays(value) for name, value in fields.items()}
        return restore, (kind.__name__, VERSION, fields)


def restore(kind: Any, version: Any, fields: Any) -> Any:
    if type(kind) is not str or kind not in _HOMES:
        raise EinsumError(f"the file holds a {kind!r:.40}, which this version of trntensor does not know")
    if type(version) is not int or version != VERSION:
        raise EinsumError(
            f"the saved {kind} is in format {version!r:.40}, and this trntensor reads {VERSION}"
        )
    try:
        if type(fields) is not dict:
            raise EinsumError(f"its fields are a {type(fields).__name__}")
        return getattr(import_module(_HOMES[kind]), kind)._restored(**fields)
    except EinsumError as error:
        raise prefixed(error, f"the saved {kind} is damaged") from None
    except TypeError as error:  # fields that are missing, unknown or of another type
        raise EinsumError(f"the saved {kind} is damaged: {error}") from None


def restore_array(tensor: Any) -> Any:
    """An array that was saved as a tensor. If `map_location` has moved it, it stays a tensor."""
    import torch

    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise EinsumError(f"a saved array is damaged: it holds a {type(tensor).__name__}")
    return tensor.numpy(force=True) if tensor.is_cpu else tensor


class _Array:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        import numpy as np
        import torch

        native = np.require(self._array, self._array.dtype.newbyteorder("="), ("C", "A", "W"))
        return restore_array, (torch.from_numpy(native),)


def _without_arrays(value: Any) -> Any:
    """A default `torch.load` refuses NumPy's arrays. Dtypes that torch lacks have no other form."""
    import numpy as np

    if isinstance(value, list):
        return [_without_arrays(each) for each in value]
    return _Array(value) if isinstance(value, np.ndarray) and value.dtype.char in "?bBhilefdFD" else value


def allow_loading(torch: ModuleType) -> None:
    def stand_in(kind: str) -> type:
        """For a file of an earlier release, which names the class. Its `__setstate__` checks the fields."""

        def new(cls: type) -> Any:
            found = getattr(import_module(_RESULTS), kind)
            torch.serialization.add_safe_globals([(found, f"{__name__}.{kind}")])
            return object.__new__(found)

        return type(kind, (), {"__new__": new, "__module__": _RESULTS})

    earlier = [stand_in(kind) for kind, home in _HOMES.items() if home == _RESULTS]
    torch.serialization.add_safe_globals([restore, restore_array, *earlier])
