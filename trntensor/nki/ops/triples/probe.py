"""The small, fixed runs by which the (T) kernel is checked against float64."""

from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from trntensor.nki.fallback import TOLERANCES, Probe, sample, together
from trntensor.nki.launch import Device
from trntensor.nki.ops.triples import driver
from trntensor.nki.ops.triples.job import ORDERS, WEIGHTS, Job, Tile


def _case(
    orbit: tuple[int, ...], edge: int, depth: int, symmetric: bool, device: Device
) -> tuple[Tensor, Tensor]:
    """Every tile has products and outer products of its own."""
    keys = list(dict.fromkeys(permutations(orbit)))
    count = 3 * len(keys)
    x, y, g, t = sample(
        torch.float32, (count, depth, edge, edge), (count, depth, edge), (count, edge, edge), (count, edge)
    )
    energies = torch.linspace(0.5, 3, 3 * edge, dtype=torch.float32).reshape(3, edge)
    operands = [x, y / depth, g, t, energies, torch.full((1, 1), -1.0, dtype=torch.float32)]
    x, y, g, t, energies, _ = (each.double() for each in operands)
    tiles, w, outer = [], dict[Any, Any](), dict[Any, Any]()
    for number, key in enumerate(keys):
        own = range(3 * number, 3 * number + 3)
        left, right, first = ((((0, at * x[0].numel()), (1, at * y[0].numel())),) for at in own)
        terms = tuple((((3, at * edge), ((0.5, (2, at * edge**2), at % 3 == 1),)),) for at in own)
        tiles.append(Tile(left, right, first, tuple((4, tile * edge) for tile in key), terms))
        forms = zip(own, ("kab,kc", "kac,kb", "kbc,ka"), ("bc,a", "ca,b", "ab,c"), strict=True)
        for at, product, pair in forms:
            w[key] = w.get(key, 0) + torch.einsum(f"{product}->abc", x[at], y[at])
            outer[key] = outer.get(key, 0) + torch.einsum(f"{pair}->abc", g[at], t[at]) / 2

    def permuted(key: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
        return w[tuple(key[axis] for axis in order)].permute([order.index(axis) for axis in range(3)])

    if symmetric:
        w = {key: w[key] + permuted(key, (0, 2, 1)) for key in keys}
    want = torch.zeros((), dtype=torch.float64)
    for key in keys:
        z = sum(weight * permuted(key, order) for weight, order in zip(WEIGHTS, ORDERS, strict=True))
        a, b, c = energies[list(key)]
        want += ((z + outer[key]) * w[key] / (a[:, None, None] + b[:, None] + c + 1)).sum()
    return driver.run(device, Job(edge, depth, symmetric, ((5, 0),), tuple(tiles)), operands), want


PROBE = Probe(
    "triples[float32]",
    together(partial(_case, (0, 0, 0), 33, 3, True), partial(_case, (0, 1, 1), 4, 131, False)),
    TOLERANCES[torch.float32],
)
