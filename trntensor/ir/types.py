"""What is known of a value before it exists."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

from trntensor.ir.equation import Shape

Loops = tuple[int | None, ...]  # for each axis or index, the block loop that cuts it, if any

# "host" is wherever torch itself keeps a tensor, CUDA and meta included. "chip" is resident on Trainium,
# where a float64 value is held as split words.
Place = Literal["host", "disk", "chip"]

Format = Literal[
    "tensor",
    "flagged",  # a tensor with a lazy conjugate or negation, which takes a copy to resolve
    "array",  # NumPy's, or a file's
    "compressed",  # a dataset that is inflated a whole chunk at a time
    "parts",  # a resident tensor too large for the device to address, of which a block must be joined
    "planes",  # a complex value on the chip, as its real and imaginary parts
    "kahan",  # a tuple of one float64 word
    "dd",  # a tuple of two
    "number",  # Python's
    "list",  # of the results of a loop or a call
]

_WORDS = {"kahan": 1, "dd": 2}


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: Any  # torch's or, for work that only NumPy does, NumPy's
    device: Any  # torch's
    place: Place = "host"
    format: Format = "tensor"
    # A symmetric or Hermitian (naux, n, n) that is stored as its lower triangles, (naux, npair).
    packed: bool = False
    structure: Any = None  # the layout of the block tensor whose flat data it is
    tracked: bool = False  # autograd or a tracer may be watching, and must see ordinary torch operations
    strides: Shape = ()  # as eager torch would lay it out; they guide costs, and nothing relies on them
    order: str | None = None  # "C" or "F", if its reader wants it written so
    loops: Loops = ()  # in a loop's body

    @property
    def resident(self) -> bool:
        return self.place == "chip"

    @property
    def is_cpu(self) -> bool:
        return self.place == "host" and self.device.type == "cpu"

    @property
    def itemsize(self) -> int:
        if self.format in _WORDS:
            return _WORDS[self.format] * (16 if self.dtype.is_complex else 8)
        return 0 if self.format in ("number", "list") else self.dtype.itemsize

    @property
    def stored_shape(self) -> Shape:
        return (self.shape[0], self.shape[1] * (self.shape[1] + 1) // 2) if self.packed else self.shape

    @property
    def nbytes(self) -> int:
        return prod(self.stored_shape) * self.itemsize

    def but(self, **changes: Any) -> "TensorType":
        return replace(self, **changes)

    def like(self, shape: Shape, loops: Loops = (), **changes: Any) -> "TensorType":
        """The type of a new dense tensor of this kind, in another shape."""
        fresh: dict[str, Any] = {
            "format": "tensor",
            "packed": False,
            "strides": (),
            "order": None,
            "structure": None,
        }
        return replace(self, shape=shape, loops=loops, **fresh | changes)


NUMBER = TensorType((), None, None, format="number")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
