"""The reference cases' mean fields, each solved once."""

import json
from functools import cache
from pathlib import Path

from pyscf import gto, scf

FOLDER = Path(__file__).parents[2] / "examples" / "molecules"
REFERENCES = json.loads((FOLDER / "references.json").read_text())
CASES = {case["name"]: case for case in REFERENCES["cases"]}
_SCF_FIELDS = ("file", "basis", "ecp", "charge", "spin", "ghost_atoms", "auxbasis_scf")


def mean_field(name):
    """A shallow copy, whose attributes a test may set."""
    return _solve(json.dumps([CASES[name][field] for field in _SCF_FIELDS])).copy()


@cache
def _solve(key):
    file, basis, ecp, charge, spin, ghosts, auxbasis = json.loads(key)
    lines = [line for line in (FOLDER / file).read_text().splitlines()[2:] if line.strip()]
    atoms = [("ghost-" if atom in ghosts else "") + line.strip() for atom, line in enumerate(lines)]
    mol = gto.M(atom=";".join(atoms), basis=basis, ecp=ecp or {}, charge=charge, spin=spin, verbose=0)
    mf = (scf.UHF if spin else scf.RHF)(mol).density_fit(auxbasis=auxbasis)
    return mf.run(conv_tol=1e-12, conv_tol_grad=1e-8, max_cycle=150, chkfile=None)
