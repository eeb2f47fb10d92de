"""Recognising a sum that the kernel can take, by its algebra, and choosing whether it does.

Each value is expanded into a sum of products of the program's inputs, with their axes named 0, 1, 2 and K.
So it does not matter how the terms are ordered, grouped or labelled.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor

from trntensor.backends.site import Function, Site
from trntensor.backends.torch_ops import run_reference
from trntensor.ir.nest import contiguous_strides
from trntensor.ir.ops import CONTRACT, VIEW
from trntensor.ir.program import Program
from trntensor.nki.choice import Choice, Work, choose_executor
from trntensor.nki.compiling import Compilation, kernels
from trntensor.nki.fallback import run_kernel
from trntensor.nki.launch import Device
from trntensor.nki.ops.triples import driver
from trntensor.nki.ops.triples.job import ORDERS, WEIGHTS, Job, Outer, Reference, Square, Tile
from trntensor.nki.ops.triples.probe import PROBE
from trntensor.nki.targets import Target

K = 3
Axes = tuple[int | None, ...]  # None for an axis of size 1
Read = tuple[Reference, tuple[int, ...]]  # a block of an input, and its axes as they lie
Form = dict[tuple[Read, ...], float]  # each product's factor; its reads are sorted, widest first

_MAX_DEPTH = 64
_MAX_TERMS = 64
_LEFT, _RIGHT, _FIRST = ((K, 0, 1), (K, 2)), ((K, 0, 2), (K, 1)), ((K, 1, 2), (K, 0))


class _NoMatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


@dataclass(frozen=True, eq=False)
class TriplesKernel:
    """A call on a program's inputs. `body` is what it computes."""

    job: Job
    body: Program

    name = "triples"

    def bind_to(self, site: Site) -> Function:
        device = site.device()

        def run(*operands: Tensor) -> Tensor:
            kernel = partial(driver.run, device, self.job, operands)
            return run_kernel(device, PROBE, kernel, lambda: run_reference(self.body, operands, "chip")[0])

        return run


def match(program: Program) -> Job | None:
    """The job that gives a program's one result, if there is one. References are to its inputs."""
    is_float32 = all(kind.dtype == torch.float32 and kind.format == "tensor" for kind in program.types)
    if not is_float32 or any(kind.tracked for kind in program.types):
        return None
    if any(step.precision != "fast" for step in program.steps):
        return None
    try:
        return _Matcher(program).job()
    except _NoMatch:
        return None


def scratch_bytes(job: Job) -> int:
    """In HBM: the first products, S and A."""
    return 3 * 4 * len(job.tiles) * job.edge**3


def choose(job: Job, program: Program, device: Device | None) -> Choice:
    tile, kinds = job.work(), program.types[: program.inputs.stop]
    points, launches = len(job.tiles) * job.edge**3, job.launches()
    work = Work(
        points * job.depth * sum(tile.products),
        sum(kind.nbytes for kind in kinds),
        4,
        upload_bytes=sum(kind.nbytes for kind in kinds if not kind.resident),
        download_bytes=0 if any(kind.resident for kind in kinds) else 4,
        resident=any(kind.resident for kind in kinds),
        torch_bytes=2 * sum(map(program.size_bytes, program.computed)),
        torch_ops=sum(step.op != VIEW for step in program.steps),
    )

    def seconds(target: Target, lnc: int) -> float:
        return sum(tile.seconds(target, lnc, len(tiles)) for tiles in launches)

    def compilations(target: Target, lnc: int) -> list[Compilation]:
        counts = [n * tile.instructions(lnc, tile.group(target, lnc, n)) for n in map(len, launches)]
        return kernels("triples", job, counts, lnc)

    return choose_executor(work, torch.float32, seconds, device, PROBE.name, compilations)


