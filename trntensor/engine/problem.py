"""What the engine is asked for: loops, and what happens to values on their way in and out."""

from typing import NamedTuple

import torch

from trntensor.ir.nest import Loop

# Each dtype that a product may have, and the one in which it is multiplied.
ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


class Source(NamedTuple):
    """The prologue of one operand: how its memory is read."""

    dtype: torch.dtype
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> "Source":
        return Source(tensor.dtype, tensor.is_conj(), tensor.is_neg())


class Triangle(NamedTuple):
    """The second operand is Hermitian in an n loop and a k loop, and only its lower triangle is stored.

    Element (row, column) is `stride * (row * (row + 1) / 2 + column)` further on. Both loops have stride 0.
    """

    row: int  # a position among the loops
    column: int
    stride: int


# The leaves of an epilogue.
PRODUCT = "product"
MIRROR = "mirror"  # the product with one m loop and one n loop exchanged
INPUT = "input"  # the tensor whose number is the node's argument
NUMBER = "number"  # likewise, one of the call's real numbers

COMPLEX_OPS = frozenset(("cast", "conj", "real", "imag", "neg", "square", "add", "sub", "mul"))
REAL_OPS = COMPLEX_OPS | {"div", "reciprocal", "sqrt", "rsqrt", "abs", "relu", "exp", "sigmoid"}


class Node(NamedTuple):
    """An operation on earlier nodes, which are first converted to its dtype. A leaf's dtype is as stored."""

    op: str
    dtype: torch.dtype
    arguments: tuple[int, ...] = ()


class Output(NamedTuple):
    node: int
    dtype: torch.dtype
    summed: bool = False  # in float64, over the loops along which its tensor has stride 0


class Epilogue(NamedTuple):
    """Elementwise work on the finished product. `alpha` and `beta` apply to the first output."""

    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]

    @staticmethod
    def plain(product: torch.dtype, result: torch.dtype, summed: bool = False) -> "Epilogue":
        return Epilogue((Node(PRODUCT, product),), (Output(0, result, summed),))

    @property
    def is_sweep(self) -> bool:
        """Whether it reads only its own inputs, so that there is no product to form."""
        return all(node.op not in (PRODUCT, MIRROR) for node in self.nodes)

    @property
    def inputs(self) -> list[torch.dtype]:
        """The dtypes of the tensors that it reads, which are numbered without gaps."""
        found = {node.arguments[0]: node.dtype for node in self.nodes if node.op == INPUT}
        return [found[number] for number in range(len(found))]

    @property
    def numbers(self) -> int:
        return max((node.arguments[0] + 1 for node in self.nodes if node.op == NUMBER), default=0)


class Problem(NamedTuple):
    """A product of two operands, or a sum of one.

    A loop has a stride for A, for B (0 if there is none), for each output, and for each epilogue input.
    """

    loops: tuple[Loop, ...]
    dtype: torch.dtype  # to which the operands are cast
    sources: tuple[Source, ...]
    epilogue: Epilogue
    triangle: Triangle | None = None
    mirror: tuple[int, int] | None = None  # the positions of the m loop and the n loop that MIRROR exchanges

    @staticmethod
    def plain(loops: tuple[Loop, ...], dtype: torch.dtype, operands: int = 2) -> "Problem":
        return Problem(loops, dtype, (Source(dtype),) * operands, Epilogue.plain(dtype, dtype))

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Of the tensors for which a loop has strides."""
        outputs = (output.dtype for output in self.epilogue.outputs)
        return [self.sources[0].dtype, self.sources[-1].dtype, *outputs, *self.epilogue.inputs]

    @property
    def is_pinned(self) -> bool:
        """Whether two of its loops must be innermost, and a last tensor gives positions along them."""
        return self.mirror is not None or self.triangle is not None

    def itemsizes(self, is_swapped: bool) -> list[int]:
        """Of what kernels address, which for a sum is its wide copy."""
        a, b = self.sources[-is_swapped].dtype, self.sources[is_swapped - 1].dtype
        outputs = (
            widest(output.dtype) if output.summed else output.dtype for output in self.epilogue.outputs
        )
        return [dtype.itemsize for dtype in (a, b, *outputs, *self.epilogue.inputs)]


def widest(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums are carried."""
    return torch.complex128 if dtype.is_complex else torch.float64
