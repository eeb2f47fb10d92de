"""The cycle model: when each instruction of a trace starts and ends. docs/cycle-model.md states its rules."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from heapq import heappop, heappush
from operator import or_
from typing import NamedTuple

import numpy as np

from trntensor.nki.emulator import sharing
from trntensor.nki.emulator.capacity import addresses_overlap
from trntensor.nki.emulator.core import BARRIER, DRAIN, LOAD, SCALAR, STREAM_NAMES, Core, Instruction
from trntensor.nki.emulator.costs import OVERHEAD_CYCLES
from trntensor.nki.emulator.enums import PSUM, SBUF
from trntensor.nki.emulator.memory import Region, Tile
from trntensor.nki.profiling import Timeline
from trntensor.nki.targets import PARTITIONS, PSUM_BANK_BYTES

_BUNDLE = 16  # regions


class Lifetime(NamedTuple):
    tile: Tile
    first: int  # places in the trace
    last: int


class Work(NamedTuple):
    """What one core has to do."""

    core: Core
    trace: list[Instruction]
    lifetimes: list[Lifetime]
    after: dict[int, list[int]]  # for an instruction, those that it must follow because of HBM


def work_of(core: Core) -> Work:
    lifetimes = [Lifetime(tile, tile.first_use, tile.last_use) for tile in core.tiles]
    return Work(core, core.trace, lifetimes, sharing.dependencies(core.program.blocks, core.index))


class Calendar:
    """A resource that several streams share. Work fills the gaps that earlier bookings have left."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def book(self, earliest: float, seconds: float) -> tuple[float, float]:
        """Take `seconds` of free time from `earliest` on, and return when that starts and ends."""
        starts, ends = self.starts, self.ends
        first = last = bisect_right(ends, earliest)
        begin = start = earliest
        if last < len(starts) and starts[last] <= earliest:
            begin, start = starts[last], ends[last]
            last += 1
        end = start + seconds
        while last < len(starts) and starts[last] < end:
            end += ends[last] - starts[last]
            last += 1
        if first and ends[first - 1] == begin:
            first -= 1
            begin = starts[first]
        finish = end
        if last < len(starts) and starts[last] == end:
            finish = ends[last]
            last += 1
        starts[first:last], ends[first:last] = [begin], [finish]
        return start, end


class Pool:
    """A memory's free bytes, and when each was last used. A new tile takes those that were free first."""

    def __init__(self, nbytes: int) -> None:
        self.free = [(0.0, nbytes)]

    def take(self, nbytes: int) -> float:
        when = 0.0
        while nbytes > 0:
            when, size = heappop(self.free)
            nbytes -= size
        if nbytes < 0:
            heappush(self.free, (when, -nbytes))
        return when

    def give(self, nbytes: int, when: float) -> None:
        heappush(self.free, (when, nbytes))