class _Matcher:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.extents: dict[int, int] = {}
        self.forms: dict[tuple[int, Axes], Form] = {}

    def job(self) -> Job:
        (result,) = self.program.results
        sums = [self._tile_sum(value) for value in self._addends(result, 0)]
        levels = sums[0][1]
        _require(all(each[1] == levels for each in sums))
        for flip in (1, -1):
            factors = {energies: pair[::flip] for energies, _, pair in sums}
            w = {key: _where(v, is_summed=True) for key, (v, _) in factors.items()}
            _require(len(w) == len(sums) and all(_moved(key, order) in w for key in w for order in ORDERS))
            if all(z == _operator(w, key) for key, (_, z) in factors.items()):
                y = {key: _where(v, is_summed=False) for key, (v, _) in factors.items()}
                return self._job(w, y, levels)
        raise _NoMatch

    def _job(
        self,
        w: dict[tuple[Reference, ...], Form],
        y: dict[tuple[Reference, ...], Form],
        levels: list[Reference],
    ) -> Job:
        halves = {
            key: {term: c for term, c in form.items() if _axes_of(term) in (_LEFT, _FIRST)}
            for key, form in w.items()
        }
        symmetric = all(
            w[key]
            == _combined([(1, halves[key]), (1, _relabelled(halves[_moved(key, (0, 2, 1))], (0, 2, 1)))])
            for key in w
        )
        tiles = []
        for key, form in (halves if symmetric else w).items():
            left, right, first = (
                tuple(sorted((term[0][0], term[1][0]) for term in form if _axes_of(term) == axes))
                for axes in (_LEFT, _RIGHT, _FIRST)
            )
            _require(left and first and len(left + right + first) == len(form) and set(form.values()) == {1})
            tiles.append(Tile(left, right, first, key, _outer(_operator(y, key))))
        _require(self.extents[0] == self.extents[1] == self.extents[2])
        return Job(self.extents[0], self.extents[K], symmetric, tuple(levels), tuple(tiles))

    def _step(self, value: int, op: str, count: int) -> tuple[int, ...]:
        _require(value in self.program.computed)
        step = self.program.step(value)
        _require(step.op == op and len(step.operands) == count)
        return step.operands

    def _addends(self, value: int, depth: int) -> Iterator[int]:
        _require(depth < len(ORDERS) and value in self.program.computed)
        if self.program.step(value).op == "add":
            for operand in self._step(value, "add", 2):
                yield from self._addends(operand, depth + 1)
        else:
            yield value

    def _tile_sum(self, value: int) -> tuple[tuple[Reference, ...], list[Reference], list[Form]]:
        """Read sum(V Z / |D|). Return D's vectors and scalars, and V and Z in either order."""
        (quotient,) = self._step(value, CONTRACT, 1)
        equation, shape = self.program.step(value).equation, self.program.shape(quotient)
        _require(len(set(equation.inputs[0])) == len(shape) == 3 and not equation.output)
        product, size = self._step(quotient, "div", 2)
        (gap,), factors = self._step(size, "abs", 1), self._step(product, "mul", 2)
        _require(all(self.program.shape(each) == shape for each in (gap, *factors)))
        d = self._form(gap, (0, 1, 2), 0)
        _require(all(len(term) == 1 and len(term[0][1]) <= 1 for term in d))
        vectors = sorted((axes, reference, c) for ((reference, axes),), c in d.items() if axes)
        _require([axes for axes, _, _ in vectors] == [(0,), (1,), (2,)])
        sign = vectors[0][2]
        _require(abs(sign) == 1 and all(c == sign for _, _, c in vectors))
        counts = {reference: -c * sign for ((reference, axes),), c in d.items() if not axes}
        _require(set(counts.values()) <= {1, 2, 3})
        levels = sorted(reference for reference, count in counts.items() for _ in range(int(count)))
        forms = [self._form(each, (0, 1, 2), 0) for each in factors]
        return tuple(reference for _, reference, _ in vectors), levels, forms

    def _form(self, value: int, axes: Axes, depth: int) -> Form:
        axes = tuple(
            None if n == 1 else axis for axis, n in zip(axes, self.program.shape(value), strict=True)
        )
        if (value, axes) not in self.forms:
            _require(depth < _MAX_DEPTH)
            self.forms[value, axes] = form = self._expand(value, axes, depth)
            _require(len(form) <= _MAX_TERMS)
        return self.forms[value, axes]

    def _expand(self, value: int, axes: Axes, depth: int) -> Form:
        if value in self.program.inputs or self.program.step(value).is_slice:
            return {(self._read(value, axes),): 1}
        step = self.program.step(value)
        name = dict(zip(step.equation.output, axes, strict=True))
        if step.op == CONTRACT:
            summed = [index for index in step.summed if step.equation.extents[index] > 1]
            _require(len(summed) <= 1 and K not in axes and step.is_primitive and not step.constants)
            _require(len(step.operands) == 2 or not summed)
            name |= dict.fromkeys(summed, K)
        _require(step.op in (VIEW, CONTRACT, "add", "sub", "mul", "neg"))
        terms = zip(step.operands, step.equation.inputs, strict=True)
        forms = [self._form(operand, tuple(map(name.get, term)), depth + 1) for operand, term in terms]
        numbers = [number for number in step.constants if number is not None]
        if step.op in ("add", "sub"):
            _require(not numbers)
            return _combined([(1, forms[0]), (1 if step.op == "add" else -1, forms[1])])
        if len(forms) == 1:
            return _combined([(-1 if step.op == "neg" else prod(numbers), forms[0])])
        # Only reads are multiplied, so that each K belongs to one sum.
        _require(all(len(term) == 1 for form in forms for term in form))
        _require(K not in axes or step.op == CONTRACT)
        return _combined(
            (c * d, {_sorted(left + right): 1})
            for left, c in forms[0].items()
            for right, d in forms[1].items()
        )

    def _read(self, value: int, axes: Axes) -> Read:
        """An input, or a slice of one that is dense."""
        shape, starts = self.program.shape(value), []
        if value not in self.program.inputs:
            (spans,), (value,) = self.program.step(value).constants, self.program.operands(value)
            _require(value in self.program.inputs and all(span.step == 1 for span in spans))
            starts = [span.start for span in spans]
        strides = contiguous_strides(self.program.shape(value))
        for axis, n, stride, own in zip(axes, shape, strides, contiguous_strides(shape), strict=True):
            _require(n == 1 or (axis is not None and stride == own and self.extents.setdefault(axis, n) == n))
        offset = sum(start * stride for start, stride in zip(starts, strides, strict=False))
        return (value, offset), tuple(axis for axis in axes if axis is not None)


