"""Dividing memory among CCSD's working tensors, the ladder's integrals and the history of DIIS."""

from dataclasses import dataclass
from math import isqrt

from trntensor.cc.diis import SPACE
from trntensor.cc.spaces import Spaces
from trntensor.ir.domain import ceil_div, even_size
from trntensor.plan.limits import shortfall

_TILE_BYTES = 3 * 2**29  # of the integrals of one tile, as they are before packing
_TILE_COPIES = 3  # that exist while a tile is made and used
_LEAST_WORK_BYTES = 2**17


@dataclass(frozen=True)
class Budget:
    work_bytes: int | None  # for the temporaries of one update, or None if there is plenty
    edge: int  # of the ladder's tiles
    kept_bytes: int  # for their integrals
    holds_history: bool  # if not, DIIS keeps its vectors in files


def divide(spaces: Spaces, item_bytes: int, room: int, ranks: int, is_resident: bool) -> Budget:
    """The update comes first, then the integrals, which are dear to make again, then the history.

    On the chip the history comes before the integrals, since it would otherwise cross the link.
    """
    o, v, naux = len(spaces.o), len(spaces.v), len(spaces.P)
    n, doubles = o + v, item_bytes * (o * v) ** 2
    b, ladder = item_bytes * naux * n * n, item_bytes * (o * n) ** 2
    # The amplitudes, their step, (ia|jb) and the gaps; the ladder; B, in blocks and in the ladder's rows.
    held = 5 * doubles + ladder + 2 * b
    least = max(3 * doubles + b, doubles + ladder + _TILE_COPIES * item_bytes * v * v, _LEAST_WORK_BYTES)
    if room < held + least:
        raise shortfall(room, held + least)
    plenty = max(10 * doubles + 2 * b, least)
    work = min(plenty, room - held)
    spare, history = room - held - work, 2 * SPACE * (doubles + item_bytes * o * v)
    integrals = int(spaces.allowed_share * item_bytes * (n * (v + 1)) ** 2) // 2 // ranks
    holds_history = history <= spare - (0 if is_resident else min(integrals, spare))
    spare -= history * holds_history
    # Tiles may be larger if all are kept, as their temporaries then come before anything else.
    for_tiles = work - doubles - ladder + max(0, spare - integrals)
    tile_bytes = min(_TILE_BYTES, for_tiles // _TILE_COPIES)
    edge = even_size(n, min(max(1, isqrt(tile_bytes // (item_bytes * v * v))), ceil_div(n, ranks)))
    return Budget(None if spare > integrals + plenty else work, edge, spare, holds_history)
