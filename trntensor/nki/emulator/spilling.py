"""What the compiler does with more live tiles than SBUF holds: it parks some in HBM.

This is an error unless `installed(spill=True)` asks for it. AWS's policy is unpublished, so this is a good
one: the tile whose next use is furthest away goes first, and one that was only ever loaded is not stored.
"""

from collections import defaultdict, deque
from heapq import heappop, heappush
from itertools import count

from trntensor.nki.emulator.core import LOAD, STORE, Core, Instruction
from trntensor.nki.emulator.enums import SBUF
from trntensor.nki.emulator.errors import KernelError
from trntensor.nki.emulator.memory import Tile
from trntensor.nki.emulator.schedule import Lifetime, Work
from trntensor.nki.targets import dma_seconds

# The rest of SBUF stays free, so that a reload can start before the tile that it replaces is done with.
_KEPT_SHARE = 7 / 8


def with_spills(work: Work) -> Work:
    """The same work with stores and reloads added, so that its live tiles fit."""
    return _Spiller(work).run()


class _Spiller:
    def __init__(self, work: Work) -> None:
        self.work, self.core = work, work.core
        self.result = Work(work.core, [], [], defaultdict(list))
        self.uses: dict[Tile, deque[int]] = defaultdict(deque)
        self.in_sbuf: dict[Tile, list[int]] = {}  # the first and the latest use since it came in
        self.used_bytes = 0
        self.furthest: list[tuple[int, int, Tile]] = []  # by next use; entries go stale, and are skipped
        self.ties = count()
        # For a tile whose present contents are in HBM too, the load or spill since when that holds.
        self.stored_by: dict[Tile, int] = {}

    def run(self) -> Work:
        trace, moved_to = self.result.trace, []
        needs = [_sbuf_tiles(instruction) for instruction in self.work.trace]
        for position, tiles in enumerate(needs):
            for tile in tiles:
                self.uses[tile].append(position)
        for position, (instruction, tiles) in enumerate(zip(self.work.trace, needs, strict=True)):
            missing = [tile for tile in tiles if tile not in self.in_sbuf]
            self._make_room(sum(tile.reserved_bytes for tile in missing), position)
            for tile in missing:
                if tile in self.stored_by:
                    self._reload(tile)
            moved_to.append(len(trace))
            trace.append(instruction)
            for tile in (region.tile for region in instruction.writes):
                if instruction.stream == LOAD and (tile.first_use == position or tile in self.stored_by):
                    self.stored_by[tile] = len(trace) - 1
                else:
                    self.stored_by.pop(tile, None)
            for tile in tiles:
                self._use(tile)
        for later, earlier in self.work.after.items():
            self.result.after[moved_to[later]] += [moved_to[position] for position in earlier]
        for tile, first, last in self.work.lifetimes:
            if tile.buffer is not SBUF:
                self.result.lifetimes.append(Lifetime(tile, moved_to[first], moved_to[last]))
        return self.result

    def _use(self, tile: Tile) -> None:
        now = len(self.result.trace) - 1
        self.in_sbuf.setdefault(tile, [now, now])[1] = now
        self.uses[tile].popleft()
        if self.uses[tile]:
            heappush(self.furthest, (-self.uses[tile][0], next(self.ties), tile))
        else:
            self._leave(tile)

    def _make_room(self, nbytes: int, position: int) -> None:
        self.used_bytes += nbytes
        capacity = self.core.capacity(SBUF)
        while self.used_bytes > capacity * _KEPT_SHARE and self.furthest and -self.furthest[0][0] > position:
            next_use, _, tile = heappop(self.furthest)
            if tile in self.in_sbuf and self.uses[tile][0] == -next_use:
                self._spill(tile)
        if self.used_bytes > capacity:
            raise KernelError(f"the tiles of one {self.work.trace[position].name} are past SBUF's capacity")

    def _spill(self, tile: Tile) -> None:
        if tile not in self.stored_by:
            trace = self.result.trace
            self.stored_by[tile] = self.in_sbuf[tile][1] = len(trace)
            trace.append(Instruction("spill", STORE, _seconds(self.core, tile), [*tile.regions.values()], ()))
            self.core.hbm_write_bytes += tile.shape[0] * tile.row_bytes
        self._leave(tile)

    def _reload(self, tile: Tile) -> None:
        trace = self.result.trace
        self.in_sbuf[tile] = [len(trace), len(trace)]
        self.result.after[len(trace)].append(self.stored_by[tile])
        trace.append(Instruction("reload", LOAD, _seconds(self.core, tile), (), [*tile.regions.values()]))
        self.core.hbm_read_bytes += tile.shape[0] * tile.row_bytes

    def _leave(self, tile: Tile) -> None:
        self.result.lifetimes.append(Lifetime(tile, *self.in_sbuf.pop(tile)))
        self.used_bytes -= tile.reserved_bytes


def _sbuf_tiles(instruction: Instruction) -> list[Tile]:
    regions = (*instruction.reads, *instruction.writes)
    return list(dict.fromkeys(region.tile for region in regions if region.tile.buffer is SBUF))


def _seconds(core: Core, tile: Tile) -> float:
    return dma_seconds(core.target, tile.shape[0] * tile.row_bytes, tile.row_bytes, tile.shape[0])
