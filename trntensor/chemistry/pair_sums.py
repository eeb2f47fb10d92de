"""The program behind every MP2 energy: `PairSums` of one spin's orbitals, or of two."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil, floor, log2

import torch
from torch import Tensor

from trntensor.chemistry.call import Call
from trntensor.chemistry.orbitals import Orbitals, check_energies
from trntensor.compiler.context import Context, context_of
from trntensor.compiler.pipeline import Executable, compiled, fitted
from trntensor.errors import MemoryLimitError
from trntensor.ir.graph import Graph
from trntensor.ir.ops import PairSums
from trntensor.ir.program import Program
from trntensor.ir.types import TensorType
from trntensor.nki.device import host_values
from trntensor.nki.launch import untracked
from trntensor.runtime.dtypes import CPU
from trntensor.runtime.operands import addressed, type_of
from trntensor.runtime.ranks import Ranks
from trntensor.runtime.resident import is_resident

_NO_LIMIT = 2**62


def pair_sums(
    call: Call, ranks: Ranks, first: Orbitals, second: Orbitals | None = None, total: bool = False
) -> Tensor:
    """Return direct and exchange as (2, nocc, nocc2), in float64 on the host. `second` is the other spin.

    With `total`, return the closed-shell energy where the call's results belong.
    """
    sides = (first,) if second is None else (first, second)
    gaps = [gap for side in sides if (gap := check_energies(call.name, side.eps_occ, side.eps_vir))]
    call.refuse_narrowing()
    device = torch.device("meta") if call.is_meta else CPU
    result = TensorType((2, first.shape[0], sides[-1].shape[0]), torch.float64, device)
    if total:
        home = {"place": "chip"} if call.is_resident else {"device": call.home}
        result = result.but(shape=(), dtype=call.dtype.to_real(), **home)
    # Meta tensors have no values: only a device's profile is left to gain from running on them.
    if any(0 in side.shape for side in sides) or (call.is_meta and not call.uses_device):
        zeros = torch.zeros(result.shape, dtype=torch.float64, device=device)
        return call.deliver(zeros, result.dtype) if total else zeros
    values = [value for side in sides for value in (addressed(side.b), *_centred(call, side))]
    values = [untracked(value) if isinstance(value, Tensor) else value for value in values]
    inputs = tuple(type_of(value).but(tracked=False) for value in values)
    span = (
        (2.0 ** floor(log2(min(gaps)[0])), 2.0 ** min(1023, ceil(log2(max(high for _, high in gaps)))))
        if gaps
        else None
    )
    sums = PairSums(call.dtype, total, span)

    def build() -> Program:
        graph = Graph(inputs)
        return graph.finish(
            [graph.call(sums, range(len(inputs)), result, precision=call.precision, tolerance=call.tolerance)]
        )

    with call.arithmetic():
        compile_in = partial(compiled, (sums, inputs, result, call.precision, call.tolerance), None, build)
        executable = agreed_executable(compile_in, context_of(values, call.limit_bytes, ranks.size), ranks)
        return executable(*values, distributed=ranks.group)[0]


def agreed_executable(
    compile_in: Callable[[Context], Executable], context: Context, ranks: Ranks
) -> Executable:
    """Ranks need not have the same memory, so all compile for the one that has least."""
    try:
        executable = fitted(compile_in, context)
    except MemoryLimitError:
        ranks.least(0)
        raise
    limit_bytes = ranks.least(executable.context.limit_bytes or _NO_LIMIT)
    if limit_bytes == 0:
        raise MemoryLimitError("another rank has too little memory, and says there how much it needs")
    return executable if limit_bytes == _NO_LIMIT else compile_in(replace(context, limit_bytes=limit_bytes))


def _centred(call: Call, orbitals: Orbitals) -> tuple[Tensor, Tensor]:
    """The energies, from the middle of the gap if a device may round them: float32 then keeps a small gap."""
    occ, vir = orbitals.eps_occ, orbitals.eps_vir
    if call.precision == "dd":  # its gaps are formed on the host
        return host_values(occ), host_values(vir)
    may_round = call.precision == "fast" and (call.uses_device or occ.is_mps)
    if not may_round or any(is_resident(eps) or eps.is_meta for eps in (occ, vir)):
        return occ, vir
    occ, vir = occ.cpu().double(), vir.cpu().double()
    middle = (occ.max() + vir.min()) / 2
    return occ - middle, vir - middle
