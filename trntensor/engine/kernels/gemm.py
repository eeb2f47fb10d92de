"""The packed product: register-blocked micro-kernels, and the loops around them.

A block of B is packed to stay in the second-level cache. Rows of A then pass by it, one tile's at a time, and
are broadcast from wherever they are: A is packed only to convert it, or if its strides would thrash a cache.
"""

from collections.abc import Iterator

import torch

from trntensor.engine.frames import A, B, C, Gemm
from trntensor.engine.kernels import elements
from trntensor.engine.kernels.emit import WORD, Function, Module, Value, Variable
from trntensor.engine.kernels.launch import Driver, record
from trntensor.engine.target import Target


def _micro_kernel(module: Module, target: Target, kind: str, vectors: int) -> Function:
    """`c = alpha * a b + beta * c` on a tile whose last vector has `tail` lanes. If beta is 0, c is not read.

    For each k, `steps` has an offset into the rows of A, and one from `ahead` of a line to prefetch.
    """
    fn = Function(module, f"tile{vectors}", 10 + vectors)
    steps, depth, a, a_rows, panel, second, ahead, factors, c_rows, tail, *c_columns = fn.arguments
    lanes = target.vector_bytes // (4 if kind == "float" else 8)
    cells = [(row, vector) for row in range(target.rows) for vector in range(vectors)]
    for row, vector in cells:
        fn.prefetch(c_columns[vector] + fn.entry(c_rows, row), write=True)
    starts = [(a + fn.entry(a_rows, row)).convert("inttoptr", "ptr") for row in range(target.rows)]
    sums = {cell: Variable(fn.constant(0, kind, lanes)) for cell in cells}
    b = Variable(panel)
    # A tile of two vectors may lie across two panels.
    places: list[Value | int] = (
        [0, second] if vectors == 2 else [target.vector_bytes * at for at in range(vectors)]
    )
    for step in fn.range(steps, steps + depth * (2 * WORD), 2 * WORD):
        offset = fn.load(step)
        fn.prefetch(ahead + fn.entry(step, 1))
        b_row = [fn.load(b.get() + place, kind, lanes) for place in places]
        for row, start in enumerate(starts):
            element = fn.load_at(start, offset, kind).splat(lanes)
            for vector in range(vectors):
                sums[row, vector].set(element.fma(b_row[vector], sums[row, vector].get()))
        b.add(target.vectors * target.vector_bytes)
    alpha, beta = (fn.load(factors + position * WORD, "double").to_float(kind) for position in range(2))
    values = {cell: total.get() * alpha for cell, total in sums.items()}
    for overwrites in fn.either(beta.equals(0)):

        def update(vector: int, length: Value | None, overwrites: bool = overwrites) -> None:
            for row in range(target.rows):
                address, value = c_columns[vector] + fn.entry(c_rows, row), values[row, vector]
                value = value if overwrites else fn.load(address, kind, lanes, length).fma(beta, value)
                fn.store(address, value, length)

        for vector in range(vectors - 1):
            update(vector, None)
        for is_whole in fn.either(tail.equals(lanes)):
            update(vectors - 1, None if is_whole else tail)
    return fn


def gemm(target: Target, dtype: torch.dtype) -> Module:
    return _Generator(target, dtype).generate()


