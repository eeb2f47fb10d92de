"""The limits that every kernel's tiler keeps to, and the arithmetic of cutting work into launches.

Kernel modules import `nki`, so the host cannot import kernels/tiles.py; it has its own tile sizes.
"""

from trntensor.nki import targets

PARTITIONS = targets.PARTITIONS  # of SBUF and PSUM, and so the most rows and columns of a stationary tile
# fp32 elements in each partition of a PSUM bank, and so the most columns of a moving tile.
BANK = targets.PSUM_BANK_BYTES // 4

# Every loop is unrolled, and the compiler takes about 0.5 ms for each instruction.
MAX_INSTRUCTIONS = 20_000  # for each core in one launch; a launch stays below it
MAX_VARIANTS = 6  # compiled for one call: each new set of shapes, dtypes and constants is one
# trn2 has given wrong results on tensors whose byte offsets pass 32 bits.
MAX_TENSOR_BYTES = targets.MAX_TENSOR_BYTES  # a device tensor stays below it


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def even_size(extent: int, most: int, multiple: int = 1) -> int:
    """Return a `multiple` that cuts `extent` evenly into the fewest pieces of at most `most`."""
    if extent <= most:
        return extent
    most = max(multiple, most - most % multiple)
    return min(extent, round_up(ceil_div(extent, ceil_div(extent, most)), multiple))


def pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """Cut `range(extent)` into (start, length) pieces of `size`. Only the last may be shorter."""
    return [(start, min(size, extent - start)) for start in range(0, extent, size)]


def transpose_instructions(columns: int) -> int:
    """Count the instructions of `kernels.tiles.transpose_tiles` on a tile of this many columns."""
    whole, edge = divmod(columns, PARTITIONS)
    return whole + ceil_div(whole, BANK // PARTITIONS) + (2 if edge else 0)
