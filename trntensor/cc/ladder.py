"""The ladder t[i,j,c,d] (pc|qd), over the triangle of tiles of p and q.

Both factors are split into parts that are symmetric and antisymmetric in c and d, which leaves a quarter of
the work. The integrals of a tile are kept if there is room, and otherwise made again at each use.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trntensor.cc.spaces import dense_of
from trntensor.contract.blocks.tensor import BlockTensor, as_blocks
from trntensor.contract.einsum import einsum
from trntensor.ir.domain import Block, Cut, Domain, Triangle
from trntensor.runtime.blocks import Concatenate, owners, run_blocks
from trntensor.runtime.ranks import Ranks

Parts = tuple[BlockTensor, BlockTensor]


def parts(tensor: Any, has_pairs: bool) -> Parts:
    """A tensor's two parts. If it `has_pairs`, it is unchanged when both pairs of axes are exchanged."""
    blocks = as_blocks(tensor)
    if has_pairs:
        return blocks.symmetrize("pqcd=qpcd=pqdc"), blocks.symmetrize("pqcd=-qpcd=-pqdc")
    return blocks.symmetrize("pqcd=pqdc"), blocks.symmetrize("pqcd=-pqdc")


def integrals(left: Any, right: Any) -> Parts:
    order = "C" if isinstance(left, Tensor) else None  # as block tensors are stored
    return parts(einsum("Ppc,Pqd->pqcd", left, right, order=order), left is right)


def product(t: Parts, g: Parts) -> Tensor:
    plus, minus = (dense_of(einsum("ijcd,pqcd->ijpq", *pair)) for pair in zip(t, g, strict=True))
    return plus + minus


def tiles(orbitals: int, edge: int) -> Domain:
    return Domain(
        tuple(Cut.stepping_back(loop, orbitals, edge) for loop in (0, 1)), (Triangle(is_nested=True),)
    )


class Ladder:
    def __init__(
        self,
        domain: Domain,
        rows_of_b: Callable[[range], Any],
        room: int,
        ranks: Ranks,
        captured: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        """`rows_of_b` gives B[P,p,c] for a range of p. This rank has `room` to keep so many integrals."""
        self._domain, self._ranks, self._captured = domain, ranks, captured
        self._owners = owners(domain, (0, 1), ranks)
        own = [ranges for ranges, rank in self._owners.items() if rank == ranks.rank]
        self._rows = {span: rows_of_b(span) for span in {span for ranges in own for span in ranges}}
        self._kept: dict[tuple[range, ...], Parts] = {}
        for ranges in own:
            made = self._integrals(ranges)
            if (room := room - sum(len(part.data) for part in made)) < 0:
                break
            self._kept[ranges] = made
        if len(self._kept) == len(own):
            self._rows.clear()

    def __call__(self, t2: Any) -> Tensor:
        """The ladder as a dense [i,j,p,q]."""
        t, made = self._captured(parts)(t2, True), {}

        def make(block: Block) -> tuple[()]:
            g = self._kept.get(block.ranges) or self._integrals(block.ranges)
            made[block.ranges] = self._captured(product)(t, g)
            return ()

        run_blocks(self._domain, make, [], self._ranks, (0, 1))
        if self._ranks.size > 1:
            like = next(iter(t)).data
            for (p, q), rank in self._owners.items():
                own = made.get((p, q))
                own = like.new_empty((*t2.shape[:2], len(p), len(q))) if own is None else own.contiguous()
                made[p, q] = self._ranks.broadcast(own, rank)
        whole = Concatenate((None, None, 0, 1))
        for block in Domain(self._domain.cuts).blocks():
            p, q = block.ranges
            whole.put(block, made[p, q] if (p, q) in made else made[q, p].permute(1, 0, 3, 2))
        return whole.result()

    def _integrals(self, ranges: Sequence[range]) -> Parts:
        return self._captured(integrals)(*map(self._rows.get, ranges))
