"""One of PySCF's einsum calls, run by trntensor, with the kind of result that PySCF's code expects."""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from typing import Any

import numpy as np

from trntensor.backends import numpy_ops
from trntensor.contract.arguments import Options, split_arguments
from trntensor.contract.call import perform, prepare
from trntensor.contract.einsum import einsum
from trntensor.ir.equation import Shape
from trntensor.ir.program import Step
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.plan.cache import MAXSIZE
from trntensor.plan.parse import Subscripts, parse
from trntensor.runtime.dtypes import NUMPY_DTYPES
from trntensor.runtime.machine import least_threaded_seconds

_IGNORED = ("optimize", "_contract", "DEBUG")  # these tune PySCF's own einsum, and leave the answer as it is
# malloc reuses smaller blocks by itself. Larger ones it maps afresh, and the OS zeroes every page.
RECYCLED_BYTES = 2**25
MAX_IDLE_BYTES = 2**30
# PySCF's OpenMP threads spin for milliseconds after each of its own loops, and torch's are another pool. A
# short product would wait longer for their cores than it takes, and then hold up PySCF's next loop.
_LEAST_THREADED_SECONDS = 1e-3
_UNPLANNED_POINTS = 2**23  # NumPy does so many in the time that the engine takes to plan
_UNPLAIN = (np.memmap, np.ma.MaskedArray)
_FLOAT64 = np.dtype(np.float64)


class Results:
    """Hands out result arrays. Each iteration of a solver asks for the sizes that the last has dropped."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque()  # no lock: the collector may call `_take_back` at any point

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = prod(shape) * dtype.itemsize
        if not RECYCLED_BYTES <= nbytes <= MAX_IDLE_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(nbytes)
        loan = _Loan(memory.view(dtype).reshape(shape))
        weakref.finalize(loan, _take_back, weakref.ref(self._idle), memory).atexit = False
        return np.asarray(loan)

    def _take(self, nbytes: int) -> np.ndarray:
        """Idle memory of another size is freed on the way, so that none lies beside a new array."""
        while True:
            try:
                memory = self._idle.pop()
            except IndexError:
                return np.empty(nbytes, np.uint8)
            if memory.nbytes == nbytes:
                return memory


class _Loan:
    """The base of a result and of every view of it, which therefore dies only when the last of them does."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


def _take_back(owner: weakref.ref[deque[np.ndarray]], memory: np.ndarray) -> None:
    idle = owner()
    if idle is not None and sum(each.nbytes for each in idle.copy()) + memory.nbytes <= MAX_IDLE_BYTES:
        idle.append(memory)


class _Kind:
    """One expression at one set of shapes.

    A solver meets hundreds, most of them a few times, and a plan costs more than those runs of a small one.
    So a single step goes straight to NumPy's backend, until it has shown that the engine would pay.
    """

    def __init__(self, subscripts: Subscripts, shapes: tuple[Shape, ...]) -> None:
        equation = parse(subscripts, shapes)
        step, points = Step(equation, tuple(range(len(shapes)))), prod(equation.extents)
        self.result_size, self.unplanned_runs = equation.size(equation.output), 0.0
        is_single = len(shapes) == 1 or (len(shapes) == 2 and step.is_primitive)
        if (
            is_single
            and 0 < points <= _UNPLANNED_POINTS
            and tuple(map(equation.shape, equation.inputs)) == shapes
        ):
            self.unplanned_runs = inf if numpy_ops.is_small(step, _FLOAT64) else _UNPLANNED_POINTS // points
            self.function, self.is_view = numpy_ops.bind_contraction(step, _FLOAT64), step.is_view

    def run(self, operands: Sequence[np.ndarray]) -> Any:
        self.unplanned_runs -= 1
        result = self.function(*operands)
        return result[()] if not result.ndim else result if self.is_view else np.ascontiguousarray(result)


class Calls:
    """What one `patch_einsum` block keeps between its calls."""

    def __init__(self, accuracy: dict[str, Any]) -> None:
        self.accuracy, self.results = accuracy, Results()
        self.kind = lru_cache(4 * MAXSIZE)(_Kind)


def contract(arguments: tuple[Any, ...], given: dict[str, Any], calls: Calls) -> Any:
    """Callers hand results to C code and add to them in place, so a new result is C-contiguous.

    Run it in a context of its own.
    """
    least_threaded_seconds.set(_LEAST_THREADED_SECONDS)
    accuracy = calls.accuracy
    options = {name: value for name, value in given.items() if name not in _IGNORED} if given else {}
    if options.get("out") is not None:
        return einsum(*arguments, **accuracy, **options)
    options.pop("beta", None)
    subscripts, operands = split_arguments(arguments)
    kind = None
    if operands and all([isinstance(x, np.ndarray) and not isinstance(x, _UNPLAIN) for x in operands]):
        operands = tuple(map(np.asarray, operands))  # PySCF tags some of its arrays
        kind = calls.kind(subscripts, tuple([operand.shape for operand in operands]))
        is_plain = not options and accuracy["precision"] == "fast" and get_backend() not in KERNEL_BACKENDS
        if kind.unplanned_runs > 0 and is_plain and all([operand.dtype == _FLOAT64 for operand in operands]):
            return kind.run(operands)
    if len(operands) == 1 or "order" in options:  # one operand may give a view, which callers write through
        return einsum(*arguments, **accuracy, **options)
    if kind is not None and kind.result_size * operands[0].itemsize < RECYCLED_BYTES:
        return einsum(subscripts, *operands, order="C", **accuracy, **options)
    options.pop("out", None)
    call = prepare(subscripts, operands, Options.read(**accuracy), order="C", **options)
    equation = call.plan.equation
    if not equation.output:
        return perform(call)
    dtype = call.dtype if isinstance(call.dtype, np.dtype) else NUMPY_DTYPES[call.dtype]
    out = calls.results.empty(equation.shape(equation.output), dtype)
    return einsum(subscripts, *call.operands, out=out, **accuracy, **options)
