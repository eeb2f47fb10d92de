"""Whole CCSD runs in PySCF, with and without `patch_einsum`."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

from benchmarks.dfmp2 import mean_field
from benchmarks.harness import interleave, table
from trntensor.pyscf import patch_einsum


def run(quick: bool) -> str:
    from pyscf.cc import gccsd, rccsd
    from pyscf.lib import numpy_helper

    backend = numpy_helper.EINSUM_BACKEND
    settings = {
        "patched": patch_einsum,
        "PySCF": partial(mock.patch.object, numpy_helper, "EINSUM_BACKEND", None),
    }
    if backend:
        settings[f"PySCF with {backend}"] = nullcontext
    peers = list(settings)[1:]
    cases = [("RCCSD", "water_dimer", 2), ("GCCSD", "water", 0)]
    basis = "sto-3g" if quick else "aug-cc-pvdz"
    rows = []
    for method, molecule, frozen in cases[quick:]:
        mf = mean_field(molecule, basis, cached=not quick)
        mf._eri = mf.mol.intor("int2e", aosym="s8")  # as an SCF of this size leaves them
        solver = partial(rccsd.RCCSD, mf, frozen) if method == "RCCSD" else partial(gccsd.GCCSD, mf.to_ghf())
        solved = {}

        def solve(name: str, solver=solver, solved=solved) -> None:
            with settings[name]():
                finished = solver().run()
            solved[name] = finished.e_corr, finished.converged, finished.nmo, finished.cycles

        seconds = interleave({name: partial(solve, name) for name in settings}, rounds=1 if quick else 2)
        energy, _, orbitals, cycles = solved["patched"]
        if not all(converged and abs(other - energy) < 1e-9 for other, converged, *_ in solved.values()):
            raise AssertionError(f"the {method} energies differ, or did not converge: {solved}")
        ratios = [f"{seconds[peer] / seconds['patched']:.2f}x ({seconds[peer]:.1f} s)" for peer in peers]
        name = f"{method}, {molecule}, {orbitals} orbitals, {cycles} iterations"
        rows.append((name, f"{seconds['patched']:.1f} s", *ratios, "1.3x"))
    method = (
        f"The better of two runs to PySCF's default convergence, with the integral transform, in {basis} on "
        f"{torch.get_num_threads()} threads. GCCSD counts spin orbitals. The energies agree to 1e-9 hartree."
    )
    return (
        f"{method}\n\n{table(('Run', 'Patched', *(f'Speed over {peer}' for peer in peers), 'Target'), rows)}"
    )
