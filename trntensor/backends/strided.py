"""Contractions of strided CPU tensors as the host engine's problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from trntensor import engine
from trntensor.backends.site import Function, Site
from trntensor.engine import Epilogue, Problem, Source, Triangle
from trntensor.ir.equation import Equation, Indices, Role, Shape
from trntensor.ir.nest import Loop, contiguous_strides, strides_in_order
from trntensor.ir.program import Program, Step
from trntensor.runtime.machine import least_threaded_seconds
from trntensor.runtime.workspace import new_result
from trntensor.torch_internals import is_zero_tensor

Term = Sequence[int | None]  # the index of each axis, or None for one of size 1

_MAX_LAYOUTS = 16  # of one step's tensors, for which it keeps the engine's plan at hand


def loops_of(equation: Equation, terms: Sequence[Term], strides: Sequence[Shape]) -> tuple[Loop, ...]:
    """A loop for each index. `terms` and `strides` are those of A, of B, and of any other tensors."""
    table = [[0] * len(terms) for _ in equation.extents]
    for tensor, (term, steps) in enumerate(zip(terms, strides, strict=True)):
        for index, step in zip(term, steps, strict=True):
            if index is not None:
                table[index][tensor] += step  # a repeated index walks a diagonal
    left, right, output = equation.inputs[0], equation.inputs[1:], equation.output
    loops = []
    for index, extent in enumerate(equation.extents):
        role: Role = "batch" if right and index in right[0] else "m"
        role = "k" if index not in output else role if index in left else "n"
        loops.append(Loop(role, extent, tuple(table[index])))
    return tuple(loops)


def can_unpack(step: Step, side: int) -> bool:
    """Whether a product sums over one index of a triangle, and keeps the other to itself."""
    if len(step.operands) != 2:
        return False
    square, roles = set(step.equation.inputs[side][1:]), step.roles
    return len(square & set(roles["k"])) == len(square & set(roles["n" if side else "m"])) == 1


def readable(tensor: Tensor) -> Tensor:
    """Forward-mode autograd has tensors of zeros with no memory."""
    return tensor.clone() if is_zero_tensor(tensor) else tensor


@dataclass(frozen=True)
class Contraction:
    """One or two operands of any dtype and strides. The one at `packed`, if any, is a stack of triangles."""

    equation: Equation
    dtype: torch.dtype
    packed: int | None = None

    @property
    def is_elementwise(self) -> bool:
        equation = self.equation
        return len(equation.inputs) == 2 and len(equation.output) == len(equation.extents)

    @cached_property
    def seconds(self) -> float:
        """A rough time on one thread."""
        loops = loops_of(self.equation, (), ())
        extents = [
            prod(loop.extent for loop in loops if loop.role == role) for role in ("batch", "m", "n", "k")
        ]
        return engine.seconds(extents, self.dtype, 1)

    def result_order(self, strides: Sequence[Shape]) -> Indices:
        """The result's indices in the memory order that is cheapest to write, outermost first."""
        equation = self.equation
        if self.packed is not None:
            aux, *square = equation.inputs[self.packed]
            return tuple(sorted(equation.output, key=lambda index: (index in square) - (index == aux)))
        terms, strides = (*equation.inputs, ())[:2], (*strides, ())[:2]
        return tuple(engine.result_order(loops_of(equation, terms, strides), self.dtype))

    def problem(self, sources: tuple[Source, ...], strides: Sequence[Shape], result: Shape) -> Problem:
        """With a triangle, its operand comes second here, whichever it is in the equation."""
        equation, triangle = self.equation, None
        terms: Sequence[Term] = [*equation.inputs, ()][:2]
        strides = [*strides, ()][:2]
        if self.packed is not None:
            aux, row, column = equation.inputs[self.packed]
            other, (aux_stride, pair_stride) = 1 - self.packed, strides[self.packed]
            equation = Equation((terms[other], terms[self.packed]), equation.output, equation.extents, ())  # type: ignore[arg-type]
            terms, strides = [terms[other], (aux,)], [strides[other], (aux_stride,)]
            sources, triangle = (sources[other], sources[self.packed]), Triangle(row, column, pair_stride)
        loops = loops_of(equation, (*terms, equation.output), (*strides, result))
        return Problem(loops, self.dtype, sources, Epilogue.plain(self.dtype, self.dtype), triangle)

    def bind(self, order: str | None, scratch_bytes: int | None) -> Function:
        """Unless given `out` or an order, the function picks a new result's memory order."""
        dtype, shape = self.dtype, self.equation.shape(self.equation.output)
        known: dict[Any, tuple[engine.Bound, Shape]] = {}
        is_elementwise = self.is_elementwise

        def run(
            *operands: Tensor, out: Tensor | None = None, alpha: complex = 1, beta: complex = 0
        ) -> Tensor:
            if out is None:
                beta, out = 0, new_result(shape, dtype, order) if order else None
            else:
                increment_version(out)
            layouts = tuple([(x.stride(), x.dtype, x.is_conj(), x.is_neg()) for x in operands])
            is_alone = (least := least_threaded_seconds.get()) and self.seconds < least
            key = (layouts, None if out is None else out.stride(), 1 if is_alone else torch.get_num_threads())
            if (found := known.get(key)) is None:
                if len(known) >= _MAX_LAYOUTS:
                    known.clear()
                found = known[key] = _bound(self, *key, scratch_bytes)
            if out is None:
                out = new_result(shape, dtype).as_strided_(shape, found[1])
            is_plain = is_elementwise and layouts[0][1:] == layouts[1][1:] == (dtype, False, False)
            if is_plain and alpha == 1 and beta == 0:
                _multiply(found[0].problem.loops, *operands, out)
                return out
            ordered = operands[::-1] if self.packed == 0 else operands
            found[0](*map(readable, ordered), out, alpha=alpha, beta=beta)
            return out

        return run


