"""The rules of HBM, element by element: nothing is read before it is written, and the cores do not race."""

from collections import defaultdict

import numpy as np

from trntensor.nki.emulator.dtypes import ITEMSIZE, Array
from trntensor.nki.emulator.errors import KernelError
from trntensor.nki.emulator.memory import Access, HbmBlock

# The state of an element. The last two hold a bit for each core, and a barrier clears them.
_WRITTEN, _WROTE, _READ = 1, (2, 4), (8, 16)


def check(block: HbmBlock, lnc: int) -> None:
    """Raise if a launch's accesses to a tensor break a rule."""
    writes = [access for access in block.accesses if access.is_write]
    if (block.is_input and (not writes or lnc == 1)) or not (block.accesses or block.is_output):
        return
    if any(access.offset is None for access in writes):
        return  # run-time indices from meta tensors: only a run on values can tell
    unit = _unit(block)
    state = np.full(block.nbytes // unit, _WRITTEN * block.is_input, np.uint8)
    epoch = 0
    for access in block.accesses:
        if access.offset is None:
            continue
        if access.epoch > epoch:
            epoch = access.epoch
            state &= _WRITTEN
        seen = _select(state, access, unit)
        core, other = access.core, 1 - access.core
        found = int(np.bitwise_or.reduce(seen, axis=None)) if lnc > 1 else 0
        if access.is_write and found & _WROTE[other]:
            where = _first(block, state, access, _WROTE[other], True)
            raise KernelError(f"both cores write element {where} of {block}: split the work by nl.program_id")
        if conflict := found & (_READ[other] if access.is_write else _WROTE[other]):
            raise KernelError(
                f"one core writes element {_first(block, state, access, conflict, True)} of {block} and the "
                "other reads it, with no core_barrier on that tensor between them"
            )
        if not access.is_write and not (seen & _WRITTEN).all():
            where = _first(block, state, access, _WRITTEN, False)
            raise KernelError(f"core {core} reads uninitialised memory: element {where} of {block}")
        seen |= (_WRITTEN | _WROTE[core]) if access.is_write else _READ[core]
    if block.is_output and not state.all():
        where = _index(block, int(np.argmin(state)) * unit)
        raise KernelError(
            f"the kernel returns uninitialised memory: it never writes element {where} of {block}"
        )


def dependencies(blocks: list[HbmBlock], core: int) -> dict[int, list[int]]:
    """For each of a core's instructions, the earlier ones that it must follow because of HBM."""
    result = defaultdict(list)
    for block in blocks:
        accesses = [access for access in block.accesses if access.core == core]
        if len({access.is_write for access in accesses}) < 2:
            continue
        unit = _unit(block)
        latest = {kind: np.zeros(block.nbytes // unit, np.int32) for kind in (False, True)}
        anywhere = {False: 0, True: 0}
        newest = {False: 0, True: 0}  # all of these count instructions from 1, so that 0 is none
        for access in accesses:
            kind, number = access.is_write, access.instruction + 1
            if access.offset is None:
                before, anywhere[kind] = newest[not kind], number
            else:
                before = max(anywhere[not kind], int(_select(latest[not kind], access, unit).max()))
                _select(latest[kind], access, unit)[...] = number
            newest[kind] = number
            if 0 < before < number:
                result[access.instruction].append(before - 1)
    return result


def _unit(block: HbmBlock) -> int:
    """The bytes of the narrowest element that any view of the tensor has."""
    return min([ITEMSIZE[block.dtype], *(access.itemsize for access in block.accesses)])


def _select(array: Array, access: Access, unit: int) -> Array:
    assert access.offset is not None
    parts = access.itemsize // unit
    step = parts * array.itemsize
    strides = [stride * step for stride in access.strides]
    return np.ndarray(
        (*access.shape, parts), array.dtype, array, access.offset * step, (*strides, array.itemsize)
    )


def _first(block: HbmBlock, state: Array, access: Access, bits: int, are_set: bool) -> tuple[int, ...]:
    assert access.offset is not None
    seen = _select(state, access, _unit(block))
    place = np.unravel_index(np.argmax(((seen & bits) != 0) == are_set), seen.shape)
    return _index(block, (access.offset + int(np.dot(place[:-1], access.strides))) * access.itemsize)


def _index(block: HbmBlock, byte: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(byte // ITEMSIZE[block.dtype], block.shape)))
