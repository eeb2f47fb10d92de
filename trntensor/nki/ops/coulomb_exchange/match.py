"""Finding the steps of J and K in a program, and deciding if the kernel takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trntensor.backends.site import Function, Site
from trntensor.ir.ops import CONTRACT
from trntensor.ir.program import Program
from trntensor.ir.types import TensorType
from trntensor.nki.choice import Choice, choose_executor, sized
from trntensor.nki.compiling import kernels
from trntensor.nki.fallback import run_kernel
from trntensor.nki.launch import Device
from trntensor.nki.ops.coulomb_exchange.driver import coulomb_exchange
from trntensor.nki.ops.coulomb_exchange.probe import probe
from trntensor.nki.ops.coulomb_exchange.tiler import Extents, plan
from trntensor.nki.ops.transform.driver import unpacked
from trntensor.nki.ops.transform.tiler import copy_seconds
from trntensor.nki.targets import Target


@dataclass(frozen=True)
class CoulombExchange:
    """The constant of a call that gives J and K from integrals whose indices are `term`, and orbitals."""

    term: str  # "Pmn" or "mnP"

    name = "coulomb_exchange"

    def extents(self, eri: TensorType, c_occ: TensorType) -> Extents:
        nbasis, nocc = c_occ.shape
        return Extents(nbasis, nocc, eri.shape[self.term.index("P")], eri.packed)

    def choose(
        self, kinds: Sequence[TensorType], chip: tuple[Target, int], device: Device | None
    ) -> Choice | None:
        """Where the steps run as one, or None if the kernel cannot hold them."""
        work = self.extents(*kinds)
        if (chosen := plan(*chip, work)) is None:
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
        return choose_executor(
            whole,
            torch.float32,
            lambda *_: chosen.seconds + laying_out,
            device,
            probe(work.is_packed).name,
            lambda _, lnc: kernels(self.name, work, chosen.instructions, lnc),
        )

    def bind_to(self, site: Site) -> Function:
        device, work = site.device(), self.extents(*site.operands)
        chosen = plan(device.target, device.lnc, work)
        assert chosen is not None  # what fits SBUF does not depend on the number of P

        def run(eri: Tensor, c_occ: Tensor) -> list[Tensor]:
            eri = device.permute(eri, (2, 0, 1)) if self.term == "mnP" else eri
            kernel = partial(coulomb_exchange, device, eri, c_occ, chosen)
            return run_kernel(device, probe(work.is_packed), kernel, partial(_by_torch, eri, c_occ))

        return run


def _by_torch(eri: Tensor, c_occ: Tensor) -> list[Tensor]:
    j, k = (c_occ.new_zeros((len(c_occ),) * 2) for _ in range(2))
    for part in eri.split(max(1, 2**26 // len(c_occ) ** 2)):  # squares take more room than triangles
        square = unpacked(part, len(c_occ)) if part.ndim == 2 else part
        half = c_occ.T @ square
        j = j + torch.tensordot((half * c_occ.T).sum((1, 2)), square, 1)
        k = k + half.flatten(0, 1).T @ half.flatten(0, 1)
    return [j, k]


class Found(NamedTuple):
    call: CoulombExchange
    operands: tuple[int, ...]  # the integrals and the orbitals
    results: tuple[int | None, int]  # J, if it is wanted, and K


def match(program: Program, half: int) -> Found | None:
    """Recognise a value as half-transformed integrals in float32, from which only K and J are made."""

    def is_step(value: int, subscripts: str, *operands: int) -> bool:
        step = program.step(value)
        number = {label: at for at, label in enumerate(dict.fromkeys(filter(str.isalpha, subscripts)))}
        terms = [tuple(map(number.get, term)) for term in subscripts.replace("->", ",").split(",")]
        is_free = (step.op, step.precision, step.executor) == (CONTRACT, "fast", None)
        return (
            is_free and step.operands == operands and [*step.equation.inputs, step.equation.output] == terms
        )

    operands = program.operands(half)
    term = next((term for term in ("Pmn", "mnP") if is_step(half, f"{term},mi->Pin", *operands)), None)
    if term is None or program.types[half].dtype != torch.float32 or not set(operands) <= set(program.inputs):
        return None
    eri, c_occ = operands
    *others, k = dict.fromkeys(program.readers[half]) or (half,)
    if half in program.results or not is_step(k, "Pim,Pin->mn", half, half):
        return None
    if not others:
        return Found(CoulombExchange(term), operands, (None, k))
    fitted, readers = others[0], program.readers[others[0]]
    if len(others) == len(readers) == 1 and fitted not in program.results:
        is_coulomb = is_step(fitted, "Pin,ni->P", half, c_occ) and is_step(
            readers[0], f"P,{term}->mn", fitted, eri
        )
        return Found(CoulombExchange(term), operands, (readers[0], k)) if is_coulomb else None
    return None