def _multiply(loops: Sequence[Loop], *tensors: Tensor) -> None:
    """With nothing to sum or convert, torch's one pass is quicker than the engine's two."""
    extents, strides = [loop.extent for loop in loops], zip(*(loop.strides for loop in loops), strict=True)
    a, b, c = (x.detach().as_strided(extents, steps) for x, steps in zip(tensors, strides, strict=True))
    torch.mul(a, b, out=c)


@lru_cache(maxsize=1024)
def _bound(
    contraction: Contraction,
    layouts: Sequence[Any],
    result: Shape | None,
    threads: int,
    scratch_bytes: int | None,
) -> tuple[engine.Bound, Shape]:
    equation, strides = contraction.equation, [layout[0] for layout in layouts]
    if result is None:
        result = strides_in_order(equation.output, contraction.result_order(strides), equation.extents)
    sources = tuple([Source(*layout[1:]) for layout in layouts])
    return engine.bind(contraction.problem(sources, strides, result), threads, scratch_bytes), result


@dataclass(frozen=True)
class ProductSum:
    """The constant of a call that adds products into one result. Its operands are theirs, two for each."""

    terms: tuple[tuple[Equation, float], ...]  # with the factor of each
    dtype: torch.dtype
    scratch_bytes: int | None

    name = "product_sum"

    def bind_to(self, site: Site) -> Function:
        products = [Contraction(each, self.dtype).bind("C", self.scratch_bytes) for each, _ in self.terms]
        factors = [factor for _, factor in self.terms]

        def run(*operands: Tensor, out: Tensor | None = None) -> Tensor | None:
            for at, (product, factor) in enumerate(zip(products, factors, strict=True)):
                out = product(*operands[2 * at : 2 * at + 2], out=out, alpha=factor, beta=int(at > 0))
            return out

        return run


@dataclass(frozen=True)
class FusedProduct:
    """The constant of a call that runs `body`: one product or none, and an epilogue with all the rest."""

    body: Program
    equation: Equation  # of the product
    dtype: torch.dtype
    epilogue: Epilogue
    numbers: tuple[float, ...]
    mirror: tuple[int, int] | None
    # The call's operand and its indices, for A and B and then for each of the epilogue's inputs.
    reads: tuple[tuple[int, tuple[int | None, ...]], ...]
    writes: tuple[tuple[int | None, ...], ...]  # the indices of each result
    limit_bytes: int | None

    @property
    def name(self) -> str:
        return "sweep" if self.epilogue.is_sweep else "fused_product"

    def _bound(self, sources: tuple[Source, ...], strides: Sequence[Shape], threads: int) -> engine.Bound:
        terms = [term for _, term in self.reads]
        loops = loops_of(self.equation, (*terms[:2], *self.writes, *terms[2:]), strides)
        problem = Problem(loops, self.dtype, sources, self.epilogue, mirror=self.mirror)
        return engine.bind(problem, threads, self.limit_bytes)

    @property
    def scratch_bytes(self) -> int:
        """For contiguous tensors."""
        kinds = [self.body.types[value] for value, _ in self.reads]
        kinds[2:2] = [self.body.types[result] for result in self.body.results]
        sources, strides = (
            tuple(Source(kind.dtype) for kind in kinds[:2]),
            [contiguous_strides(kind.shape) for kind in kinds],
        )
        return self._bound(sources, strides, torch.get_num_threads()).report().scratch_bytes

    def bind_to(self, site: Site) -> Function:
        kinds = [self.body.types[result] for result in self.body.results]
        bound = lru_cache(maxsize=_MAX_LAYOUTS)(self._bound)

        def run(*operands: Tensor) -> list[Tensor]:
            a, b, *inputs = (readable(operands[position]) for position, _ in self.reads)
            results = [new_result(kind.shape, kind.dtype) for kind in kinds]
            tensors = (a, b, *results, *(each.resolve_conj().resolve_neg() for each in inputs))
            strides = tuple(tensor.stride() for tensor in tensors)
            bound((Source.of(a), Source.of(b)), strides, torch.get_num_threads())(
                *tensors, numbers=self.numbers
            )
            return results

        return run
