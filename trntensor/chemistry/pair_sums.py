"""The sums behind every MP2 energy, for each pair of occupied orbitals.

With T[i, j, a, b] = sum over P of B[i, a, P] B'[j, b, P], and D = eps[i] + eps'[j] - eps[a] - eps'[b]:
direct[i, j] = sum over a, b of |T|^2 / D, and exchange[i, j] = sum over a, b of conj(T[a, b]) T[b, a] / D.
"""

from collections.abc import Iterator
from math import isqrt, prod

import torch
from torch import Tensor

from trntensor.chemistry.blocks import Pairs, Shortfall
from trntensor.chemistry.call import Call, Route
from trntensor.chemistry.orbitals import Orbitals, check_energies
from trntensor.chemistry.pair_engines import (
    EinsumEngine,
    Engine,
    HostEngine,
    KernelEngine,
    assemble,
    block_sums,
)
from trntensor.chemistry.pair_slices import SlicedEngine
from trntensor.nki import pair_energy as fused
from trntensor.nki.backend import KERNEL_BACKENDS
from trntensor.nki.device import is_resident
from trntensor.nki.launch import KERNEL_DTYPES
from trntensor.nki.targets import Target
from trntensor.progress import progress
from trntensor.runtime import probes
from trntensor.runtime.choice import Choice, Work, choose_fused
from trntensor.runtime.distributed import Team
from trntensor.runtime.workspace import Scratch, ceiling

_TASKS_PER_RANK = (2, 3, 4, 6, 8, 16)
_IMBALANCE = 1.02  # of the busiest rank over the mean


def pair_sums(call: Call, team: Team, first: Orbitals, second: Orbitals | None = None) -> Tensor:
    """Return direct and exchange as (2, nocc, nocc2), in float64 on the host.

    `second` is the other spin, with which there is no exchange.
    """
    return _run(call, team, first, second, total=False)


def closed_shell_energy(call: Call, team: Team, orbitals: Orbitals) -> Tensor:
    """Return the sum of 2 direct - exchange, unrounded, and on the device if it was added up there."""
    return _run(call, team, orbitals, None, total=True)


def _run(call: Call, team: Team, first: Orbitals, second: Orbitals | None, total: bool) -> Tensor:
    sides = (first,) if second is None else (first, second)
    gaps = [check_energies(call.name, side.eps_occ, side.eps_vir) for side in sides]
    pairs = Pairs(range(first.shape[0]), range(sides[-1].shape[0]), second is None)
    host = "meta" if call.is_meta else "cpu"
    route = call.route(lambda: _choose(call, sides, pairs, gaps))
    if call.has_nothing_to_do(route) or any(0 in side.shape for side in sides):
        sums = assemble(pairs, iter(()), host)
        return sums.sum() if total else sums

    with call.arithmetic(), ceiling(call.limit_bytes), Scratch() as scratch:
        engine = _engine(call, route, first, sides[-1], second is None, scratch)
        if total and team.size == 1 and isinstance(engine, KernelEngine) and engine.block_edge >= engine.nocc:
            return engine.energy()
        tasks = _deal(pairs, team)
        tiles = _with_progress(block_sums(engine, tasks), sum(task.count for task in tasks), team)
        if total and team.size == 1:
            energies = (
                (2 * part[0] - part[1]).sum() * (1 if tile.is_diagonal else 2) for tile, part in tiles
            )
            return torch.stack(list(energies)).sum()
        sums = assemble(pairs, tiles, host)
    if not call.is_meta:
        team.add_up(sums)  # each pair is one rank's, so this adds only zeros to it
    return (2 * sums[0] - sums[1]).sum() if total else sums


def _engine(
    call: Call, route: Route, first: Orbitals, second: Orbitals, exchange: bool, scratch: Scratch
) -> Engine:
    if route == "host":
        shortfalls = []
        for kind in (HostEngine, SlicedEngine):
            try:
                return kind(call, first, second, exchange, scratch)
            except Shortfall as shortfall:
                shortfalls.append(shortfall)
        raise min(shortfalls, key=lambda shortfall: shortfall.least_bytes)
    if route == "kernel":
        return KernelEngine(call, first, second, exchange)
    return EinsumEngine(call, first, second, exchange, route)


def _deal(pairs: Pairs, team: Team) -> list[Pairs]:
    """This rank's pairs. They depend on the shapes alone, as ranks may have different amounts of memory."""
    if team.size == 1:
        return [pairs]
    # Large tasks make quicker GEMMs, so take the largest that still share out evenly.
    for each in _TASKS_PER_RANK:
        tasks = list(pairs.split(max(1, isqrt(pairs.count // (each * team.size)))))
        loads = [0] * team.size
        for task, owner in zip(tasks, team.deal([task.count for task in tasks]), strict=True):
            loads[owner] += task.count
        if max(loads) * team.size <= _IMBALANCE * pairs.count:
            break
    return [tasks[task] for task in team.share([task.count for task in tasks])]


def _with_progress(
    tiles: Iterator[tuple[Pairs, Tensor]], count: int, team: Team
) -> Iterator[tuple[Pairs, Tensor]]:
    with progress("MP2 pairs", count, "pair", show=team.rank == 0) as bar:
        for tile, sums in tiles:
            yield tile, sums
            bar.update(tile.count)


def _choose(
    call: Call, sides: tuple[Orbitals, ...], pairs: Pairs, gaps: list[tuple[float, float] | None]
) -> Choice:
    if any(0 in side.shape for side in sides):
        return Choice("host", "there is no work")
    least, greatest = fused.GAP_RANGE
    if call.backend not in KERNEL_BACKENDS and any(
        gap and not least <= gap[0] <= gap[1] <= greatest for gap in gaps
    ):
        return Choice("host", "the orbital energies are beyond the kernel's range")
    (nocc, nvir, naux), other = sides[0].shape, None if pairs.symmetric else sides[-1].shape[:2]
    real = torch.float32 if call.dtype.is_complex else call.dtype

    def seconds(target: Target, lnc: int) -> float:
        once = fused.estimate_seconds(
            target, lnc, nocc, nvir, naux, real, other=other, exchange=pairs.symmetric
        )
        return once * (4 if call.dtype.is_complex else 1)

    sizes = [prod(side.shape) * call.dtype.itemsize for side in sides]
    t_elements = pairs.count * nvir * sides[-1].shape[1]
    work = Work(
        t_elements * naux,
        sum(sizes),
        call.dtype.itemsize,
        upload_bytes=sum(size for size, side in zip(sizes, sides, strict=True) if not is_resident(side.b)),
        download_bytes=0 if call.is_resident else call.dtype.itemsize,
        resident=call.is_resident,
        torch_bytes=12 * 4 * t_elements,  # float32 passes over T, D, the amplitudes and two products
        torch_ops=10,
    )
    name = probes.pair_energy(real).name if real in KERNEL_DTYPES else None
    return choose_fused(work, call.dtype, seconds, call.device, name)
