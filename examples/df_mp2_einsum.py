"""The DF-MP2 energy written with einsum, checked against the fused calls.

python examples/df_mp2_einsum.py           # water in cc-pVDZ, from PySCF
python examples/df_mp2_einsum.py --demo    # random integrals; needs no PySCF
"""

import argparse
from pathlib import Path

import numpy as np

import trntensor


def random_system(nbasis=24, nocc=5, naux=84):
    rng = np.random.default_rng(0)
    eri = rng.standard_normal((nbasis, nbasis, naux)) / 100
    orbitals = np.linalg.qr(rng.standard_normal((nbasis, nbasis))).Q
    energies = np.concatenate([np.linspace(-2, -0.5, nocc), np.linspace(0.2, 4, nbasis - nocc)])
    return eri + eri.transpose(1, 0, 2), orbitals, energies, nocc


def water():
    from pyscf import df, gto, lib, scf

    mol = gto.M(atom=str(Path(__file__).parent / "molecules" / "water.xyz"), basis="cc-pvdz", verbose=0)
    mf = scf.RHF(mol).density_fit("cc-pvdz-jkfit").run(conv_tol=1e-12)
    eri = lib.unpack_tril(df.incore.cholesky_eri(mol, "cc-pvdz-ri")).transpose(1, 2, 0)
    return eri, mf.mo_coeff, mf.mo_energy, mol.nelectron // 2


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--demo", action="store_true", help="use random integrals, and no PySCF")
    eri, orbitals, energies, nocc = random_system() if parser.parse_args(argv).demo else water()
    C_occ, C_vir, eps_occ, eps_vir = orbitals[:, :nocc], orbitals[:, nocc:], energies[:nocc], energies[nocc:]

    print(trntensor.plan_contraction("mi,na,mnP->iaP", C_occ, C_vir, eri), end="\n\n")
    B = trntensor.einsum("mi,na,mnP->iaP", C_occ, C_vir, eri)
    T = trntensor.einsum("iaP,jbP->ijab", B, B)
    gap = eps_occ[:, None, None, None] + eps_occ[:, None, None] - eps_vir[:, None] - eps_vir
    written_out = trntensor.einsum("ijab,ijab->", T / gap, 2 * T - T.swapaxes(2, 3))

    # The same energy without ever holding T, and with half the products.
    fused = trntensor.mp2_energy(trntensor.ao_to_mo_transform(eri, C_occ, C_vir), eps_occ, eps_vir)

    print(f"einsum      {written_out:.10f} hartree")
    print(f"mp2_energy  {fused:.10f} hartree")
    if not abs(written_out - fused) < 1e-10:
        raise SystemExit("the two energies differ")


if __name__ == "__main__":
    main()
