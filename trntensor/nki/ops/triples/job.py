"""What the kernel computes: the sum of (W + Y) O W / |D| over tiles that are closed under permutation."""

from itertools import permutations
from typing import NamedTuple

from trntensor.nki.ops.triples.tiler import Work

ORDERS = tuple(permutations(range(3)))
WEIGHTS = (4, -2, -2, 1, 1, -2)  # O, as the factor of W under each of those

Reference = tuple[int, int]  # an operand, and the offset in it of a dense block
Product = tuple[Reference, Reference]  # X, of (depth, edge, edge), and Y, of (depth, edge)
Square = tuple[float, Reference, bool]  # a factor, a matrix, and whether that is transposed
Outer = tuple[Reference, tuple[Square, ...]]  # a vector times a sum of matrices


class Tile(NamedTuple):
    left: tuple[Product, ...]  # X[K, a, b] Y[K, c]
    right: tuple[Product, ...]  # X[K, a, c] Y[K, b]
    first: tuple[Product, ...]  # X[K, b, c] Y[K, a]
    energies: tuple[Reference, ...]  # D's vectors in a, b and c, which tell one tile from another
    outer: tuple[tuple[Outer, ...], ...]  # O Y, by the axis of each term's vector


class Job(NamedTuple):
    edge: int
    depth: int
    symmetric: bool  # whether W is its products plus those of the tile (a, c, b), transposed
    levels: tuple[Reference, ...]  # the scalars that D subtracts
    tiles: tuple[Tile, ...]

    def permuted(self, tile: Tile, order: tuple[int, ...]) -> Tile:
        energies = tuple(tile.energies[axis] for axis in order)
        return next(other for other in self.tiles if other.energies == energies)

    def work(self) -> Work:
        left, right, first = (max(len(tile[form]) for tile in self.tiles) for form in range(3))
        return Work(self.edge, self.depth, (left, right, first))

    def launches(self) -> list[tuple[Tile, ...]]:
        """Each tile with its mirror."""
        pairs = (sorted({tile, self.permuted(tile, (0, 2, 1))}) for tile in self.tiles)
        return list(dict.fromkeys(map(tuple, pairs)))
