"""The calls that a structured einsum is lowered to, on each executor and in each number format."""

from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from trntensor.backends import words
from trntensor.backends.site import Function, Site
from trntensor.backends.structured import (
    bind_gather,
    bind_products,
    gathered,
    indexed_on,
    matrices_of,
)
from trntensor.formats import complex_planes
from trntensor.formats.host import words_of
from trntensor.interpreter import binding, selections
from trntensor.interpreter.routine import Routine
from trntensor.ir.domain import Domain
from trntensor.ir.program import Program, Step
from trntensor.nki.ops.grouped import driver
from trntensor.runtime.blocks import run_blocks
from trntensor.runtime.ranks import SOLO, Ranks, ranks_in_force
from trntensor.runtime.workspace import new_result_on
from trntensor.structure.moves import Gather
from trntensor.structure.steps import Products


@dataclass(frozen=True)
class GatherCall:
    gather: Gather

    name = "gather"

    def bind_to(self, site: Site) -> Function:
        if site.result.resident:
            return selections.bind(self.gather, site)
        run = bind_gather(self.gather, site.result)
        return (lambda value: tuple(map(run, words_of(value)))) if site.result.format == "dd" else run


@dataclass(frozen=True)
class ProductsCall:
    step: Products
    precise: tuple[Step, ...] = ()  # under "dd", a placed contraction for each product
    limit_bytes: int | None = None

    name = "grouped_product"

    def bind_to(self, site: Site) -> Function:
        products, executor = self.step.products, site.step.executor
        if self.precise:
            return (self._on_split_tensors if site.result.resident else self._in_words)(site)
        if executor == "host":
            return bind_products(products, site.result, self.limit_bytes)
        by_kernel = partial(driver.grouped, site.device(), is_finite=site.is_finite)

        def real(
            a: Tensor, b: Tensor, out: Tensor | None = None, alpha: float = 1, beta: float = 0
        ) -> Tensor:
            value = (by_kernel if executor == "nki" else driver.by_torch)(a, b, products)
            return value if out is None else out.add(value, alpha=alpha)

        return complex_planes.bind(real) if site.result.dtype.is_complex else real

    def _each(self, site: Site) -> list[Function]:
        return [
            binding.bind(replace(site, step=step, result=site.result.but(shape=step.shape)))
            for step in self.precise
        ]

    def _on_split_tensors(self, site: Site) -> Function:
        pairs = list(zip(self._each(site), self.step.products, strict=True))
        return lambda a, b: driver.joined(
            [function(*driver.matrices(a, b, product)).reshape(-1) for function, product in pairs]
        )

    def _in_words(self, site: Site) -> Function:
        functions = self._each(site)

        def run(a: Any, b: Any) -> tuple[Tensor, ...]:
            result, at = (
                [new_result_on(site.result.device, (self.step.size,), site.result.dtype) for _ in range(2)],
                0,
            )
            a, b = ([word.contiguous() for word in words_of(value)] for value in (a, b))
            for product, function in zip(self.step.products, functions, strict=True):
                left = tuple(matrices_of(product, word, b[0])[0] for word in a)
                value = function(left, tuple(matrices_of(product, a[0], word)[1] for word in b))
                part = slice(at, at := at + value[0].numel())
                for whole, word in zip(result, value, strict=True):
                    whole[part].view(word.shape).copy_(word)
            return tuple(result)

        return run


@dataclass(frozen=True)
class ScatterCall:
    """Adds a gather of its first operand into its second, and gives nothing."""

    gather: Gather

    name = "scatter_add"

    def bind_to(self, site: Site) -> Function:
        kind = site.operands[1]
        if kind.format != "dd":
            return bind_gather(self.gather, kind, adds=True)

        def add(value: Any, out: words.Words) -> None:
            where, sources, weights = indexed_on(self.gather, kind)
            part = tuple(gathered(word, sources, weights, kind.dtype) for word in words_of(value))
            for whole, word in zip(out, _added(tuple(whole[where] for whole in out), part), strict=True):
                whole[where] = word

        return add


@dataclass(frozen=True)
class SectorLoop:
    """A loop over the slices that are not empty. Each has blocks of its own, and so a program of its own."""

    domain: Domain
    bodies: tuple[Program, ...]  # each takes the operands and the result, and adds its part to that
    is_shared: bool

    @property
    def name(self) -> str:
        return f"for_sectors[{self.domain.count:,}]"

    def bind_to(self, site: Site) -> Function:
        kind, bodies = site.result, dict(zip(self.domain.blocks(), self.bodies, strict=True))
        routine = cache(lambda block: Routine(bodies[block], binding.bind, site))

        def run(*operands: Any) -> Any:
            ranks, loops = ranks_in_force() if self.is_shared else SOLO, range(len(self.domain.cuts))
            parts = tuple(
                new_result_on(kind.device, kind.shape, kind.dtype).zero_()
                for _ in range(1 + (kind.format == "dd"))
            )
            total = parts if kind.format == "dd" else parts[0]
            run_blocks(
                self.domain, lambda block: routine(block).run(*operands, total), [], ranks, loops, "einsum"
            )
            return _all_reduce_words(ranks, parts) if kind.format == "dd" else ranks.all_reduce(parts[0])

        return run


def _added(a: words.Words, b: words.Words) -> words.Words:
    if a[0].is_complex():
        return words.as_complex(words.add(words.as_real(a), words.as_real(b)))
    return words.add(a, b)


def _all_reduce_words(ranks: Ranks, own: words.Words) -> words.Words:
    if ranks.size == 1 or not own[0].numel():
        return own
    total = reduce(_added, map(tuple, ranks.all_gather(torch.stack(own))))
    return tuple(word.to(own[0].device) for word in total)
