"""Density fitting: choosing the auxiliary basis, and computing the fitted three-centre integrals."""

import os
import zlib
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.errors import EinsumError
from trntensor.ir.domain import Cut, as_slice, even_size, round_up
from trntensor.nki.backend import use_backend
from trntensor.progress import progress
from trntensor.pyscf.auxiliary import check_fit, default_auxbasis, expand_autoaux, quiet_lookup
from trntensor.runtime.storage import is_stored, read_block, write_block
from trntensor.runtime.workspace import Scratch

_SOLVED_ROWS = 96  # of a triangle that is left to torch
_LEAST_PRODUCT_BYTES = 2**20
_BUFFER_BYTES = 2**25  # larger blocks gain nothing


@dataclass(frozen=True, eq=False)
class Fitting:
    """A molecule with its auxiliary basis, and PySCF's DF object if its integrals exist already."""

    mol: Any
    auxmol: Any
    name: str | dict[str, str]
    built: Any = None
    checksum: int | None = None  # of the first of those integrals

    def refreshed(self) -> "Fitting":
        """This fit for later, when PySCF may have overwritten the integrals, or a pickle dropped them."""
        if self.built is None or (self.checksum is not None and self.checksum == _checksum(self.built)):
            return self
        if self.auxmol is None:
            raise EinsumError(
                "the integrals that were given to dfmp2 have since changed or gone, and the density needs "
                "them: call make_rdm1() before changing them, or pickling the result"
            )
        return replace(self, built=None, checksum=None)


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
            return _with_integrals(Fitting(mol, None, "given integrals"), given)
        with quiet_lookup():
            auxbasis = given.auxmol.basis if given.auxmol is not None else given.auxbasis
            auxbasis = auxbasis or df.make_auxbasis(mol)
    elif auxbasis is not None and not (isinstance(auxbasis, str | dict | list | tuple) and auxbasis):
        raise EinsumError(
            f"dfmp2: auxbasis must be a basis as PySCF takes it, or a DF object, not {auxbasis!r}"
        )
    basis = default_auxbasis(mol, "MP2") if auxbasis is None else auxbasis
    with quiet_lookup():
        try:
            shells = expand_autoaux(mol, basis, "MP2")
            auxmol = df.make_auxmol(mol, shells.copy() if isinstance(shells, dict) else shells)
        except (BasisNotFoundError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise EinsumError(
                f"dfmp2: PySCF cannot load the auxiliary basis {auxbasis!r}: {reason}"
            ) from None
    if bare := sorted(set(mol._bas[:, 0]) - set(auxmol._bas.reshape(-1, 8)[:, 0])):
        raise EinsumError(f"dfmp2: the auxiliary basis has no functions for {mol.atom_symbol(bare[0])}")
    if auxbasis is not None:
        check_fit(mol, auxmol, "MP2")
    existing = given if given is not None else getattr(mf, "with_df", None)
    is_reusable = (
        isinstance(existing, df.DF)
        and existing._cderi is not None
        and _same_functions(existing.auxmol, auxmol)
        and _same_functions(existing.mol, mol)
    )
    name = _describe(basis, "even-tempered" if auxbasis is None else "explicit shells")
    fitting = Fitting(mol, auxmol, name)
    return _with_integrals(fitting, existing) if is_reusable else fitting


def check_scf_fit(mf: Any) -> None:
    """A poor fit in the SCF spoils its energy, and the orbitals that MP2 starts from."""
    from pyscf import df

    fit = getattr(mf._scf if hasattr(mf, "undo_soscf") else mf, "with_df", None)
    if isinstance(fit, df.DF) and fit.auxmol is not None:
        check_fit(mf.mol, fit.auxmol, "SCF")


def _with_integrals(fitting: Fitting, built: Any) -> Fitting:
    """The copy of the DF object keeps its integrals when the original is reset for another geometry."""
    return replace(fitting, built=built.copy(), checksum=_checksum(built))


def _checksum(built: Any) -> int | None:
    if built._cderi is None or (isinstance(built._cderi, str) and not os.path.exists(built._cderi)):
        return None
    with closing(built.loop(1)) as rows:
        return zlib.crc32(next(rows).tobytes())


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


def fill_integrals(fitting: Fitting, store: np.ndarray, allowed_bytes: int) -> np.ndarray:
    """Compute what `df.incore.cholesky_eri` does into `store`, (naux, npair), and return the rows in use.

    PySCF's own builders take a shell of the basis against all P at once, which can be many times a memory
    limit. Here the raw integrals are written by shells of P, and then fitted in place by columns.
    """
    from pyscf import df, gto

    mol, auxmol = fitting.mol, fitting.auxmol
    naux, npair = store.shape
    starts = auxmol.ao_loc_nr().tolist()
    widest = int(np.diff(starts).max())
    size = max(min(min(_BUFFER_BYTES, allowed_bytes // 4) // 8, store.size), widest * npair, naux)
    environment = gto.conc_env(mol._atm, mol._bas, mol._env, auxmol._atm, auxmol._bas, auxmol._env)
    optimizer = gto.moleintor.make_cintopt(*environment, mol._add_suffix("int3c2e"))
    # In memory, PySCF's threads and then torch's write it directly. A copy by NumPy has one thread.
    is_in_memory = not is_stored(store) and store.flags.c_contiguous
    target = torch.from_numpy(store) if is_in_memory else store
    with Scratch() as scratch, progress("integrals", 2 * naux * npair, "element") as bar:
        bar.unit_scale = True
        buffer = scratch.empty((size,), torch.float64)
        first = 0
        while first < auxmol.nbas:
            last = int(np.searchsorted(starts, starts[first] + size // npair, side="right")) - 1
            shells = (0, mol.nbas, 0, mol.nbas, first, last)
            rows = slice(starts[first], starts[last])
            out = store[rows] if is_in_memory else buffer.numpy()
            raw = df.incore.aux_e2(mol, auxmol, aosym="s2ij", shls_slice=shells, cintopt=optimizer, out=out)
            if not is_in_memory:
                write_block(store, (rows,), torch.from_numpy(raw.T))
            bar.update(raw.size)
            first = last
        factor, is_cholesky = _factor_metric(auxmol)
        for columns in Cut(0, npair, even_size(npair, size // naux)).ranges():
            block = read_block(
                store, (slice(None), as_slice(columns)), buffer[: naux * len(columns)].view(naux, -1)
            )
            with use_backend("pytorch"):  # in float64, whatever the backend
                fitted = _substitute(factor, block, allowed_bytes // 4) if is_cholesky else factor @ block
            write_block(target, (slice(len(factor)), as_slice(columns)), fitted)
            bar.update(block.numel())
    return store[: len(factor)]


def _substitute(lower: Tensor, block: Tensor, limit_bytes: int) -> Tensor:
    """Solve `lower @ x = block` in place, by halves, so that nearly all the work is the engine's products."""
    if len(lower) <= _SOLVED_ROWS or limit_bytes < _LEAST_PRODUCT_BYTES:
        return torch.linalg.solve_triangular(lower, block, upper=False, out=block)
    half = round_up(len(lower) // 2, 8)
    first = _substitute(lower[:half, :half], block[:half], limit_bytes)
    einsum(
        "PQ,Qx->Px", lower[half:, :half], first, alpha=-1, beta=1, out=block[half:], memory_limit=limit_bytes
    )
    _substitute(lower[half:, half:], block[half:], limit_bytes)
    return block


def _factor_metric(auxmol: Any) -> tuple[Tensor, bool]:
    """The Cholesky factor of (P|Q) or, failing that, its inverse root less the directions PySCF drops."""
    from pyscf.df.incore import LINEAR_DEP_THR

    metric = torch.from_numpy(auxmol.intor("int2c2e", hermi=1))
    lower, failed = torch.linalg.cholesky_ex(metric)
    if not failed:
        return lower, True
    values, vectors = torch.linalg.eigh(metric)
    kept = values > LINEAR_DEP_THR
    return (vectors[:, kept] / values[kept].sqrt()).T, False
