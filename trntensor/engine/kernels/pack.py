"""Packs a block of an operand into panels, from any strides and any dtype.

A panel is one tile wide, and has a row for each k. A complex panel has two: (re, im) and (-im, re). The real
micro-kernel multiplies them by the two parts of the other operand, and so interleaves a complex result.
"""

import torch

from trntensor.engine.kernels import elements
from trntensor.engine.kernels.elements import Number
from trntensor.engine.kernels.emit import WORD, Function, Module, Value, Variable
from trntensor.engine.problem import ARITHMETIC, Source
from trntensor.engine.target import Target

_STREAMS = 16  # rows of the source that are read side by side
MAX_TRANSPOSED = 8  # values of k in one transposition


def pack(target: Target, source: Source, dtype: torch.dtype, other: Source, triangle: str | None) -> Module:
    """`other` gives the signs of an operand that is read in place, which are applied to this one instead.

    If the source is a triangle, `triangle` is the role of the loop over its rows.
    """
    packer = _Packer(target, source, dtype, other)
    fn, lanes = packer.fn, packer.lanes
    with fn.when((packer.count % lanes).differs(0)):  # stale lanes could be subnormal, and slow
        for k in fn.range(0, packer.depth):
            zero = elements.read(elements.zeros(fn, dtype, lanes))
            packer.put(packer.place(packer.count // lanes * lanes), k, zero)
    if triangle:
        packer.unpack_triangle(is_by_rows=triangle == "k")
        return fn.module
    half = max(2, packer.side // 2)
    for is_contiguous in fn.either(
        (packer.period >= half) | ((packer.period > 1) & packer.k_period.equals(1))
    ):
        if is_contiguous:
            packer.copy()
            continue
        for is_transposed in fn.either(packer.k_period > 1):
            if is_transposed:
                packer.transpose()
            else:
                packer.gather()
    return fn.module


class _Packer:
    def __init__(self, target: Target, source: Source, dtype: torch.dtype, other: Source) -> None:
        self.fn = Function(Module(), "main", 14)
        self.panels, self.base, self.table, self.first, self.count, self.period = self.fn.arguments[:6]
        self.k_table, self.k_first, self.depth, self.k_period = self.fn.arguments[6:10]
        self.source, self.dtype, self.other = source, dtype, other
        self.itemsize = ARITHMETIC[dtype].itemsize
        self.lanes = target.vector_bytes // self.itemsize
        self.side = min(self.lanes, MAX_TRANSPOSED)
        self.width = self.lanes * target.vectors
        self.row_bytes = target.vector_bytes * target.vectors
        self.k_bytes = self.row_bytes * elements.part_count(dtype)

    def place(self, index: Value) -> Value:
        return (
            self.panels + index // self.width * self.depth * self.k_bytes + index % self.width * self.itemsize
        )

    def put(
        self, place: Value, k: Value, number: Number, length: Value | None = None, conj: bool = False
    ) -> None:
        if self.source.dtype != self.dtype:
            number = elements.rounded(number, self.dtype)
        number = elements.signed(
            number, Source(self.dtype, self.source.conj != conj, self.source.neg != self.other.neg)
        )
        rows = [number]
        if self.dtype.is_complex:
            real, imaginary = number
            rows.append((imaginary, -real) if self.other.conj else (-imaginary, real))
        for row, values in enumerate(rows):
            address = place + k * self.k_bytes + row * self.row_bytes
            elements.store(self.fn, ARITHMETIC[self.dtype], address, values, length)

    def copy(self) -> None:
        """The source is contiguous across a panel."""
        fn = self.fn
        for first, depth in fn.blocks(0, self.depth, _STREAMS):
            for index, run in fn.runs(self.first, self.count, self.period, self.lanes, aligned=True):
                start, place = self.base + fn.entry(self.table, index), self.place(index)
                for is_whole in fn.either(run.equals(self.lanes)):
                    length = None if is_whole else run
                    for k in fn.range(first, first + depth):
                        fn.prefetch(start + fn.entry(self.k_table, k + _STREAMS))
                        address = start + fn.entry(self.k_table, k)
                        self.put(
                            place,
                            k,
                            elements.load(fn, self.source.dtype, address, self.lanes, length),
                            length,
                        )

    def transpose(self) -> None:
        """The source is contiguous along k."""
        fn, side = self.fn, self.side
        for index in fn.range(0, self.count, side):
            starts, place = self._starts(index), self.place(index)
            for k, run in fn.runs(self.k_first, self.depth, self.k_period, side):
                offset = fn.entry(self.k_table, k)
                for lane in range(side):
                    fn.prefetch(self.base + fn.entry(self.table, index + (side + lane)) + offset)
                for is_whole in fn.either(run.equals(side)):
                    self._put_transposed(
                        place, k, [start + offset for start in starts], None if is_whole else run
                    )

    def _put_transposed(
        self, place: Value, k: Value, addresses: list[Value], length: Value | None, conj: bool = False
    ) -> None:
        fn = self.fn
        for step, column in enumerate(self._square(addresses, length)):
            with fn.when(fn.constant(step) < (self.side if length is None else length)):
                self.put(place, k + step, column, conj=conj)

    def gather(self) -> None:
        """The source may be contiguous along a second loop across the panels, at indices `twist` apart.

        Where it is, squares are transposed into several panels at once.
        """
        fn, side, twist = self.fn, self.side, self.fn.arguments[10]
        position = Variable(fn.constant(0))
        with fn.repeat(lambda: position.get() < self.count):
            start, is_twisted = position.get(), Variable(position.get() + twist * side <= self.count)
            is_twisted.set(is_twisted.get() & (twist > 0))
            with fn.when(is_twisted.get()):
                for index in fn.range(start, start + twist * (side - 1)):
                    step = fn.entry(self.table, index + twist) - fn.entry(self.table, index)
                    is_twisted.set(is_twisted.get() & step.equals(self.source.dtype.itemsize))
            for is_transposed in fn.either(is_twisted.get()):
                if is_transposed:
                    for index in fn.range(start, start + twist, side):
                        self._twisted(index, twist)
                    position.add(twist * side)
                else:
                    starts, place = self._starts(start), self.place(start)
                    for k in fn.range(0, self.depth):
                        offset = fn.entry(self.k_table, k)
                        self.put(
                            place, k, elements.gather(fn, self.source.dtype, [s + offset for s in starts])
                        )
                    position.add(side)

    def _starts(self, index: Value) -> list[Value]:
        return [self.base + self.fn.entry(self.table, index + lane) for lane in range(self.side)]

    def _twisted(self, index: Value, twist: Value) -> None:
        fn, starts = self.fn, self._starts(index)
        places = [self.place(index + twist * step) for step in range(self.side)]
        for k in fn.range(0, self.depth):
            offset, ahead = fn.entry(self.k_table, k), fn.entry(self.k_table, k + 4)
            for start in starts:
                fn.prefetch(start + ahead)
            for place, column in zip(
                places, self._square([start + offset for start in starts], None), strict=True
            ):
                self.put(place, k, column)

    def _square(self, addresses: list[Value], length: Value | None) -> list[Number]:
        """Load a row from each address, and return the columns."""
        rows = [
            elements.load(self.fn, self.source.dtype, address, self.side, length) for address in addresses
        ]
        return list(zip(*(transposed(list(part)) for part in zip(*rows, strict=True)), strict=True))

    def unpack_triangle(self, is_by_rows: bool) -> None:
        """Two more tables give the position in the triangle of each lane and of each k.

        Taking k as the row, a square below the diagonal is copied, one above it is transposed, and any other
        is gathered. If k is in fact the column, the conjugate falls on the other side.
        """
        fn, side, dtype = self.fn, self.side, self.source.dtype
        columns, rows, step = fn.arguments[11:]

        def start_of(row: Value) -> Value:
            return (row * (row + 1) >> 1) * step

        def is_run(positions: Value, table: Value, index: Value) -> Value:
            """Whether the next `side` indices differ only in their position, which goes up by one."""
            last = index + (side - 1)
            is_rising = (fn.entry(positions, last) - fn.entry(positions, index)).equals(side - 1)
            return (
                is_rising & fn.entry(table, last).equals(fn.entry(table, index)) & step.equals(dtype.itemsize)
            )

        for index in fn.range(0, self.count, side):
            place, column = self.place(index), fn.entry(columns, index)
            start, lanes_run = self.base + fn.entry(self.table, index), is_run(columns, self.table, index)
            for first, depth in fn.blocks(0, self.depth, side):
                row, corner = fn.entry(rows, first), start + fn.entry(self.k_table, first)
                is_square = lanes_run & is_run(rows, self.k_table, first) & depth.equals(side)
                is_below, is_above = is_square & (row >= column + side), is_square & (column >= row + side)
                with fn.when(is_below):
                    for k in range(side):
                        address = corner + start_of(row + k) + column * step
                        fn.prefetch(address + 2 * side * dtype.itemsize)
                        self.put(
                            place, first + k, elements.load(fn, dtype, address, side), conj=not is_by_rows
                        )
                with fn.when(is_above):
                    addresses = [corner + start_of(column + lane) + row * step for lane in range(side)]
                    self._put_transposed(place, first, addresses, None, conj=is_by_rows)
                with fn.when((is_below | is_above).equals(0)):
                    across = fn.load(columns + index * WORD, "i64", side)
                    starts = fn.load(self.table + index * WORD, "i64", side) + self.base
                    for each in fn.range(first, first + depth):
                        down = fn.entry(rows, each)
                        found = starts + start_of(across.max(down)) + across.min(down) * step
                        found += fn.entry(self.k_table, each)
                        real, *imaginary = elements.gather(
                            fn, dtype, [found.lane(lane) for lane in range(side)]
                        )
                        is_mirrored = across > down if is_by_rows else across < down
                        self.put(place, each, (real, *(is_mirrored.select(-x, x) for x in imaginary)))


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square by exchanging blocks of 1, 2, 4... lanes."""
    side, block = len(rows), 1
    while block < side:
        low = [lane - block + side if lane & block else lane for lane in range(side)]
        high = [lane + side if lane & block else lane + block for lane in range(side)]
        rows = [
            rows[row - block].shuffle(high, rows[row])
            if row & block
            else rows[row].shuffle(low, rows[row + block])
            for row in range(side)
        ]
        block *= 2
    return rows
