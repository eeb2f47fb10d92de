"""The DF object of an accelerated mean field. Importing this module needs PySCF."""

from collections.abc import Generator
from math import prod
from typing import Any, Self

import numpy as np
from pyscf import df, lib

from trntensor.errors import EinsumError
from trntensor.pyscf.fitting import Fitting, fill_integrals
from trntensor.pyscf.fock import FockBuilder, Settings

_IN_MEMORY_SHARE = 0.9  # of what `max_memory` leaves, as in `DF.build`


class AcceleratedDF(df.DF):
    """PySCF's own but for `get_jk` and the fit. What it keeps between builds goes when the integrals do."""

    _cderi: Any
    _settings: Settings
    _builder: FockBuilder | None = None

    def configured(self, settings: Settings) -> Self:
        self._settings, self._builder = settings, None
        self._rsh_df = {
            omega: lib.view(other, AcceleratedDF).configured(settings)
            for omega, other in vars(self)["_rsh_df"].items()
        }
        return self

    def unaccelerated(self) -> Any:
        """PySCF's DF object over the same integrals."""
        plain = lib.view(self, df.DF)
        del plain._settings, plain._builder
        plain._rsh_df = {omega: other.unaccelerated() for omega, other in self._rsh_df.items()}
        return plain

    def build(self) -> Self:
        """The host engine fits integrals that PySCF would hold in memory, and PySCF any others."""
        self._builder = None
        if self._cderi is None and not isinstance(self._cderi_to_save, str):
            auxmol, nao = df.make_auxmol(self.mol, self.auxbasis), self.mol.nao_nr()
            shape = auxmol.nao_nr(), nao * (nao + 1) // 2
            spare_bytes = int(_IN_MEMORY_SHARE * 1e6 * (self.max_memory - lib.current_memory()[0]))
            if (spare_bytes := spare_bytes - 8 * prod(shape)) > 0:
                self.check_sanity()
                self.dump_flags()
                self._cderi = fill_integrals(Fitting(self.mol, auxmol, "SCF"), np.empty(shape), spare_bytes)
                self.auxmol = auxmol
                return self
        return super().build()

    def reset(self, mol: Any = None) -> Self:
        self._builder = None
        return super().reset(mol)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_builder": None}

    def get_jk(
        self,
        dm: Any,
        hermi: int = 1,
        with_j: bool = True,
        with_k: bool = True,
        direct_scf_tol: float = 1e-13,
        omega: float | None = None,
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """As PySCF's, which has no use for `hermi` or `direct_scf_tol` once it holds the integrals either."""
        if omega is not None:
            with self.range_coulomb(omega) as attenuated:
                return attenuated.get_jk(dm, hermi, with_j, with_k)
        densities = np.asarray(dm)
        if densities.ndim < 2 or densities.shape[-1] != densities.shape[-2]:
            raise EinsumError(f"get_jk: the density has shape {densities.shape}, and must be (..., nao, nao)")
        if self._cderi is None:
            self.build()
        if self._builder is None or self._builder.source is not self._cderi:
            overlap = self.mol.intor_symmetric("int1e_ovlp")
            self._builder = FockBuilder(self._settings, self._cderi, self.get_naoaux(), overlap)
        stack = densities.reshape(-1, *densities.shape[-2:])
        j, k = self._builder.build(self._blocks, stack, _orbitals(dm, len(stack)), with_j, with_k)
        return (
            j.reshape(densities.shape) if with_j else None,
            k.reshape(densities.shape) if with_k else None,
        )

    def _blocks(self, rows: int) -> Generator[np.ndarray, None, None]:
        """Integrals in memory come whole, and those in a file `rows` at a time."""
        if isinstance(self._cderi, np.ndarray):
            yield self._cderi
        else:
            yield from self.loop(rows)


def _orbitals(dm: Any, count: int) -> list[np.ndarray] | None:
    """For each density, the C with D = C C^H, by the orbitals with which PySCF tags an SCF's densities."""
    if getattr(dm, "mo_coeff", None) is None or getattr(dm, "mo_occ", None) is None:
        return None
    coefficients, occupations = dm.mo_coeff, dm.mo_occ
    if np.ndim(occupations[0]) == 0:
        occupations = np.asarray(occupations)
        # ROHF has one set of orbitals for both spins.
        occupations = [occupations > 0, occupations == 2] if count == 2 else [occupations]
        coefficients = [coefficients] * len(occupations)
    pairs = zip(map(np.asarray, coefficients), (np.asarray(each, float) for each in occupations), strict=True)
    found = [c[:, occupied > 0] * np.sqrt(occupied[occupied > 0]) for c, occupied in pairs]
    return found if len(found) == count else None
