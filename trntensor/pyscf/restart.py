"""The restart file of `dfccsd`: amplitudes, their orbitals, and the molecule that they belong to."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.errors import EinsumError
from trntensor.pyscf.fitting import Fitting

FORMAT, VERSION = "trntensor dfccsd", 1
_OVERLAP_TOLERANCE = 1e-2  # two solutions of one SCF span the same spaces far better than this


def describe(fitting: Fitting) -> dict[str, np.ndarray]:
    """What makes a calculation the same one, under the words that a refusal uses."""
    mol = fitting.mol
    return {
        "molecule": np.array([*mol.atom_charges(), mol.nelectron], float),
        "geometry": mol.atom_coords(),
        "basis": _functions(mol),
        "fitting basis": np.zeros(0) if fitting.auxmol is None else _functions(fitting.auxmol),
    }


def _functions(mol: Any) -> np.ndarray:
    shells = (
        [mol.bas_atom(i), mol.bas_angular(i), *mol.bas_exp(i), *mol.bas_ctr_coeff(i).ravel()]
        for i in range(mol.nbas)
    )
    return np.concatenate([[bool(mol.cart)], *shells], dtype=float)


@dataclass(frozen=True, eq=False)
class Restart:
    path: Path
    identity: dict[str, np.ndarray]
    occupied: np.ndarray  # the correlated orbitals, (nao, nocc)
    virtual: np.ndarray
    overlap: np.ndarray

    def read(self) -> tuple[Tensor, Tensor] | None:
        """The amplitudes in these orbitals, whose signs and degenerate mixtures differ from run to run."""
        if not self.path.parent.is_dir() or not os.access(self.path.parent, os.W_OK):
            raise self._refusal(f"cannot be written, as {self.path.parent} is no folder that allows it")
        if self.path.exists() and not self.path.is_file():
            raise self._refusal("is not a file")
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        saved = self._load()
        for name, own in self.identity.items():
            if saved[name].shape != own.shape or not np.allclose(saved[name], own, rtol=1e-10, atol=1e-8):
                raise self._refusal(f"is from another {name}")
        rotations = []
        for name, own in (("occupied", self.occupied), ("virtual", self.virtual)):
            if saved[name].shape != own.shape:
                counts = f"{saved[name].shape[-1]} {name} orbitals, and this run has {own.shape[1]}"
                raise self._refusal(f"correlates {counts}: pass the same frozen=")
            rotations.append(u := saved[name].T @ self.overlap @ own)
            if not abs(u.T @ u - np.eye(len(u))).max() < _OVERLAP_TOLERANCE:
                raise self._refusal(f"has other {name} orbitals: another SCF solution, or another frozen=")
        t1, t2, (o, v) = saved["t1"], saved["t2"], map(len, rotations)
        if (t1.shape, t2.shape) != ((o, v), (o, o, v, v)) or not np.isfinite(t1.sum() + t2.sum()):
            raise self._refusal("is damaged: its amplitudes are not finite, or do not fit its orbitals")
        u, w = map(torch.from_numpy, rotations)
        return einsum("kc,ki,ca->ia", t1, u, w), einsum("klcd,ki,lj,ca,db->ijab", t2, u, u, w, w)

    def _load(self) -> dict[str, np.ndarray]:
        try:
            with open(self.path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                if "format" not in file or str(file["format"]) != FORMAT:
                    raise self._refusal("is not a restart file of dfccsd")
                if (version := int(file["version"])) != VERSION:
                    raise self._refusal(f"has version {version}, and this release reads version {VERSION}")
                return {name: file[name] for name in (*self.identity, "occupied", "virtual", "t1", "t2")}
        except EinsumError:
            raise
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise self._refusal(f"is damaged, or is not a restart file of dfccsd ({error})") from None

    def write(self, t1: Tensor, t2: Tensor) -> None:
        """Whenever the process ends, the file holds one whole iteration."""
        unfinished = self.path.with_name(f".{self.path.name}.unfinished")
        arrays = {"occupied": self.occupied, "virtual": self.virtual, "t1": t1.numpy(), "t2": t2.numpy()}
        try:
            with open(unfinished, "wb") as file:
                np.savez(file, format=FORMAT, version=VERSION, allow_pickle=False, **self.identity, **arrays)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _refusal(self, reason: str) -> EinsumError:
        return EinsumError(f"dfccsd: the restart file {self.path} {reason}. Nothing was changed")