class Scheduler:
    """Times one core's trace, in program order, from one barrier to the next."""

    def __init__(self, work: Work) -> None:
        core = self.core = work.core
        self.trace, self.after = work.trace, work.after
        self.starts: list[float] = []
        self.ends: list[float] = []
        self.free_at = [0.0] * len(STREAM_NAMES)
        self.dma, self.sbuf_port = Calendar(), Calendar()
        self.psum_ports: dict[object, Calendar] = defaultdict(Calendar)
        self.pools = {buffer: Pool(core.capacity(buffer)) for buffer in (SBUF, PSUM)}
        self.placed: dict[object, tuple[Tile, float]] = {}  # the last tile to die at each chosen address
        self.born: dict[int, list[Tile]] = defaultdict(list)
        self.dead: dict[int, list[Tile]] = defaultdict(list)
        for tile, first, last in work.lifetimes:
            self.born[first].append(tile)
            self.dead[last].append(tile)
        # From an instruction's end until its result can be read.
        self.delay = [PARTITIONS / core.hz[0], *(OVERHEAD_CYCLES / hz for hz in core.hz[1:]), 0, 0, 0, 0, 0]

    def run(self, start_at: float) -> float:
        """Schedule up to the next barrier or the end, and return when all of that is done."""
        trace, starts, ends = self.trace, self.starts, self.ends
        born, dead, after = self.born, self.dead, self.after
        free_at = self.free_at = [start_at] * len(STREAM_NAMES)
        latency = self.core.target.dma_latency_seconds
        floor = start_at
        for position in range(len(starts), len(trace)):
            _, stream, seconds, reads, writes = instruction = trace[position]
            if position in born:
                for tile in born[position]:
                    self._allocate(tile)
            ready = floor
            for region in reads:
                if region.readable_at > ready:
                    ready = region.readable_at
            for region in writes:
                for other in region.overlaps:
                    if other.busy_until > ready:
                        ready = other.busy_until
            if position in after:
                ready = max(ready, *(ends[earlier] for earlier in after[position]))
            if stream >= DRAIN:
                start = ready if instruction.name == "register_load" else max(ready, *free_at)
                floor = end = start + seconds
            else:
                if stream >= LOAD:
                    start, end = self.dma.book(max(ready + latency, free_at[stream]), seconds)
                elif stream:
                    start, end = self._share_ports(instruction, max(ready, free_at[stream]))
                else:
                    start = ready if ready > free_at[stream] else free_at[stream]
                    end = start + seconds
                free_at[stream] = end
            for region in reads:
                if end > region.busy_until:
                    region.busy_until = end
            for region in writes:
                region.busy_until, readable = end, end + self.delay[stream]
                for other in region.overlaps:
                    if readable > other.readable_at:
                        other.readable_at = readable
            starts.append(start)
            ends.append(end)
            if position in dead:
                for tile in dead[position]:
                    self._release(tile)
            if stream == BARRIER:
                break
        return max(floor, *free_at)

    def timeline(self) -> Timeline:
        trace = self.trace
        labels: dict[tuple[str, str], int] = {}
        tracks = (*STREAM_NAMES, "sync", "sync")
        codes = [labels.setdefault((tracks[each.stream], each.name), len(labels)) for each in trace]
        return Timeline(tuple(labels), np.array(codes, np.uint8), np.array(self.starts), np.array(self.ends))

    def _share_ports(self, instruction: Instruction, start: float) -> tuple[float, float]:
        """Vector shares PSUM with Scalar (from trn2 on, only bank by bank), and on trn1 SBUF with GpSimd."""
        _, stream, seconds, reads, writes = instruction
        is_first_generation = self.core.version == 2
        ports = []
        for region in (*reads, *writes):
            if region.tile.buffer is PSUM:
                bank = None if is_first_generation else (region.tile, region.start // PSUM_BANK_BYTES)
                ports.append(self.psum_ports[bank])
            elif is_first_generation and stream != SCALAR:
                ports.append(self.sbuf_port)
        spans = [port.book(start, seconds) for port in dict.fromkeys(ports)]
        return max(spans, key=lambda span: span[1], default=(start, start + seconds))

    def _allocate(self, tile: Tile) -> None:
        when = self.pools[tile.buffer].take(tile.reserved_bytes)
        if tile.address is not None:
            when = max([when, *(at for other, at in self.placed.values() if addresses_overlap(tile, other))])
        for region in tile.regions.values():
            region.overlaps, region.readable_at, region.busy_until = [region], when, when
        if len(tile.regions) > 1:
            for earlier, later in overlapping_pairs(tile.regions.values()):
                earlier.overlaps.append(later)
                later.overlaps.append(earlier)

    def _release(self, tile: Tile) -> None:
        when = max([region.busy_until for region in tile.regions.values()])
        self.pools[tile.buffer].give(tile.reserved_bytes, when)
        if tile.address is not None:
            self.placed[tile.buffer, tile.address, tile.shape[0], tile.row_bytes] = tile, when
        for region in tile.regions.values():
            region.overlaps.clear()  # these cycles would wait for the garbage collector


def overlapping_pairs(regions: Iterable[Region]) -> Iterator[tuple[Region, Region]]:
    """Each pair of a tile's regions that share a byte, found in a sweep along the free axis.

    The columns of a matrix all span the whole tile, so none ever leaves the sweep. They are set aside in
    bundles, which one test of their joint mask usually dismisses.
    """
    open_regions: list[Region] = []
    bundles: list[tuple[int, list[Region]]] = []
    for region in sorted(regions, key=lambda region: region.start):
        open_regions = [r for r in open_regions if r.start + r.footprint.span_bytes > region.start]
        near = open_regions
        if bundles:
            mask = region.footprint.mask << region.start
            near = near + [other for joint, bundle in bundles if joint & mask for other in bundle]
        for other in near:
            if _overlap(other, region):
                yield other, region
        open_regions.append(region)
        if len(open_regions) == _BUNDLE:
            bundles.append((reduce(or_, (r.footprint.mask << r.start for r in open_regions)), open_regions))
            open_regions = []


def _overlap(earlier: Region, later: Region) -> bool:
    """Whether two regions share a byte, given that the later one does not start before the earlier."""
    if earlier.first >= later.end or later.first >= earlier.end:
        return False
    if not earlier.footprint.has_gaps:
        return later.start < earlier.start + earlier.footprint.span_bytes
    return bool((earlier.footprint.mask >> (later.start - earlier.start)) & later.footprint.mask)


def schedule(works: list[Work]) -> tuple[float, tuple[Timeline, ...]]:
    """The time from a launch's first instruction until both cores are done, and each core's timeline."""
    schedulers = [Scheduler(work) for work in works]
    now = 0.0
    while any(len(each.starts) < len(each.trace) for each in schedulers):
        now = max([each.run(now) for each in schedulers])
    return now, tuple(each.timeline() for each in schedulers)


def engine_seconds(work: Work) -> dict[str, float]:
    """For how long each engine of a core is busy."""
    busy = [0.0] * (BARRIER + 1)
    for instruction in work.trace:
        busy[instruction.stream] += instruction.seconds
    return {**dict(zip(STREAM_NAMES[:LOAD], busy, strict=False)), "dma": sum(busy[LOAD:DRAIN])}
