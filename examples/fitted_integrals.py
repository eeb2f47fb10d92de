"""A molecule's density-fitted integrals B, for the examples that compress them."""

import argparse
from pathlib import Path

import numpy as np
from pyscf import df, gto, scf

import trntensor
from trntensor import read_xyz


def add_molecule_options(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).parent / "molecules" / "water_dimer.xyz"
    parser.add_argument("file", nargs="?", type=Path, default=default, help="a closed-shell molecule")
    parser.add_argument("--basis", default="cc-pvdz")


def fitted_integrals(file: Path, basis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return B, with (ia|jb) = sum over P of B[i, a, P] B[j, b, P], and the two sets of orbital energies."""
    mol = gto.M(atom=read_xyz(file).for_pyscf(), basis=basis, verbose=0)
    mf = scf.RHF(mol).density_fit().run()
    packed = df.incore.cholesky_eri(mol, auxbasis=df.make_auxbasis(mol, mp2fit=True))
    occupied = mf.mo_occ > 0
    b = trntensor.ao_to_mo_transform(packed, mf.mo_coeff[:, occupied], mf.mo_coeff[:, ~occupied])
    return np.asarray(b), mf.mo_energy[occupied], mf.mo_energy[~occupied]
