"""The driver of an epilogue that has no product. It first transposes blocks of the inputs that need it."""

from typing import Generic, NamedTuple

from trntensor.engine.frames import Word
from trntensor.engine.kernels.emit import WORD, Function, Module, Value, Variable
from trntensor.engine.kernels.launch import Driver, record
from trntensor.engine.kernels.pack import MAX_TRANSPOSED, transposed
from trntensor.engine.target import Target


class Sweep(NamedTuple, Generic[Word]):
    """A job's details. One `Staged` follows for each input that is transposed."""

    staged: Word
    batch_period: Word  # the extent of the batch's innermost loop
    planes: Word  # indices of that loop in a buffer
    plane_bytes: Word
    row_bytes: Word


class Staged(NamedTuple, Generic[Word]):
    """An input that is contiguous along the rows or the batch. Its steps are in bytes."""

    tensor: Word
    buffer: Word
    batch_step: Word
    row_step: Word
    column_step: Word


def sweep(target: Target, itemsize: int) -> Module:
    """Takes one block of rows and columns through the whole batch before the next."""
    driver = Driver(Module())
    fn, job, share = driver.fn, driver.job, driver.share
    details: Sweep[Value] = record(fn, Sweep, driver.details)
    zero, side = fn.constant(0), min(MAX_TRANSPOSED, target.vector_bytes // itemsize)
    for column, columns in fn.blocks(share.n_start, share.n_stop, job.n_chunk):
        driver.n.fill(column, columns)
        for row, rows in fn.blocks(share.m_start, share.m_stop, job.m_chunk):
            driver.m.fill(row, rows)
            index, plane, planes = Variable(share.batch_start), Variable(zero), Variable(zero)
            for _ in driver.batches():
                with fn.when(plane.get().equals(planes.get())):
                    left = details.batch_period - index.get() % details.batch_period
                    planes.set(details.planes.min(left).min(share.batch_stop - index.get()))
                    plane.set(0)
                for number in fn.range(0, details.staged):
                    words = number * len(Staged._fields) + len(Sweep._fields)
                    staged: Staged[Value] = record(fn, Staged, driver.details + words * WORD)
                    base, buffer = driver.bases + staged.tensor * WORD, driver.scratch + staged.buffer
                    with fn.when(plane.get().equals(0)):
                        source = fn.load(base) + row * staged.row_step + column * staged.column_step
                        _stage(
                            fn, details, staged, source, buffer, (planes.get(), rows, columns), itemsize, side
                        )
                    corner = row * details.row_bytes + column * itemsize  # which the tables add again
                    fn.store(base, buffer + plane.get() * details.plane_bytes - corner)
                driver.finish(driver.scratch, zero, rows, column, zero, columns)
                driver.account(rows * columns * job.tensors * 16)
                index.add(1)
                plane.add(1)
    return fn.module


def _stage(
    fn: Function,
    details: Sweep[Value],
    staged: Staged[Value],
    source: Value,
    buffer: Value,
    counts: tuple[Value, Value, Value],
    itemsize: int,
    side: int,
) -> None:
    """Copy a block square by square. Past its last column, a square repeats that one into the padding."""
    planes, rows, columns = counts
    by_rows = staged.row_step.equals(itemsize)
    runs, length = by_rows.select(planes, rows), by_rows.select(rows, planes)
    run_step = by_rows.select(staged.batch_step, staged.row_step)
    run_bytes = by_rows.select(details.plane_bytes, details.row_bytes)
    lane_bytes = by_rows.select(details.row_bytes, details.plane_bytes)
    ahead = staged.batch_step * details.planes
    for run in fn.range(0, runs):
        for column in fn.range(0, columns, side):
            starts = [
                source + run * run_step + (column + lane).min(columns - 1) * staged.column_step
                for lane in range(side)
            ]
            for start in starts:
                fn.prefetch(start + ahead)
            for first, count in fn.vectors(fn.constant(0), length, side):
                square = [
                    fn.load(start + first * itemsize, f"i{8 * itemsize}", side, count) for start in starts
                ]
                place = buffer + run * run_bytes + first * lane_bytes + column * itemsize
                for lane, values in enumerate(transposed(square)):
                    fn.store(place + lane_bytes * lane, values)
