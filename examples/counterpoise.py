"""The MP2 interaction energy of the water dimer, with and without the counterpoise correction.

    python examples/counterpoise.py [--basis aug-cc-pvdz]

In the dimer each molecule borrows the other's basis functions, which looks like binding. The correction gives
the monomers those functions too, on ghost atoms.
"""

import argparse
from pathlib import Path

from pyscf import gto, scf

from trntensor.pyscf import dfmp2

KCAL_PER_HARTREE = 627.509474


def energy(atoms, ghosts, basis):
    atom = [*atoms, *((f"ghost-{symbol}", position) for symbol, position in ghosts)]
    mf = scf.RHF(gto.M(atom=atom, basis=basis, verbose=0)).density_fit().run(conv_tol=1e-11)
    return dfmp2(mf, frozen="auto").e_tot  # a ghost atom has no core to freeze


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--basis", default="aug-cc-pvdz")
    basis = parser.parse_args(argv).basis
    rows = (Path(__file__).parent / "molecules" / "water_dimer.xyz").read_text().splitlines()[2:8]
    atoms = [(symbol, tuple(map(float, position))) for symbol, *position in map(str.split, rows)]
    donor, acceptor = atoms[:3], atoms[3:]

    dimer = energy(atoms, [], basis)
    interactions = {
        "uncorrected": dimer - energy(donor, [], basis) - energy(acceptor, [], basis),
        "counterpoise": dimer - energy(donor, acceptor, basis) - energy(acceptor, donor, basis),
    }
    for name, hartree in interactions.items():
        print(f"{name:13} {hartree:.9f} hartree  {hartree * KCAL_PER_HARTREE:7.3f} kcal/mol")


if __name__ == "__main__":
    main()
