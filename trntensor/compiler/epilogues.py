"""Folds the elementwise steps and sums that follow one product into the host engine's epilogue."""

from collections.abc import Iterator
from math import prod

import torch

from trntensor import engine
from trntensor.backends import host
from trntensor.backends.strided import FusedProduct
from trntensor.engine import Epilogue, Node, Output
from trntensor.engine.problem import COMPLEX_OPS, INPUT, MIRROR, NUMBER, PRODUCT, REAL_OPS
from trntensor.ir.equation import Equation
from trntensor.ir.ops import CONTRACT, COPIES, VIEW
from trntensor.ir.program import Program, Step
from trntensor.runtime.dtypes import compute_dtype

Axes = tuple[int | None, ...]  # the index that each axis follows, or None if it has size 1

_MAX_NODES = 96
_MAX_SUM_BYTES = 2**22  # of which each thread has a copy
_MAX_SQUARE_BYTES = 2**23  # of the part of a product that is held, to be read with two axes exchanged


class _DoesNotFold(Exception):
    pass


def fold(body: Program, limit_bytes: int | None) -> FusedProduct | None:
    """A region's program as one call of the engine, if it is a product of inputs and what follows from it."""
    products = [value for value, step in body.assignments() if len(step.operands) == 2 and _sums(body, value)]
    inputs = body.types[: body.inputs.stop]
    if not products or not all(kind.is_cpu and kind.format in ("tensor", "flagged") for kind in inputs):
        return None
    step, dtype = body.step(products[0]), compute_dtype(body.types[products[0]].dtype)
    if not step.is_primitive or 0 in step.equation.extents or host.is_small(step, dtype):
        return None
    if engine.obstacle(dtype, *(kind.dtype for kind in body.types)) is not None:
        return None
    try:
        return _Folder(body, step, products[0], dtype, limit_bytes).fold()
    except _DoesNotFold:
        return None


def fold_sweep(body: Program, limit_bytes: int | None) -> FusedProduct | None:
    """Elementwise steps, and any sum at their end, as an epilogue that has no product."""
    try:
        return _Sweeper(body, limit_bytes).fold()
    except _DoesNotFold:
        return None


def _sums(body: Program, value: int) -> bool:
    step = body.step(value)
    return step.equation.size(step.summed) > 1