class _Generator:
    def __init__(self, target: Target, dtype: torch.dtype) -> None:
        module = Module()
        self.target, self.itemsize, self.parts = target, dtype.itemsize, elements.part_count(dtype)
        self.kind = elements.register_kind(dtype)
        self.lanes = target.vector_bytes // dtype.itemsize
        self.width, self.row_bytes = self.lanes * target.vectors, target.vector_bytes * target.vectors
        self.kernels = [
            _micro_kernel(module, target, self.kind, count + 1) for count in range(target.vectors)
        ]
        self.driver = driver = Driver(module)
        self.fn, self.job, self.share = driver.fn, driver.job, driver.share
        fn = self.fn
        self.gemm: Gemm[Value] = record(fn, Gemm, driver.details)
        self.steps, self.whole_vectors = (
            driver.scratch + self.gemm.steps,
            driver.scratch + self.gemm.whole_vectors,
        )
        self.b_steps = self.steps + self.job.k_chunk * (2 * WORD * self.parts)
        self.block = driver.scratch + self.job.block
        self.is_direct, self.packs_a = self.job.finish.equals(0), self.gemm.pack_a.differs(0)
        # A tile that the result cannot take as vectors is written here first.
        self.spare = fn.stack(target.rows * self.row_bytes)
        self.spare_rows, self.block_rows, self.packed_rows = (fn.stack(target.rows * WORD) for _ in range(3))
        self.factors, self.unit_factors = fn.stack(2 * WORD), fn.stack(2 * WORD)
        for row in range(target.rows):
            fn.store(self.spare_rows + row * WORD, row * self.row_bytes)
            fn.store(self.block_rows + row * WORD, self.job.block_row_bytes * row)
        fn.store(self.unit_factors, fn.constant(1, "double"))
        fn.store(self.unit_factors + WORD, 0)

    def generate(self) -> Module:
        fn, share, gemm = self.fn, self.share, self.gemm
        for _ in self.driver.batches():
            for n, width in fn.blocks(share.n_start, share.n_stop, gemm.n_block):
                m_stop = gemm.upper.differs(0).select(share.m_stop.min(n + width), share.m_stop)
                for m, height in fn.blocks(share.m_start, m_stop, gemm.m_block):
                    for k, depth in fn.blocks(share.k_start, share.k_stop, gemm.k_block):
                        self._block(m, height, n, width, k, depth)
                    with fn.when(gemm.mirrored.differs(0)):
                        self._finish_mirrored(m, height, n, width)
        return fn.module

    def _block(self, m: Value, height: Value, n: Value, width: Value, k: Value, span: Value) -> None:
        fn, job, gemm, driver = self.fn, self.job, self.gemm, self.driver
        for column, columns in fn.blocks(n, n + width, job.n_chunk):
            self.known_columns = (self.share.n_stop - column).min(columns + gemm.columns_ahead)
            with fn.when(driver.n.fill(column, self.known_columns) & self.is_direct):
                self._find_whole_vectors(column, columns)
            for first, depth in fn.blocks(k, k + span, job.k_chunk):
                with fn.when(driver.k.fill(first, depth)):
                    self._fill_steps(depth)
                last = job.tensors - 1
                along_k = (driver.k[B], first, depth, gemm.b_k_period)
                along_n = (driver.n[B], column, columns, gemm.b_period)
                triangle = (driver.n[last], driver.k[last], gemm.triangle_step)
                packed_b = driver.scratch + gemm.packed_b
                fn.call(
                    gemm.pack_b,
                    packed_b,
                    fn.entry(driver.bases, B),
                    *along_n,
                    *along_k,
                    gemm.twist,
                    *triangle,
                )
                self._set_factors(first.equals(k))
                finishes = (first + depth).equals(k + span) & job.finish.differs(0) & gemm.mirrored.equals(0)
                for row, rows in fn.blocks(m, m + height, job.m_chunk):
                    driver.m.fill(row, (m + height - row).min(rows + gemm.rows_ahead))
                    with fn.when(self.packs_a):
                        along_m = (driver.m[A], row, rows, gemm.a_period)
                        along_k = (driver.k[A], first, depth, gemm.a_k_period)
                        packed_a = driver.scratch + gemm.packed_a
                        fn.call(
                            gemm.pack_a, packed_a, fn.entry(driver.bases, A), *along_m, *along_k, 0, 0, 0, 0
                        )
                    for top, count in fn.blocks(0, rows, self.target.rows):
                        kept = (row + top - m) * gemm.keeps_block * job.block_row_bytes
                        strip = self.block + kept + (column - n) * self.itemsize
                        skipped = (row + top - column).max(0) // self.width * self.width * gemm.upper
                        beyond = top + gemm.rows_ahead - (m + height - row)
                        ahead = fn.entry(
                            driver.m[A], (beyond < 0).select(top + gemm.rows_ahead, beyond.min(rows))
                        )
                        ahead += (beyond < 0).select(fn.constant(0), gemm.a_chunk_step)
                        left = (m + height - row - top - 1) // self.target.rows
                        terms = (left * self.share.k_stop + first) * gemm.triangle_term_bytes
                        self.next_triangle = fn.entry(driver.bases, B) + gemm.triangle_ahead + terms
                        self._strip(strip, top, count, ahead, left, column, skipped, columns, depth)
                        with fn.when(finishes & (skipped < columns)):
                            start = strip + skipped * self.itemsize
                            driver.finish(start, top, count, column, skipped, columns - skipped)
                    driver.account((rows + 16) * (columns + 16) * (depth + 32))

    def _find_whole_vectors(self, first: Value, columns: Value) -> None:
        fn, period = self.fn, self.job.c_period
        for column in fn.range(0, columns + self.width, self.lanes):
            is_whole = (first + column) % period + (columns - column).min(self.lanes) <= period
            fn.store(self.whole_vectors + column // self.lanes * WORD, is_whole.convert("zext", "i64"))

    def _fill_steps(self, depth: Value) -> None:
        """Each k prefetches from another row, which reaches every line whether A runs along m or along k."""
        fn, gemm = self.fn, self.gemm
        for k in fn.range(0, depth):
            in_place = fn.entry(self.driver.k[A], k)
            offset = self.packs_a.select(k * (self.parts * self.row_bytes), in_place)
            in_b = fn.entry(self.driver.k[B], k)
            for part in range(self.parts):
                term = k * self.parts + part
                aheads = (
                    in_place + term % self.target.rows * gemm.a_row_step,
                    (gemm.triangle_ahead > 0).select(
                        k * gemm.triangle_term_bytes, in_b + k % self.lanes * gemm.b_column_step
                    ),
                )
                for table, ahead in zip((self.steps, self.b_steps), aheads, strict=True):
                    fn.store(table + term * (2 * WORD), offset + part * self.itemsize // 2)
                    fn.store(table + term * (2 * WORD) + WORD, ahead)

    def _set_factors(self, is_first: Value) -> None:
        fn = self.fn
        alpha, beta = (fn.load(self.driver.numbers + position * WORD, "double") for position in (0, 2))
        fn.store(self.factors, self.is_direct.select(alpha, 1))
        fn.store(self.factors + WORD, is_first.select(self.is_direct.select(beta, 0), 1))

    def _strip(
        self,
        strip: Value,
        top: Value,
        rows: Value,
        ahead: Value,
        left: Value,
        first: Value,
        start: Value,
        stop: Value,
        depth: Value,
    ) -> None:
        """One row of tiles, with `left` more below. The last few prefetch B's next panels."""
        fn, driver, gemm = self.fn, self.driver, self.gemm
        k_bytes = depth * (self.parts * self.row_bytes)
        a, c = fn.entry(driver.bases, A), fn.entry(driver.bases, C)
        prefetched = a + ahead
        with fn.when(self.packs_a):
            for row in range(self.target.rows):
                index = top + (rows - 1).min(row)
                offset = index // self.width * k_bytes + index % self.width * self.itemsize
                fn.store(self.packed_rows + row * WORD, offset)
        a = self.packs_a.select(driver.scratch + gemm.packed_a, a)
        a_rows = self.packs_a.select(self.packed_rows, driver.m[A] + top * WORD)
        c_rows = driver.m[C] + top * WORD
        # Rows past the end repeat the last one, which may be overwritten twice but not added to.
        may_store = rows.equals(self.target.rows) | fn.load(self.factors + WORD, "double").equals(0)
        fetches_b = (gemm.columns_ahead > 0) & (left < self.target.vectors)
        fetches_triangle = gemm.triangle_ahead > 0
        steps = (fetches_b | fetches_triangle).select(self.b_steps, self.steps)
        for column, columns in self._tiles(start, stop):
            is_whole = may_store
            for vector in range(self.target.vectors):
                is_whole &= fn.entry(self.whole_vectors, column // self.lanes + vector).differs(0)
            is_spare = self.is_direct & is_whole.equals(0)
            places = []
            for vector in range(self.target.vectors):
                lane = column + vector * self.lanes
                place = self.is_direct.select(
                    c + fn.entry(driver.n[C], lane.min(stop)), strip + lane * self.itemsize
                )
                places.append(is_spare.select(self.spare + vector * self.target.vector_bytes, place))
            tile_rows = is_spare.select(self.spare_rows, self.is_direct.select(c_rows, self.block_rows))
            factors = is_spare.select(self.unit_factors, self.factors)
            b, second = (
                driver.scratch + gemm.packed_b + at // self.width * k_bytes + at % self.width * self.itemsize
                for at in (column, column + self.lanes)
            )
            tail = (self.is_direct & is_whole).select((columns - 1) % self.lanes + 1, self.lanes) * self.parts
            next_b = (column + gemm.columns_ahead + left * self.lanes).min(self.known_columns - 1)
            fetched = fetches_b.select(fn.entry(driver.bases, B) + fn.entry(driver.n[B], next_b), prefetched)
            in_triangle = self.next_triangle + (first + column) * gemm.triangle_column_bytes
            fetched = fetches_triangle.select(in_triangle, fetched)
            arguments = (
                steps,
                depth * self.parts,
                a,
                a_rows,
                b,
                second - b,
                fetched,
                factors,
                tile_rows,
                tail,
            )
            with fn.when(is_spare):
                for each in fn.range(0, rows):
                    for vector in range(self.target.vectors):
                        lane = (column + vector * self.lanes).min(stop)
                        fn.prefetch(c + fn.entry(c_rows, each) + fn.entry(driver.n[C], lane), write=True)
            for count, kernel in enumerate(self.kernels, 1):
                with fn.when(((columns + (self.lanes - 1)) // self.lanes).equals(count)):
                    fn.call(kernel, *arguments, *places[:count])
            with fn.when(is_spare):
                self._scatter(c, c_rows, rows, first, column, columns)

    def _tiles(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Each tile's first column and its columns. One vector alone is slow, so four go as two and two."""
        column = Variable(start)
        with self.fn.repeat(lambda: column.get() < stop):
            left = stop - column.get()
            is_halved = (left > self.width) & (left <= 4 * self.lanes)
            columns = is_halved.select(self.fn.constant(2 * self.lanes), left.min(self.width))
            yield column.get(), columns
            column.add(columns)

    def _scatter(
        self, c: Value, c_rows: Value, rows: Value, first: Value, column: Value, columns: Value
    ) -> None:
        """Update the result from the spare tile, by runs of contiguous elements."""
        fn, lanes = self.fn, self.lanes * self.parts
        alpha, beta = (
            fn.load(self.factors + position * WORD, "double").to_float(self.kind) for position in range(2)
        )
        for index, run in fn.runs(first + column, columns, self.job.c_period, self.lanes, aligned=True):
            start, length = c + fn.entry(self.driver.n[C], column + index), run * self.parts
            for overwrites in fn.either(beta.equals(0)):
                for row in fn.range(0, rows):
                    source = self.spare + row * self.row_bytes + index * self.itemsize
                    address, value = (
                        start + fn.entry(c_rows, row),
                        fn.load(source, self.kind, lanes, length) * alpha,
                    )
                    if not overwrites:
                        value = fn.load(address, self.kind, lanes, length).fma(beta, value)
                    fn.store(address, value, length)

    def _finish_mirrored(self, m: Value, height: Value, n: Value, width: Value) -> None:
        """The epilogue of a whole block, which it also reads as its last tensor, with other strides."""
        fn, job, driver = self.fn, self.job, self.driver
        origin = self.block - m * job.block_row_bytes - n * self.itemsize
        fn.store(driver.bases + (job.tensors - 1) * WORD, origin)
        for column, columns in fn.blocks(n, n + width, job.n_chunk):
            driver.n.fill(column, columns)
            for row, rows in fn.blocks(m, m + height, job.m_chunk):
                driver.m.fill(row, rows)
                start, zero = origin + row * job.block_row_bytes + column * self.itemsize, fn.constant(0)
                driver.finish(start, zero, rows, column, zero, columns)


def reflect(target: Target, itemsize: int) -> Module:
    """Completes a symmetric result: below the diagonal, copies the job's tensor B to its tensor A."""
    driver = Driver(Module())
    fn, job, share = driver.fn, driver.job, driver.share
    for _ in driver.batches():
        for row, rows in fn.blocks(share.m_start, share.m_stop, job.m_chunk):
            driver.m.fill(row, rows)
            for column, columns in fn.blocks(share.n_start, share.n_stop.min(row + rows), job.n_chunk):
                driver.n.fill(column, columns)
                for i in fn.range(0, rows):
                    to, source = (fn.entry(driver.bases, t) + fn.entry(driver.m[t], i) for t in (A, B))
                    for j in fn.range(0, columns.min(row + i - column)):
                        element = fn.load(source + fn.entry(driver.n[B], j), f"i{8 * itemsize}")
                        fn.store(to + fn.entry(driver.n[A], j), element)
                driver.account(rows * columns * 32)
    return fn.module
