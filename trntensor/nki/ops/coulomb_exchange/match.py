"""Finding the steps of J and K in a program, and deciding which kernel takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trntensor.backends.site import Function, Site
from trntensor.ir.ops import CONTRACT
from trntensor.ir.program import Program
from trntensor.ir.types import TensorType
from trntensor.nki.choice import Choice, Work, choose_executor, sized
from trntensor.nki.compiling import Compilation, kernels
from trntensor.nki.fallback import Probe, run_kernel
from trntensor.nki.launch import Device
from trntensor.nki.ops.coulomb_exchange.driver import coulomb_exchange, half_transform
from trntensor.nki.ops.coulomb_exchange.probe import HALF_PROBE, probe
from trntensor.nki.ops.coulomb_exchange.tiler import Extents, Plan, plan, plan_half, seconds_apart
from trntensor.nki.ops.transform.driver import unpacked
from trntensor.nki.ops.transform.tiler import copy_seconds
from trntensor.nki.targets import Target

_TORCH_ELEMENTS = 2**26  # of the squares that torch holds at a time, if it stands in for a kernel


@dataclass(frozen=True)
class CoulombExchange:
    """The constant of a call that gives J and K from integrals whose indices are `term`, and orbitals."""

    term: str  # "Pmn" or "mnP"

    name = "coulomb_exchange"

    def choose(
        self, kinds: Sequence[TensorType], chip: tuple[Target, int], device: Device | None
    ) -> Choice | None:
        """Where the steps run as one, or None if SBUF leaves the kernel too few orbitals at a time."""
        work = _extents(self.term, *kinds)
        chosen = plan(*chip, work)
        if chosen is None or (chosen.occupied < work.nocc and chosen.seconds > seconds_apart(*chip, work)):
            return None
        square_bytes, integral_bytes = 4 * work.nbasis**2, work.naux * work.matrix_bytes
        half_bytes = 4 * work.naux * work.nocc * work.nbasis
        whole = sized(
            2 * work.naux * work.nocc * work.nbasis**2,
            [integral_bytes, 4 * work.nbasis * work.nocc, 2 * square_bytes],
            [kind.resident for kind in kinds],
            torch_bytes=integral_bytes + 4 * half_bytes + 4 * work.is_packed * work.naux * square_bytes,
            torch_ops=4,
        )
        laying_out = copy_seconds(*chip, integral_bytes) if self.term == "mnP" else 0.0
        chosen = replace(chosen, seconds=chosen.seconds + laying_out)
        return _choose(self.name, work, whole, chosen, probe(work.is_packed), device)

    def bind_to(self, site: Site) -> Function:
        device, work = site.device(), _extents(self.term, *site.operands)
        chosen = plan(device.target, device.lnc, work)
        assert chosen is not None  # what fits SBUF does not depend on the number of P

        def run(eri: Tensor, c_occ: Tensor) -> list[Tensor]:
            eri = device.permute(eri, (2, 0, 1)) if self.term == "mnP" else eri
            kernel = partial(coulomb_exchange, device, eri, c_occ, chosen)
            return run_kernel(device, probe(work.is_packed), kernel, partial(_by_torch, eri, c_occ))

        return run


@dataclass(frozen=True)
class HalfTransform:
    """The constant of a call that gives X[P, i, n] = C[m, i] eri[P, m, n] and X[P, i, n] C[n, i]."""

    name = "half_transform"

    def choose(
        self, kinds: Sequence[TensorType], chip: tuple[Target, int], device: Device | None
    ) -> Choice | None:
        work = _extents("Pmn", *kinds)
        if (chosen := plan_half(*chip, work)) is None:
            return None
        square_bytes = 4 * work.naux * work.nbasis**2
        whole = sized(
            work.naux * work.nocc * work.nbasis**2,
            [kinds[0].nbytes, kinds[1].nbytes, 4 * work.naux * work.nocc * work.nbasis],
            [kind.resident for kind in kinds],
            torch_bytes=4 * square_bytes,
            torch_ops=4,
        )
        return _choose(self.name, work, whole, chosen, HALF_PROBE, device)

    def bind_to(self, site: Site) -> Function:
        device = site.device()
        chosen = plan_half(device.target, device.lnc, _extents("Pmn", *site.operands))
        assert chosen is not None

        def run(eri: Tensor, c_occ: Tensor) -> list[Tensor]:
            kernel = partial(half_transform, device, eri, c_occ, chosen)
            return run_kernel(device, HALF_PROBE, kernel, partial(_half_by_torch, eri, c_occ))

        return run


def _extents(term: str, eri: TensorType, c_occ: TensorType) -> Extents:
    nbasis, nocc = c_occ.shape
    return Extents(nbasis, nocc, eri.shape[term.index("P")], eri.packed)


def _choose(
    name: str, work: Extents, whole: Work, chosen: Plan, check: Probe, device: Device | None
) -> Choice:
    def compilations(target: Target, lnc: int) -> list[Compilation]:
        return kernels(name, work, chosen.instructions, lnc)

    return choose_executor(whole, torch.float32, lambda *_: chosen.seconds, device, check.name, compilations)


def _squares(eri: Tensor, nbasis: int) -> Iterator[Tensor]:
    """The integrals in parts, since squares take more room than triangles."""
    for part in eri.split(max(1, _TORCH_ELEMENTS // nbasis**2)):
        yield unpacked(part, nbasis) if part.ndim == 2 else part


def _half_by_torch(eri: Tensor, c_occ: Tensor) -> list[Tensor]:
    half = torch.cat([c_occ.T @ square for square in _squares(eri, len(c_occ))])
    return [half, (half * c_occ.T).sum((1, 2))]


def _by_torch(eri: Tensor, c_occ: Tensor) -> list[Tensor]:
    j, k = (c_occ.new_zeros((len(c_occ),) * 2) for _ in range(2))
    for square in _squares(eri, len(c_occ)):
        half, weights = _half_by_torch(square, c_occ)
        j, k = j + torch.tensordot(weights, square, 1), k + half.flatten(0, 1).T @ half.flatten(0, 1)
    return [j, k]


class Found(NamedTuple):
    """A call on the operands of the half-transform, and the value, if any, that each of its results is."""

    call: CoulombExchange | HalfTransform
    results: tuple[int | None, ...]
    kinds: tuple[TensorType, ...]


def matches(program: Program, half: int) -> Iterator[Found]:
    """If a value is half-transformed integrals in float32, the calls that could make it, largest first."""

    def is_step(value: int, subscripts: str, *operands: int) -> bool:
        step = program.step(value)
        number = {label: at for at, label in enumerate(dict.fromkeys(filter(str.isalpha, subscripts)))}
        terms = [tuple(map(number.get, term)) for term in subscripts.replace("->", ",").split(",")]
        is_free = (step.op, step.precision, step.executor) == (CONTRACT, "fast", None)
        return (
            is_free and step.operands == operands and [*step.equation.inputs, step.equation.output] == terms
        )

    def reader(of: int | None, subscripts: str, *operands: Any) -> int | None:
        readers = () if of is None else program.readers[of]
        return next((each for each in readers if is_step(each, subscripts, *operands)), None)

    operands, kind = program.operands(half), program.types[half]
    term = next((term for term in ("Pmn", "mnP") if is_step(half, f"{term},mi->Pin", *operands)), None)
    if term is None or kind.dtype != torch.float32 or not set(operands) <= set(program.inputs):
        return
    eri, c_occ = operands
    fitted, k = reader(half, "Pin,ni->P", half, c_occ), reader(half, "Pim,Pin->mn", half, half)
    j = reader(fitted, f"P,{term}->mn", fitted, eri)
    inner = {half, fitted} - {None}
    is_closed = all(set(program.readers[each]) <= {fitted, j, k} for each in inner if each is not None)
    if k is not None and is_closed and inner.isdisjoint(program.results):
        yield Found(CoulombExchange(term), (j, k), (program.types[k],) * 2)
    if program.types[eri].packed:
        yield Found(HalfTransform(), (half, fitted), (kind, kind.like(kind.shape[:1], kind.loops[:1])))
