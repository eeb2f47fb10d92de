"""Which regions pay on the chip, given the layouts that earlier steps and regions leave."""

from collections.abc import Hashable, Iterator
from functools import partial
from math import inf

from trntensor.ir.equation import Indices
from trntensor.ir.program import Program
from trntensor.ir.regions import DoesNotFit, Region, Tiling
from trntensor.nki import targets
from trntensor.nki.ops.region.search import Launches, TilingSearch
from trntensor.nki.ops.region.unfused import Unfused, is_gemm, is_product
from trntensor.nki.targets import Target

_LONE_GAIN = 0.85  # by which a product with no other step must beat the written kernels


class DeviceTiler:
    is_chip = True

    def __init__(
        self, program: Program, target: Target, lnc: int, ranks: int, kept_bytes: int | None
    ) -> None:
        self.ranks, self.kept_bytes = ranks, kept_bytes
        self.program, self.target, self.lnc = program, target, lnc
        self.unfused = Unfused(program, target, lnc)
        self._launches: dict[tuple[Region, Hashable], Launches] = {}
        self._copies: dict[int, set[tuple[int, Indices]]] = {}  # that the region of each root makes

    def keeps(self, value: int) -> bool:
        """A scalar, an operand of several products, or that of a large one if it is little of the traffic.

        Such an operand would be computed again for each tile of the other, to save one pass over it.
        """
        program = self.program
        if not program.shape(value):
            return True
        if self._must_fuse(value):
            return False
        products = set(filter(self._is_matrix_product, self._readers(value)))
        for reader in filter(self._is_large, products):
            rest = {reader, *map(program.base, program.operands(reader))} - {value}
            if 2 * program.size_bytes(value) <= sum(map(program.size_bytes, rest)):
                return True
        return len(products) > 1

    def step_seconds(self, value: int) -> float:
        return self.unfused.step_seconds(value)

    def store_seconds(self, nbytes: int) -> float:
        if nbytes >= targets.MAX_TENSOR_BYTES:
            return inf
        return self.target.launch_seconds + targets.torch_op_seconds(self.target, self.lnc, 2 * nbytes)

    def adopt(self, root: int, tiling: Tiling | None) -> None:
        self._copies.pop(root, None)
        if tiling is None:
            self.unfused.place(root, None)
            return
        launches = next(each for each in self._launches.values() if each.tiling is tiling)
        self.unfused.place(root, launches.orders[tiling.roots.index(root)])
        if self.kept_bytes is None:  # a copy that is shared is held for longer
            self._copies[root] = launches.repacked

    def copies(self, region: Region, value: int) -> list[Indices]:
        """The orders in which the regions before this one lay a value out anew."""
        first = min(root.value for root in region.roots)
        earlier = (made for root, made in self._copies.items() if root < first and root not in region.members)
        return sorted({order for made in earlier for copied, order in made if copied == value})

    def circumstances(self, region: Region) -> Hashable:
        """How the values that a region reads lie in memory."""
        program = self.program
        read = {program.base(operand) for value in region.members for operand in program.operands(value)}
        inputs = sorted(read - region.members)
        return tuple((self.unfused.order(value), *self.copies(region, value)) for value in inputs)

    def tile(self, region: Region) -> Tiling:
        return self.launches(region).tiling

    def launches(self, region: Region) -> Launches:
        """The quickest launches, if they beat the region's steps apart or memory leaves no choice."""
        if (key := (region, self.circumstances(region))) not in self._launches:
            self._launches[key] = self.quickest(region, self._seconds_to_beat(region))
        return self._launches[key]

    def _seconds_to_beat(self, region: Region) -> float:
        if len(region.members) > 1:
            is_forced = any(map(self._must_fuse, region.members - {root.value for root in region.roots}))
            return inf if is_forced else self.unfused.seconds(region)
        # trn1's transposes spread an inf, which only the written kernels guard against.
        (value,) = region.members
        is_free = self.kept_bytes is None and self.ranks == 1 and self.target.version > 2
        if not (is_free and is_gemm(self.program, value) and self._is_large(value)):
            raise DoesNotFit("it has one step")
        return _LONE_GAIN * self.unfused.seconds(region)

    def quickest(self, region: Region, unfused_seconds: float = inf) -> Launches:
        return TilingSearch(self.unfused, region, partial(self.copies, region), self.ranks).launches(
            unfused_seconds
        )

    def _readers(self, value: int) -> Iterator[int]:
        """The steps that read a value, or any view of it."""
        for reader in self.program.readers[value]:
            yield from self._readers(reader) if self.program.is_view(reader) else (reader,)

    def _is_matrix_product(self, value: int) -> bool:
        step = self.program.step(value)
        return is_product(step) and step.is_primitive and min(step.gemm_shape[1:]) > 1

    def _is_large(self, product: int) -> bool:
        """Whether a product takes longer than its launch."""
        step = self.program.step(product)
        moved_bytes = sum(map(self.program.size_bytes, (product, *step.operands)))
        least = max(
            targets.gemm_seconds(self.target, step.flops, True),
            moved_bytes / self.target.hbm_bytes_per_second,
        )
        return least > self.target.launch_seconds

    def _must_fuse(self, value: int) -> bool:
        size = self.program.size_bytes(value)
        return size >= targets.MAX_TENSOR_BYTES or (self.kept_bytes is not None and size > self.kept_bytes)
