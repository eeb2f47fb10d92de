"""`triples_energy`: the (T) correction to closed-shell CCSD, from fitted integrals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations_with_replacement, permutations
from math import fsum, nan, prod
from operator import add, index, itemgetter
from typing import Any

import torch
from torch import Tensor

from trntensor.cc.triples_blocks import Blocks, Inputs, footprint, pairs_of, pattern_of
from trntensor.cc.triples_tiles import MIN_EDGE, Orbit, Tiles, candidates
from trntensor.chemistry.call import Call, on_host, slice_block, start_call
from trntensor.chemistry.orbitals import check_energies
from trntensor.contract.einsum import einsum
from trntensor.errors import CastingError, EinsumError, MemoryLimitError
from trntensor.fusion import capture
from trntensor.ir.domain import Block, ceil_div
from trntensor.ir.types import dtype_name
from trntensor.nki.backend import KERNEL_BACKENDS
from trntensor.nki.device import Device
from trntensor.nki.ops.triples import tiler
from trntensor.nki.ops.triples.job import ORDERS, WEIGHTS
from trntensor.plan.limits import shortfall
from trntensor.runtime.blocks import Scatter, run_blocks
from trntensor.runtime.dtypes import CPU, torch_dtype
from trntensor.runtime.machine import host
from trntensor.runtime.operands import Operand, adopt_numbers, adopt_tensor
from trntensor.runtime.ranks import Ranks, collective_errors, join
from trntensor.runtime.workspace import available_bytes

_NAME = "triples_energy"
_AXES = Inputs("ov", "oovv", "Noo", "Nov", "Nvv", "o", "v")  # type: ignore[arg-type]

_HOST_EDGE = 128  # the largest, so that a tile of W stays near the last cache
_HOST_TILE_SECONDS, _HOST_MULTIPLY_ADD_SECONDS = 6e-4, 3e-11
_SWEEP_MULTIPLY_ADDS = 100  # take as long as an element's share of the final sum
_W_COPIES = 8  # the compiler keeps no value of more than half its limit, and the kernel holds three
_MOST_FORBIDDEN = 1e-6  # of an amplitude that symmetry makes zero
_SCRATCH_BYTES = 2**17  # the least that is left to the products


def orbit_energy(
    x: Sequence[Tensor],
    y: Sequence[Tensor],
    g: Sequence[Tensor],
    t1: Sequence[Tensor],
    eps_occ: Sequence[Tensor],
    eps_vir: Tensor,
    orbit: Orbit,
    last_two_equal: bool,
    x_axes: str,
) -> Tensor:
    """Sum V (4 W + cycles - 2 transpositions) / |D| for one i, j, k, over every arrangement of three tiles.

    `Blocks` describes the operands. Below, p, q and r are positions in both (i, j, k) and (a, b, c).
    """
    pair, tile_pair = list(permutations(range(3), 2)).index, pairs_of(orbit).index
    tiles = list(dict.fromkeys(permutations(orbit)))

    def connected(tile: Sequence[int], p: int, q: int, r: int) -> Tensor:
        left = x[p][2 * tile_pair((tile[p], tile[q])) + (p > q)]
        first, second, third = ("abc"[axis] for axis in (min(p, q), max(p, q), r))
        return einsum(f"{x_axes.format(first, second)},f{third}->abc", left, y[pair((r, q))][tile[r]])

    def disconnected(tile: Sequence[int], p: int, q: int, r: int) -> Tensor:
        return g[2 - r][tile_pair((tile[p], tile[q]))].unsqueeze(r) * along(r, t1[r][tile[r]])

    def along(axis: int, vector: Tensor) -> Tensor:
        return vector[(slice(None), *[None] * (2 - axis))]

    def permuted(w: dict[Any, Tensor], tile: Sequence[int], order: Sequence[int]) -> Tensor:
        return w[tuple(tile[axis] for axis in order)].permute([order.index(axis) for axis in range(3)])

    # If j = k, half of the products are the others with b and c exchanged.
    orders = [order for order in ORDERS if not last_two_equal or order.index(1) < order.index(2)]
    w = {tile: reduce(add, [connected(tile, *order) for order in orders]) for tile in tiles}
    if last_two_equal:
        w = {tile: w[tile] + permuted(w, tile, (0, 2, 1)) for tile in tiles}
    energies = []
    for tile in tiles:
        v = reduce(add, [disconnected(tile, *order) for order in ORDERS if order[0] < order[1]], w[tile])
        z = reduce(add, [c * permuted(w, tile, order) for c, order in zip(WEIGHTS, ORDERS, strict=True)])
        d = reduce(add, [along(axis, eps_occ[axis] - eps_vir[tile[axis]]) for axis in range(3)])
        energies.append((v * z / d.abs()).sum())
    return reduce(add, energies)


def triples_energy(
    t1: Any,
    t2: Any,
    b_oo: Any,
    b_ov: Any,
    b_vv: Any,
    eps_occ: Any,
    eps_vir: Any,
    *,
    irreps: tuple[Sequence[int], Sequence[int]] | None = None,
    dtype: Any = None,
    precision: str = "fast",
    tolerance: float | None = None,
    memory_limit: int | str | None = None,
    distributed: Any = False,
) -> float:
    """Return the (T) correction for canonical orbitals, or NaN for meta tensors.

    The amplitudes are t1[i, a] and t2[i, j, a, b] = t2[j, i, b, a], and (pq|rs) sums b[Q, p, q] b[Q, r, s].
    Any of them may be a memory map. `irreps` gives the ids of the occupied and of the virtual orbitals in
    D2h or a subgroup, as PySCF numbers them. The products run in `dtype`, and triples are added in float64.
    """
    arguments = (t1, t2, b_oo, b_ov, b_vv, eps_occ, eps_vir)
    with collective_errors(distributed, arguments):
        inputs = _adopt(arguments)
        natural = reduce(torch.promote_types, map(torch_dtype, inputs[:5]))
        call = start_call(_NAME, inputs, natural, dtype, precision, memory_limit, tolerance)
        if call.dtype not in (torch.float32, torch.float64):
            raise CastingError(f"{_NAME} computes in float32 or float64, not {dtype_name(call.dtype)}")
        call.refuse_narrowing()
        check_energies(_NAME, inputs.eps_occ, inputs.eps_vir)
        ids = _read_irreps(irreps, *inputs.t1.shape)
        if irreps is not None and not call.is_meta:
            _check_symmetry(inputs.t2, *ids)
        ranks = join(distributed, (_NAME, inputs.b_ov.shape[0], ids, call.dtype, precision, call.tolerance))
    if len(ids[0]) < 2 or len(ids[1]) < 2 or 0 in inputs.b_ov.shape:
        return 0.0
    if precision == "kahan":  # which is float64 on the host
        call = call.on_host()
    if call.is_meta and not call.uses_device:
        return nan
    with call.arithmetic(), torch.no_grad():
        return _sum_triples(call, ranks, inputs, ids)


def _sum_triples(call: Call, ranks: Ranks, inputs: Inputs, irreps: Sequence[Sequence[int]]) -> float:
    is_resident = call.uses_device and (call.backend in KERNEL_BACKENDS or call.dtype == torch.float32)
    device = call.device if is_resident else None
    tiles, group, spare_bytes = _choose_tiles(call, ranks, irreps, inputs.b_ov.shape[0], device)
    source_bytes = 2 * sum(prod(each.shape) for each in inputs[:5]) * call.dtype.itemsize
    keeps_sources = device is not None and source_bytes <= spare_bytes // 4
    # What the blocks leave serves the products that build them and, in turn, each triple.
    limit = call.limit_bytes and spare_bytes - source_bytes * keeps_sources
    blocks = Blocks(replace(call, limit_bytes=limit), inputs, tiles, group, device or CPU, keeps_sources)
    energy = capture(orbit_energy, precision=call.precision, tolerance=call.tolerance, memory_limit=limit)
    orbits = list(tiles.orbits())

    def run(block: Block) -> list[Tensor]:
        orbit = orbits[block.ranges[0].start]
        parts = [
            (energy(*blocks.of_triple(orbit, (i, j, k)), pattern_of(orbit), j == k, blocks.x_axes), j == k)
            for i, j, k in tiles.triples(tiles.irrep_of(orbit), block.ranges[1:])
        ]
        # A triple stands for six orders of i, j and k, or for three, and each has a factor of 1/3.
        values = (nan if call.is_meta else float(on_host(part)) * (2 - is_pair) for part, is_pair in parts)
        return [torch.tensor(-fsum(values), dtype=torch.float64, device="cpu")]

    total = Scatter(torch.zeros((), dtype=torch.float64, device="cpu"), (), True, ranks)
    return float(run_blocks(tiles.domain(group), run, [total], ranks, (0, 1, 2, 3), "(T)")[0])


def _choose_tiles(
    call: Call, ranks: Ranks, irreps: Sequence[Sequence[int]], naux: int, device: Device | None
) -> tuple[Tiles, int, int]:
    """The quickest tiles and size of occupied groups that fit on every rank, and the bytes left over."""
    itemsize = call.working_dtype.itemsize
    nocc, options = len(irreps[0]), []
    groups = {nocc, *(ceil_div(nocc, count) for count in range(4, nocc + 1))}
    for tiles in candidates(irreps[0], irreps[1], _HOST_EDGE if device is None else tiler.MAX_EDGE):
        seconds = tiles.count * _tile_seconds(tiles, device)
        # With groups, one orbital's blocks are built again for each group^2 triples. This is in triples.
        building = naux * tiles.depths[0] / (6 * sum(tiles.depths) * tiles.edge) + 2
        for group in sorted(groups):
            held, w, largest = (elements * itemsize for elements in footprint(tiles, group, naux))
            if device is None or largest < device.target.max_tensor_bytes or tiles.edge <= MIN_EDGE:
                slowed = 1 + (group < nocc) * building / group**2
                options.append((seconds * slowed, held + w * _W_COPIES + _SCRATCH_BYTES, held, tiles, group))
    options.sort(key=itemgetter(0, 1))
    limit = call.limit_bytes or 2**62
    if device is not None:
        limit = min(limit, device.target.hbm_bytes * device.lnc // 2)
    if options[0][1] > host().unchecked_bytes and not (call.is_meta or (device and device.is_chip)):
        limit = min(limit, available_bytes() * 3 // 4 // ranks.size)
    agreed, least = ranks.least(limit), min(need for _, need, *_ in options)
    for _, need, held, tiles, group in options:
        if need <= agreed:
            return tiles, group, limit - held
    if least <= limit:
        raise MemoryLimitError("another rank has too little memory, and says there how much it needs")
    raise shortfall(limit, least)


def _tile_seconds(tiles: Tiles, device: Device | None) -> float:
    """Roughly, for one tile of one triple. The chip's time is the kernel's, if that can take the tiles."""
    edge, depth = tiles.edge, sum(tiles.depths)
    if device is None:
        return _HOST_TILE_SECONDS + edge**3 * (6 * depth + _SWEEP_MULTIPLY_ADDS) * _HOST_MULTIPLY_ADD_SECONDS
    work, target = tiler.Work(edge, depth), device.target
    count = min(2, len(tiles.members))  # of the tiles in a launch
    seconds = work.seconds(target, device.lnc, count) / count
    return seconds if work.fits(target, device.lnc, count) else 8 * seconds


def _adopt(arguments: Sequence[Any]) -> Inputs:
    names = [f"{_NAME}: {name}" for name in Inputs._fields]
    arrays = map(adopt_numbers, names[:5], arguments[:5])
    inputs = Inputs(*arrays, *map(adopt_tensor, names[5:], arguments[5:]))
    extents: dict[str, int] = {}
    for name, axes, operand in zip(names, _AXES, inputs, strict=True):
        shape = tuple(operand.shape)
        if len(shape) != len(axes) or shape != tuple(map(extents.setdefault, axes, shape)):
            known = "".join(f", with {axis} = {n}" for axis, n in extents.items() if axis in axes)
            raise EinsumError(f"{name} has shape {shape}, and must be ({', '.join(axes)}){known}")
        if not torch_dtype(operand).is_floating_point:
            raise CastingError(f"{name} is {dtype_name(torch_dtype(operand))}, and must hold real numbers")
    on_cpu = [on_host(each) if isinstance(each, Tensor) else each for each in inputs]
    return Inputs(*on_cpu[:5], *(eps.detach().double() for eps in on_cpu[5:]))


def _read_irreps(irreps: Any, nocc: int, nvir: int) -> list[list[int]]:
    if irreps is None:
        return [[0] * nocc, [0] * nvir]
    try:
        ids = [list(map(index, each)) for each in irreps]
    except TypeError:
        ids = []
    if list(map(len, ids)) != [nocc, nvir] or not set(ids[0] + ids[1]) <= set(range(8)):
        raise EinsumError(
            f"{_NAME}: irreps must be two lists of ids from 0 to 7, for the {nocc} occupied and the {nvir} "
            "virtual orbitals"
        )
    return ids


def _check_symmetry(t2: Operand, occupied: Sequence[int], virtual: Sequence[int]) -> None:
    """Wrong irreps would drop terms without a word."""
    ids = torch.tensor(virtual, dtype=torch.uint8, device="cpu")
    for i, j in combinations_with_replacement(range(len(occupied) if virtual else 0), 2):
        block = slice_block(t2, (slice(i, i + 1), slice(j, j + 1))).detach()[0, 0]
        largest = float((block * (ids[:, None] ^ ids != occupied[i] ^ occupied[j])).abs().max())
        if largest > _MOST_FORBIDDEN:
            raise EinsumError(
                f"{_NAME}: t2[{i}, {j}] has an element of {largest:.3g} that the irreps make zero: they are "
                "not these orbitals' irreps"
            )
