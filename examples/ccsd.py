"""PySCF's CCSD of water, with its contractions run by trntensor.

python examples/ccsd.py [--basis cc-pvdz]
"""

import argparse
from pathlib import Path

from pyscf import gto, scf
from pyscf.cc import rccsd

from trntensor.pyscf import patch_einsum


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--basis", default="cc-pvdz")
    atom = str(Path(__file__).parent / "molecules" / "water.xyz")
    mf = scf.RHF(gto.M(atom=atom, basis=parser.parse_args(argv).basis, verbose=0)).run()

    with patch_einsum() as stats:
        patched = rccsd.RCCSD(mf).run().e_corr
    plain = rccsd.RCCSD(mf).run().e_corr

    print(f"trntensor  {patched:.10f} hartree, from {stats.calls} contractions")
    print(f"PySCF      {plain:.10f} hartree")
    if not abs(patched - plain) < 1e-9:
        raise SystemExit("the two energies differ")


if __name__ == "__main__":
    main()
