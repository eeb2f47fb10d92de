"""What a user of PySCF alone would write for `trntensor mp2`. It never imports torch."""

import json
import sys
from collections.abc import Sequence
from importlib import import_module

from benchmarks import settings


def main(arguments: Sequence[str]) -> None:
    from pyscf import df, gto, scf
    from pyscf.mp import dfmp2

    path, basis = arguments
    mol = gto.M(atom=path, basis=basis, verbose=0)
    mf = scf.RHF(mol).density_fit().run(conv_tol=1e-10, conv_tol_grad=1e-7)
    mp = dfmp2.DFMP2(mf)
    mp.with_df = df.DF(mol, df.make_auxbasis(mol, mp2fit=True))
    print(json.dumps({"e_scf": mf.e_tot, "e_corr": float(mp.kernel(with_t2=False)[0])}))


if __name__ == "__main__":
    import_module("scipy.linalg")  # so that only PySCF's OpenBLAS reads the setting
    settings.load_pyscf()
    main(sys.argv[1:])