class _Folder:
    """Indices are those of the product's own equation."""

    def __init__(
        self, body: Program, step: Step, product: int | None, dtype: torch.dtype, limit_bytes: int | None
    ) -> None:
        self.body, self.step, self.product = body, step, product
        self.dtype, self.limit_bytes = dtype, limit_bytes
        self.axes = () if product is None else self._axes(product, step.equation.output)
        self.nodes: list[Node] = []
        self.known: dict[tuple[int, Axes], int] = {}
        self.numbers: list[float] = []
        self.mirror: tuple[int, int] | None = None
        self.reads = self._factors()

    def _factors(self) -> list[tuple[int, Axes]]:
        terms = zip(self.step.operands, self.step.equation.inputs, strict=True)
        return [self._input(operand, self._axes(operand, term)) for operand, term in terms]

    def fold(self) -> FusedProduct:
        outputs, writes = zip(*map(self._output, self.body.results), strict=True)
        return FusedProduct(
            self.body,
            self.step.equation,
            self.dtype,
            Epilogue(tuple(self.nodes), outputs),
            tuple(self.numbers),
            self.mirror,
            tuple(self.reads),
            writes,
            self.limit_bytes,
        )

    def _axes(self, value: int, indices: Axes) -> Axes:
        return tuple(
            None if n == 1 else index for index, n in zip(indices, self.body.shape(value), strict=True)
        )

    def _operands(self, value: int, index_of: dict[int, int | None]) -> Iterator[tuple[int, Axes]]:
        step = self.body.step(value)
        for operand, term in zip(step.operands, step.equation.inputs, strict=True):
            yield operand, self._axes(operand, tuple(map(index_of.get, term)))

    def _behind(self, value: int, axes: Axes) -> list[tuple[int, Axes]]:
        return list(
            self._operands(value, dict(zip(self.body.step(value).equation.output, axes, strict=True)))
        )

    def _input(self, value: int, axes: Axes) -> tuple[int, Axes]:
        while value in self.body.computed:
            if self.body.step(value).op != VIEW and not self.body.step(value).is_view:
                raise _DoesNotFold
            ((value, axes),) = self._behind(value, axes)
        return value, axes

    def _output(self, root: int) -> tuple[Output, Axes]:
        """A root must have one point of its step for each element of the product."""
        step, kind = self.body.step(root), self.body.types[root]
        if root == self.product:
            return Output(self._node(root, self.axes), kind.dtype), self.axes
        own: dict[int, int | None] = {index: index for index, n in enumerate(step.equation.extents) if n > 1}
        pending, seen = list(self._operands(root, own)), set()
        while pending and pending[0][0] != self.product:
            value, axes = pending.pop(0)
            if value in self.body.computed and value not in seen:
                seen.add(value)
                pending += self._behind(value, axes)
        if not pending or sorted(index for index in pending[0][1] if index is not None) != sorted(own):
            raise _DoesNotFold
        index_of = {
            index: theirs for index, theirs in zip(pending[0][1], self.axes, strict=True) if index is not None
        }
        return self._written(root, index_of)

    def _written(self, root: int, index_of: dict[int, int | None]) -> tuple[Output, Axes]:
        step, kind = self.body.step(root), self.body.types[root]
        axes = tuple(map(index_of.get, step.equation.output))
        if not _sums(self.body, root):
            return Output(self._node(root, axes), kind.dtype), axes
        self._check_room(16 * prod(kind.shape), _MAX_SUM_BYTES)
        return Output(self._apply(root, list(self._operands(root, index_of))), kind.dtype, summed=True), axes

    def _check_room(self, size_bytes: int, most_bytes: int) -> None:
        if size_bytes > (most_bytes if self.limit_bytes is None else min(most_bytes, self.limit_bytes // 4)):
            raise _DoesNotFold

    def _add(self, op: str, dtype: torch.dtype, *arguments: int) -> int:
        if len(self.nodes) == _MAX_NODES:
            raise _DoesNotFold
        self.nodes.append(Node(op, dtype, arguments))
        return len(self.nodes) - 1

    def _node(self, value: int, axes: Axes) -> int:
        if (value, axes) not in self.known:
            if value in self.body.inputs:
                self.reads.append((value, axes))
                node = self._add(INPUT, self.body.types[value].dtype, len(self.reads) - 3)
            elif value == self.product:
                node = self._add(PRODUCT if axes == self.axes else self._mirrored(axes), self.dtype)
            elif _sums(self.body, value):
                raise _DoesNotFold
            else:
                node = self._apply(value, self._behind(value, axes))
            self.known[value, axes] = node
        return self.known[value, axes]

    def _mirrored(self, axes: Axes) -> str:
        moved = {own: seen for own, seen in zip(self.axes, axes, strict=True) if own != seen}
        rows, columns = ([index for index in self.step.roles[role] if index in moved] for role in ("m", "n"))
        if (
            len(moved) != 2
            or len(rows) != 1
            or len(columns) != 1
            or moved != {rows[0]: columns[0], columns[0]: rows[0]}
        ):
            raise _DoesNotFold
        edge = self.step.equation.extents[rows[0]]
        # A square is one thread's work, so there must be several.
        if self.mirror not in (None, (rows[0], columns[0])) or prod(self.step.shape) < 4 * edge**2:
            raise _DoesNotFold
        self._check_room(edge**2 * self.dtype.itemsize, _MAX_SQUARE_BYTES)
        self.mirror = rows[0], columns[0]
        return MIRROR

    def _apply(self, value: int, operands: list[tuple[int, Axes]]) -> int:
        """16-bit values are held in float32, as in a tile."""
        step, dtype = self.body.step(value), compute_dtype(self.body.types[value].dtype)
        op, constants, arguments = step.op, step.constants, [self._node(*operand) for operand in operands]
        if op in (CONTRACT, VIEW):
            return arguments[0] if len(arguments) == 1 else self._add("mul", dtype, *arguments)
        if op == "pow" and constants == (None, 2):
            op, constants = "square", (None,)
        op = "cast" if op in COPIES else op
        is_complex = dtype.is_complex or any(self.nodes[at].dtype.is_complex for at in arguments)
        if op not in (COMPLEX_OPS if is_complex else REAL_OPS):
            raise _DoesNotFold
        for position, number in enumerate(constants):
            if isinstance(number, complex):
                raise _DoesNotFold
            if number is not None:
                self.numbers.append(float(number))
                arguments.insert(position, self._add(NUMBER, dtype, len(self.numbers) - 1))
        return self._add(op, dtype, *arguments)


class _Sweeper(_Folder):
    """Indices are those of the last step. The first input stands in for both factors, and is not read."""

    def __init__(self, body: Program, limit_bytes: int | None) -> None:
        (root,) = body.results
        extents = body.step(root).equation.extents
        indices = tuple(range(len(extents)))
        step = Step(Equation((indices, ()), indices, extents, ()), ())
        super().__init__(body, step, None, compute_dtype(body.types[root].dtype), limit_bytes)

    def _factors(self) -> list[tuple[int, Axes]]:
        return [(0, (None,) * len(self.body.shape(0)))] * 2

    def _output(self, root: int) -> tuple[Output, Axes]:
        return self._written(root, {index: index for index, n in enumerate(self.step.shape) if n > 1})