def _sorted(reads: Iterable[Read]) -> tuple[Read, ...]:
    return tuple(sorted(reads, key=lambda read: (-len(read[1]), read)))


def _axes_of(term: Sequence[Read]) -> tuple[tuple[int, ...], ...]:
    return tuple(axes for _, axes in term)


def _moved(key: tuple[Reference, ...], order: Sequence[int]) -> tuple[Reference, ...]:
    return tuple(key[axis] for axis in order)


def _where(form: Form, is_summed: bool) -> Form:
    return {term: c for term, c in form.items() if (K in term[0][1]) == is_summed}


def _combined(parts: Iterable[tuple[float, Form]]) -> Form:
    total: Form = defaultdict(float)
    for factor, form in parts:
        for term, c in form.items():
            total[term] += factor * c
    return {term: c for term, c in total.items() if c}


def _relabelled(form: Form, order: Sequence[int]) -> Form:
    names = (*order, K)
    return {
        _sorted((reference, tuple(names[axis] for axis in axes)) for reference, axes in term): c
        for term, c in form.items()
    }


def _operator(forms: dict[tuple[Reference, ...], Form], key: tuple[Reference, ...]) -> Form:
    """One tile of O applied to a tensor that is given by its tiles."""
    return _combined(
        (weight, _relabelled(forms[_moved(key, order)], order))
        for weight, order in zip(WEIGHTS, ORDERS, strict=True)
    )


def _outer(form: Form) -> tuple[tuple[Outer, ...], ...]:
    """Products of a matrix and a vector, gathered by the vector."""
    found: list[dict[Reference, list[Square]]] = [defaultdict(list) for _ in range(3)]
    for term, c in sorted(form.items()):
        _require(list(map(len, _axes_of(term))) == [2, 1] and sorted(sum(_axes_of(term), ())) == [0, 1, 2])
        (matrix, (row, column)), (vector, (axis,)) = term
        found[axis][vector].append((c, matrix, row > column))
    _require(all(1 <= len(each) <= 3 and max(map(len, each.values())) <= 4 for each in found))
    return tuple(tuple((vector, tuple(squares)) for vector, squares in each.items()) for each in found)
