"""What is left to NumPy: views of arrays, and the dtypes in which torch has no arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trntensor.contract.job import fit_to_memory
from trntensor.plan.cache import Entry
from trntensor.plan.records import Equation, Step
from trntensor.plan.schedule import Footprint, Schedule
from trntensor.runtime.operands import is_stored, read_array, write_array
from trntensor.runtime.sliced import SliceRunner, Where, positions, where

_NUMPY_LABELS = 52


def reindex(equation: Equation, array: np.ndarray) -> np.ndarray:
    """Return the view that an equation with one operand and no sum describes."""
    if len(equation.extents) <= _NUMPY_LABELS and equation.output:
        return np.einsum(array, equation.inputs[0], equation.output)
    pairs = list(zip(equation.inputs[0], array.strides, strict=True))
    strides = [sum(stride for index, stride in pairs if index == kept) for kept in equation.output]
    return np.lib.stride_tricks.as_strided(array, equation.shape(equation.output), strides)


class _NumpyExecutor:
    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype

    def load(self, operand: Any) -> np.ndarray:
        return np.asarray(operand, self._dtype)

    def store(self, value: np.ndarray) -> Any:
        return value

    def run(
        self,
        step: Step,
        operands: Sequence[np.ndarray],
        alpha: complex = 1,
        beta: complex = 0,
        into: np.ndarray | None = None,
    ) -> np.ndarray:
        equation = step.equation
        value = np.zeros(step.shape, self._dtype)
        arguments: list[Any] = [part for pair in zip(operands, equation.inputs, strict=True) for part in pair]
        np.einsum(*arguments, equation.output, out=value)
        if alpha != 1:
            value[...] = value * alpha
        if into is not None and beta != 0:
            value += into if beta == 1 else beta * into
        return value


def numpy_schedule(
    entry: Entry, operands: Sequence[Any], dtype: np.dtype, result_bytes: int, streams: bool = False
) -> Schedule:
    size = dtype.itemsize
    loaded = tuple(0 if type(each) is np.ndarray and each.dtype == dtype else size for each in operands)
    footprint = Footprint(2 * size, loaded, tuple(map(is_stored, operands)), staged_bytes=3 * size)
    return fit_to_memory(entry, footprint, result_bytes, streams=streams)[0]


def contract_in_numpy(
    entry: Entry, operands: Sequence[Any], dtype: np.dtype, alpha: complex, beta: complex, out: Any
) -> Any:
    """Run the planned steps through `numpy.einsum`. Every rank computes the whole result."""
    equation = entry.equation
    streams = any(map(is_stored, (*operands, out)))
    schedule = numpy_schedule(entry, operands, dtype, dtype.itemsize if out is None else 0, streams)
    result = np.zeros(equation.shape(equation.output), dtype) if out is None else out
    executor = _NumpyExecutor(dtype)
    if 0 in equation.extents:
        result[...] = executor.load(result[...]) * beta if beta != 0 else 0
        return result

    def load(number: int, cut: Where | None) -> np.ndarray:
        return read_array(operands[number], cut or (), dtype)

    runner = SliceRunner(schedule, executor, load)
    for block in positions(schedule.cuts[: schedule.output_cuts]):
        cut = where(schedule, equation.output, block)
        value: Any = read_array(result, cut, dtype) if beta != 0 else None
        for number, inner in enumerate(positions(schedule.cuts[schedule.output_cuts :])):
            value = runner.add(block + inner, alpha, 1 if number else beta, value)
        write_array(result, cut, value)
    return result
