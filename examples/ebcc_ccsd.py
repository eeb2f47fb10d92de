"""ebcc's CCSD of water, with its contractions run by trntensor. Needs `pip install ebcc`.

python examples/ebcc_ccsd.py [--basis cc-pvdz]
"""

import argparse
from pathlib import Path

import ebcc
from pyscf import gto, scf

from trntensor.interop import patch_ebcc


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--basis", default="cc-pvdz")
    atom = str(Path(__file__).parent / "molecules" / "water.xyz")
    mf = scf.RHF(gto.M(atom=atom, basis=parser.parse_args(argv).basis, verbose=0)).run()

    with patch_ebcc():
        patched = ebcc.REBCC(mf, ansatz="CCSD", log=ebcc.NullLogger()).kernel()
    plain = ebcc.REBCC(mf, ansatz="CCSD", log=ebcc.NullLogger()).kernel()

    print(f"trntensor  {patched:.10f} hartree")
    print(f"NumPy      {plain:.10f} hartree")
    if not abs(patched - plain) < 1e-9:
        raise SystemExit("the two energies differ")


if __name__ == "__main__":
    main()
