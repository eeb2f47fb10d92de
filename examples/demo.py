"""DF-MP2 of water and benzene on the host and on the emulated Trainium kernels, beside PySCF's own.

python examples/demo.py [FILE.xyz ...]
"""

import argparse
import sys
from pathlib import Path

from pyscf import df, gto, scf
from pyscf.mp.dfmp2 import DFMP2

import trntensor
from trntensor import read_xyz

MOLECULES = Path(__file__).parent / "molecules"
BASIS, AUXBASIS = "cc-pvdz", "cc-pvdz-ri"


def compare(path: Path) -> bool:
    """Print one molecule's correlation energies, and return whether ours agree with PySCF's."""
    mol = gto.M(atom=read_xyz(path).for_pyscf(), basis=BASIS, verbose=0)
    print(f"\n{path.stem}, {BASIS}, {mol.nao} basis functions, frozen core", flush=True)
    mf = scf.RHF(mol).density_fit().run(conv_tol=1e-11)

    peer = DFMP2(mf).set_frozen()
    peer.with_df = df.DF(mol, auxbasis=AUXBASIS)
    reference = peer.kernel(with_t2=False)[0]
    print(f"  {'':34}{'correlation, hartree':>20}{'difference':>12}")
    print(f"  {'PySCF':34}{reference:20.10f}", flush=True)

    def agrees(label: str, dtype: str, bound: float) -> bool:
        energy = trntensor.pyscf.dfmp2(mf, auxbasis=AUXBASIS, frozen="auto", dtype=dtype).e_corr
        print(f"  {f'{label}, {dtype}':34}{energy:20.10f}{energy - reference:12.1e}", flush=True)
        return abs(energy - reference) < bound

    with trntensor.use_backend("pytorch"):
        on_host = agrees("host", "float64", 1e-8)
    with trntensor.nki.profile(target="trn2") as report:
        on_kernels = agrees("emulated NKI kernels", "float32", 1e-6)
    kernels = ", ".join(dict.fromkeys(launch.kernel for launch in report.launches))
    print(f"  Modelled on trn2, not measured: {report.seconds * 1e3:.2f} ms for {kernels}")
    return on_host and on_kernels


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = [MOLECULES / "water.xyz", MOLECULES / "benzene.xyz"]
    parser.add_argument("files", nargs="*", type=Path, default=default, help="closed-shell molecules")
    wrong = [path.stem for path in parser.parse_args(arguments).files if not compare(path)]
    if wrong:
        print(f"\nThe energies of {', '.join(wrong)} do not agree with PySCF's.", file=sys.stderr)
        return 1
    print("\nAll agree with PySCF, to 1e-8 hartree on the host and 1e-6 on the kernels.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
