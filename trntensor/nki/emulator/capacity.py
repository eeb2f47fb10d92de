"""Whether a core's live tiles fit SBUF and PSUM. A tile is live from its first use to its last."""

from collections import Counter
from heapq import heappop, heappush

from trntensor.nki.emulator.core import Core
from trntensor.nki.emulator.enums import PSUM, MemoryRegion
from trntensor.nki.emulator.errors import KernelError
from trntensor.nki.emulator.memory import Tile
from trntensor.nki.targets import PSUM_BANK_BYTES, PSUM_BANKS


def peak_bytes(core: Core, buffer: MemoryRegion) -> int:
    """The most bytes of each partition that are ever live. Raises if the memory is smaller than that."""
    live: list[tuple[int, int, Tile]] = []
    used = peak = 0
    for order, tile in enumerate(core.tiles):
        if tile.buffer is not buffer:
            continue
        while live and live[0][0] < tile.first_use:
            used -= heappop(live)[2].reserved_bytes
        if tile.address is not None:
            for _, _, other in live:
                if addresses_overlap(tile, other):
                    raise KernelError(
                        f"{tile} at address {tile.address} overlaps {other} at {other.address}, still live"
                    )
            if any(_same_bytes(tile, other) for _, _, other in live):
                tile.reserved_bytes = 0  # it lies in other partitions of bytes that are counted
        heappush(live, (tile.last_use, order, tile))
        used += tile.reserved_bytes
        peak = max(peak, used)
        if used > core.capacity(buffer) and (buffer is PSUM or not core.program.spills):
            raise KernelError(_overflow(core, buffer, used, tile.first_use, [entry[2] for entry in live]))
    return peak


def addresses_overlap(a: Tile, b: Tile) -> bool:
    if a.address is None or b.address is None or a.buffer is not b.buffer:
        return False
    (a_first, a_byte), (b_first, b_byte) = a.address, b.address
    share_partitions = a_first < b_first + b.shape[0] and b_first < a_first + a.shape[0]
    return share_partitions and a_byte < b_byte + b.row_bytes and b_byte < a_byte + a.row_bytes


def _same_bytes(tile: Tile, other: Tile) -> bool:
    if tile.address is None or other.address is None or other.last_use < tile.last_use:
        return False
    return tile.address[1] == other.address[1] and tile.reserved_bytes <= other.reserved_bytes


def _overflow(core: Core, buffer: MemoryRegion, used: int, position: int, live: list[Tile]) -> str:
    groups = Counter((tile.reserved_bytes, str(tile)) for tile in live)
    largest = sorted(groups.items(), key=lambda item: -item[0][0] * item[1])[:6]
    tiles = "; ".join(f"{count} x {name}" for (_, name), count in largest)
    if buffer is PSUM:
        excess = f"{used // PSUM_BANK_BYTES} PSUM banks, past the capacity of {PSUM_BANKS}"
    else:
        excess = f"{used} bytes of each SBUF partition, past the capacity of {core.capacity(buffer)}"
        tiles += ". The compiler would spill some to HBM, which installed(spill=True) models"
    return f"at instruction {position} ({core.trace[position].name}) the live tiles take {excess}: {tiles}"
