"""PySCF's fitted integrals: choosing the auxiliary basis, and streaming them through the transform."""

import contextlib
import io
import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from trntensor.chemistry.call import Call, Operand, move
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.transform import ao_to_mo_transform
from trntensor.errors import EinsumError
from trntensor.nki.launch import WIDE_DTYPES
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.progress import progress
from trntensor.pyscf.reference import Channel
from trntensor.runtime.operands import NUMPY_DTYPES, as_tensor
from trntensor.runtime.workspace import available_bytes, new_result

_BUILD_BYTES = 2**28  # PySCF's buffers while it computes integrals: more gains it nothing
_BLOCKS_IN_FLIGHT = 3  # DF.loop reads ahead: the block in use, the next, and the last until it is dropped
_MOST_ROWS = 256


@dataclass(frozen=True, eq=False)
class Fitting:
    """A molecule with its auxiliary basis, and PySCF's DF object if its integrals exist already."""

    mol: Any
    auxmol: Any
    name: str | dict[str, str]
    built: Any = None


def choose_fitting(mf: Any, auxbasis: Any) -> Fitting:
    from pyscf import df
    from pyscf.lib.exceptions import BasisNotFoundError

    mol = mf.mol.copy()
    mol.verbose = 0
    given = auxbasis if isinstance(auxbasis, df.DF) else None
    if given is not None:
        if not _same_functions(given.mol, mol):
            raise EinsumError("dfmp2: auxbasis is a DF object for another molecule, geometry or basis")
        if given._cderi is not None and given.auxmol is None:
            return Fitting(mol, None, "given integrals", given)
        auxbasis = given.auxmol.basis if given.auxmol is not None else given.auxbasis or df.make_auxbasis(mol)
    elif auxbasis is not None and not (isinstance(auxbasis, str | dict | list | tuple) and auxbasis):
        raise EinsumError(
            f"dfmp2: auxbasis must be a basis as PySCF takes it, or a DF object, not {auxbasis!r}"
        )
    # On a missing basis PySCF prints advice, and warns that another package may have it.
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", "Basis may be available")
        basis = df.make_auxbasis(mol, mp2fit=True) if auxbasis is None else auxbasis
        try:
            auxmol = df.make_auxmol(mol, basis.copy() if isinstance(basis, dict) else basis)
        except (BasisNotFoundError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise EinsumError(
                f"dfmp2: PySCF cannot load the auxiliary basis {auxbasis!r}: {reason}"
            ) from None
    if bare := sorted(set(mol._bas[:, 0]) - set(auxmol._bas.reshape(-1, 8)[:, 0])):
        raise EinsumError(f"dfmp2: the auxiliary basis has no functions for {mol.atom_symbol(bare[0])}")
    existing = given if given is not None else getattr(mf, "with_df", None)
    is_reusable = (
        isinstance(existing, df.DF)
        and existing._cderi is not None
        and _same_functions(existing.auxmol, auxmol)
        and _same_functions(existing.mol, mol)
    )
    name = _describe(basis, "even-tempered" if auxbasis is None else "explicit shells")
    return Fitting(mol, auxmol, name, existing if is_reusable else None)


def _same_functions(first: Any, second: Any) -> bool:
    return first is not None and _shells(first) == _shells(second)


def _shells(mol: Any) -> list[Any]:
    def shell(i: int) -> tuple[Any, ...]:
        return mol.bas_angular(i), *(
            x.tolist() for x in (mol.bas_coord(i), mol.bas_exp(i), mol.bas_ctr_coeff(i))
        )

    return [bool(mol.cart), mol.omega, *map(shell, range(mol.nbas))]


def _describe(basis: Any, unnamed: str) -> str | dict[str, str]:
    if not isinstance(basis, dict):
        return basis if isinstance(basis, str) else unnamed
    names = {str(atom): each if isinstance(each, str) else unnamed for atom, each in basis.items()}
    return next(iter(names.values())) if len(set(names.values())) == 1 else dict(sorted(names.items()))


@dataclass(frozen=True, eq=False)
class Transformed:
    orbitals: tuple[Orbitals, ...]  # one for each channel
    naux: int
    spare_bytes: int | None  # what B leaves of the memory limit
    seconds: dict[str, float]


@contextlib.contextmanager
def transformed(
    call: Call, fitting: Fitting, channels: Sequence[Channel], may_be_resident: bool
) -> Iterator[Transformed]:
    """Make each channel's B, in memory if there is room and otherwise in a file that goes with the block."""
    from pyscf import lib

    allowed = available_bytes() if call.limit_bytes is None else call.limit_bytes
    with contextlib.ExitStack() as files:
        # PySCF writes its file by name. Ours have none, and vanish even if the process is killed.
        with tempfile.TemporaryDirectory(prefix="trntensor-", dir=lib.param.TMPDIR) as folder:
            start = time.perf_counter()
            with_df, held_bytes = _build(fitting, allowed, folder)
            middle = time.perf_counter()
            naux = int(with_df.get_naoaux())
            shapes = [(len(channel.occupied), len(channel.virtual), naux) for channel in channels]
            b_bytes = sum(prod(shape) for shape in shapes) * call.dtype.itemsize
            is_spilled = b_bytes > allowed // 4
            kept_bytes = 0 if is_spilled else b_bytes
            if may_be_resident and not is_spilled and _stays_on_device(call, with_df._cderi, b_bytes):
                b = _transform_on_device(call, with_df._cderi, channels)
            else:
                b = [
                    _spill(files, shape, call)
                    if is_spilled and prod(shape)
                    else new_result(shape, call.dtype)
                    for shape in shapes
                ]
                _stream(call, with_df, channels, b, allowed - held_bytes - kept_bytes)
            del with_df
        seconds = {"integrals": middle - start, "transform": time.perf_counter() - middle}
        orbitals = tuple(
            Orbitals(each, as_tensor(c.energies[c.occupied]), as_tensor(c.energies[c.virtual]))
            for each, c in zip(b, channels, strict=True)
        )
        yield Transformed(orbitals, naux, None if call.limit_bytes is None else allowed - kept_bytes, seconds)


def _build(fitting: Fitting, allowed: int, folder: str) -> tuple[Any, int]:
    """Return a DF object that has its integrals, and the memory that this call took for them."""
    from pyscf import df

    if fitting.built is not None:
        return fitting.built, 0
    mol, auxmol = fitting.mol, fitting.auxmol
    with_df = df.DF(mol)
    size_bytes = 8 * int(auxmol.nao) * int(mol.nao) * (int(mol.nao) + 1) // 2
    buffer_bytes = min(_BUILD_BYTES, allowed // 2)
    if size_bytes <= allowed // 3:
        megabytes = (size_bytes + 8 * int(auxmol.nao) ** 2 + buffer_bytes) / 1e6
        with_df._cderi = df.incore.cholesky_eri(mol, auxmol=auxmol, max_memory=megabytes)
        return with_df, size_bytes
    with_df._cderi = os.path.join(folder, "integrals.h5")
    df.outcore.cholesky_eri_b(mol, with_df._cderi, auxmol=auxmol, max_memory=buffer_bytes / 1e6, verbose=0)
    return with_df, 0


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


def _stream(call: Call, with_df: Any, channels: Sequence[Channel], b: Sequence[Operand], room: int) -> None:
    naux, nao = b[0].shape[2], len(channels[0].coefficients)
    if isinstance(with_df._cderi, np.ndarray):
        blocks: Any = (integrals for integrals in [with_df._cderi])
    else:
        row_bytes = _BLOCKS_IN_FLIGHT * 8 * nao * (nao + 1) // 2
        rows = max(1, min(_MOST_ROWS, room // 3 // row_bytes))
        blocks, room = with_df.loop(rows), max(1, room - rows * row_bytes)
    limit = None if call.limit_bytes is None else room
    coefficients, start = [_coefficients(channel) for channel in channels], 0
    is_streamed = not isinstance(with_df._cderi, np.ndarray)
    with contextlib.closing(blocks), progress("transform", naux, "aux", show=is_streamed) as bar:
        for block in blocks:
            for (c_occ, c_vir), whole in zip(coefficients, b, strict=True):
                out = whole[:, :, start : start + len(block)]
                ao_to_mo_transform(
                    block,
                    c_occ,
                    c_vir,
                    precision=call.precision,
                    memory_limit=limit,
                    dtype=call.dtype,
                    out=out,
                )
            start += len(block)
            bar.update(len(block))


def _spill(files: contextlib.ExitStack, shape: tuple[int, int, int], call: Call) -> np.memmap:
    """An unnamed file for B. P is outermost, so that both writes and reads are of long runs."""
    from pyscf import lib

    nocc, nvir, naux = shape
    dtype = NUMPY_DTYPES.get(call.dtype, np.dtype(np.float32))  # NumPy has no bfloat16
    file = files.enter_context(tempfile.TemporaryFile(dir=lib.param.TMPDIR))  # noqa: SIM115
    if hasattr(os, "posix_fallocate"):  # a full disk is an error here, but a signal in a later write
        os.posix_fallocate(file.fileno(), 0, prod(shape) * dtype.itemsize)
    return np.memmap(file, dtype, "w+", shape=(naux, nocc, nvir)).transpose(1, 2, 0)
