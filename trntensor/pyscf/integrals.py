"""Streaming fitted integrals through the transform, with whatever does not fit in memory in files."""

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from trntensor.chemistry.call import Call, move
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.transform import ao_to_mo_transform
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.plan.limits import format_bytes
from trntensor.progress import progress
from trntensor.pyscf.fitting import Fitting, fill_integrals
from trntensor.pyscf.reference import Channel
from trntensor.runtime.dtypes import NUMPY_DTYPES, WIDE_DTYPES
from trntensor.runtime.operands import Operand
from trntensor.runtime.storage import as_tensor
from trntensor.runtime.workspace import available_bytes, ceiling, new_result

_BLOCKS_IN_FLIGHT = 3  # DF.loop reads ahead: the block in use, the next, and the last until it is dropped
_MOST_ROWS = 256


@dataclass(frozen=True, eq=False)
class Transformed:
    orbitals: tuple[Orbitals, ...]  # one for each channel
    naux: int
    spare_bytes: int | None  # what B leaves of the memory limit
    seconds: dict[str, float]


def transform_channels(
    call: Call, fitting: Fitting, channels: Sequence[Channel], may_be_resident: bool
) -> Transformed:
    """Make each channel's B."""
    allowed = available_bytes() if call.limit_bytes is None else call.limit_bytes
    start = time.perf_counter()
    with ceiling(call.limit_bytes):
        integrals, held_bytes = _integrals(fitting, allowed)
    middle = time.perf_counter()
    naux = len(integrals) if isinstance(integrals, np.ndarray) else int(integrals.get_naoaux())
    shapes = [(len(channel.occupied), len(channel.virtual), naux) for channel in channels]
    b_bytes = sum(nocc * nvir for nocc, nvir, _ in shapes) * naux * call.dtype.itemsize
    is_spilled = b_bytes > allowed // 4
    spare_bytes = allowed - (0 if is_spilled else b_bytes)
    if may_be_resident and not is_spilled and _stays_on_device(call, integrals, b_bytes):
        b = _transform_on_device(call, integrals, channels)
    else:
        b = [
            _spill(shape, call) if is_spilled and 0 not in shape else new_result(shape, call.dtype)
            for shape in shapes
        ]
        _stream(call, integrals, channels, b, spare_bytes - held_bytes)
    seconds = {"integrals": middle - start, "transform": time.perf_counter() - middle}
    orbitals = tuple(
        Orbitals(each, as_tensor(c.energies[c.occupied]), as_tensor(c.energies[c.virtual]))
        for each, c in zip(b, channels, strict=True)
    )
    return Transformed(orbitals, naux, None if call.limit_bytes is None else spare_bytes, seconds)


def _integrals(fitting: Fitting, allowed: int) -> tuple[Any, int]:
    """Return packed integrals, or a DF object that has them in a file, and the memory taken for them."""
    if fitting.built is not None:
        held = fitting.built._cderi
        return held if isinstance(held, np.ndarray) else fitting.built, 0
    nao = int(fitting.mol.nao)
    shape = (int(fitting.auxmol.nao), nao * (nao + 1) // 2)
    size_bytes = 8 * prod(shape)
    if size_bytes <= allowed // 3:
        return fill_integrals(fitting, np.empty(shape), allowed), size_bytes
    return fill_integrals(fitting, temporary_array(shape, np.dtype(np.float64)), allowed), 0


def _coefficients(channel: Channel) -> list[Tensor]:
    return [as_tensor(channel.coefficients[:, indices]) for indices in (channel.occupied, channel.virtual)]


def _stays_on_device(call: Call, integrals: Any, b_bytes: int) -> bool:
    """Whether the integrals go up once, whole, and B need never come down."""
    return (
        call.uses_device
        and call.precision == "fast"
        and call.dtype not in WIDE_DTYPES
        and call.limit_bytes is None
        and isinstance(integrals, np.ndarray)
        and max(b_bytes, integrals.size * call.dtype.itemsize) < MAX_TENSOR_BYTES
    )


def _transform_on_device(call: Call, integrals: np.ndarray, channels: Sequence[Channel]) -> list[Operand]:
    assert call.device is not None
    eri = move(as_tensor(integrals), call.dtype.to_real(), call.device)
    return [ao_to_mo_transform(eri, *_coefficients(channel), dtype=call.dtype) for channel in channels]


def _stream(call: Call, integrals: Any, channels: Sequence[Channel], b: Sequence[Operand], room: int) -> None:
    naux, nao = b[0].shape[2], len(channels[0].coefficients)
    is_streamed = not isinstance(integrals, np.ndarray)
    if not is_streamed:
        blocks: Any = (whole for whole in [integrals])
    else:
        row_bytes = _BLOCKS_IN_FLIGHT * 8 * nao * (nao + 1) // 2
        rows = max(1, min(_MOST_ROWS, room // 3 // row_bytes))
        blocks, room = integrals.loop(rows), max(1, room - rows * row_bytes)
    limit = None if call.limit_bytes is None else room
    coefficients, start = [_coefficients(channel) for channel in channels], 0
    with contextlib.closing(blocks), progress("transform", naux, "aux", show=is_streamed) as bar:
        for block in blocks:
            for (c_occ, c_vir), whole in zip(coefficients, b, strict=True):
                out = whole[:, :, start : start + len(block)]
                ao_to_mo_transform(
                    block,
                    c_occ,
                    c_vir,
                    precision=call.precision,
                    tolerance=call.tolerance,
                    memory_limit=limit,
                    dtype=call.dtype,
                    out=out,
                )
            start += len(block)
            bar.update(len(block))


def _spill(shape: tuple[int, int, int], call: Call) -> np.ndarray:
    """A file for B. P is outermost, so that both writes and reads are of long runs."""
    nocc, nvir, naux = shape
    dtype = NUMPY_DTYPES.get(call.dtype, np.dtype(np.float32))  # NumPy has no bfloat16
    return temporary_array((naux, nocc, nvir), dtype).transpose(1, 2, 0)


def temporary_array(shape: tuple[int, ...], dtype: np.dtype) -> np.memmap:
    """A map of a file that has no name, and so goes with the array, even if the process is killed."""
    from pyscf import lib

    size_bytes = prod(shape) * dtype.itemsize
    try:
        with tempfile.TemporaryFile(dir=lib.param.TMPDIR) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk is an error here, but a signal in a later write
                os.posix_fallocate(file.fileno(), 0, size_bytes)
            return np.memmap(file, dtype, "w+", shape=shape)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot make a file of {format_bytes(size_bytes)} in {lib.param.TMPDIR}: "
            f"{error.strerror}. Set PYSCF_TMPDIR, or raise memory_limit",
        ) from None
