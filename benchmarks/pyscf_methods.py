"""PySCF's ADC, EOM-CCSD and CCSD gradient, small and large, with and without `patch_einsum`."""

from collections.abc import Callable
from functools import partial

from pyscf import adc, cc
from threadpoolctl import threadpool_limits

from benchmarks.harness import check, interleave, table
from benchmarks.pyscf_peer import EINSUM_BACKENDS, einsum_backend, mean_field
from trntensor import clear_plan_cache
from trntensor.pyscf import patch_einsum

SUFFIX, BACKEND = list(EINSUM_BACKENDS.items())[-1]
PEER, FIRST, REPEAT = f"PySCF{SUFFIX}", "Patched", "Patched again"
MAX_CYCLES = 12


def methods(mf) -> dict[str, Callable]:
    solver = cc.CCSD(mf)
    eris = solver.ao2mo()
    solver.kernel(eris=eris)
    solver.max_cycle = MAX_CYCLES

    def ionisation():
        return adc.ADC(mf).set(method="adc(3)", max_cycle=MAX_CYCLES).kernel(nroots=3)[0]

    def gradient():
        l1, l2 = solver.solve_lambda(eris=eris)
        return solver.nuc_grad_method().kernel(solver.t1, solver.t2, l1, l2, eris)

    return {
        "IP-ADC(3), 3 roots": ionisation,
        "EOM-IP-CCSD, 3 roots": lambda: solver.ipccsd(nroots=3, eris=eris)[0],
        "EOM-EE-CCSD, 1 singlet": lambda: solver.eomee_ccsd_singlet(nroots=1, eris=eris)[0],
        "Λ and the CCSD gradient": gradient,
    }


def measure(name: str, method: Callable, settings: tuple[str, ...], rounds: int) -> dict:
    results = {}

    def solve(setting: str) -> None:
        with einsum_backend(BACKEND) if setting == PEER else patch_einsum():
            results[setting] = method()

    contenders = {setting: partial(solve, setting) for setting in settings}
    seconds = interleave({"forget": clear_plan_cache, **contenders}, rounds)
    for setting, result in results.items():
        check(f"{name}, {setting}", result, results[PEER], 1e-4)  # as far as the iterations converge
    return seconds


def run(quick: bool) -> str:
    large = [("water", "cc-pvdz", 5), ("water_dimer", "aug-cc-pvdz", 2)]
    rows = []
    for molecule, basis, rounds in [("water", "sto-3g", 1)] if quick else large:
        mf = mean_field(molecule, basis, cached=not quick)
        mf._eri = mf.mol.intor("int2e", aosym="s8")  # as an SCF of this size leaves them
        settings = (PEER, FIRST, REPEAT) if rounds > 2 else (PEER, FIRST)
        # NumPy's OpenBLAS threads would spin against the OpenMP threads of PySCF and TBLIS.
        with threadpool_limits({"libscipy_openblas": 1}):
            for name, method in methods(mf).items():
                seconds = measure(name, method, settings, rounds)
                cells = [
                    f"{seconds[each]:.3g} ({seconds[PEER] / seconds[each]:.2f})" if each in seconds else ""
                    for each in (FIRST, REPEAT)
                ]
                rows.append((name, mf.mol.nao, f"{seconds[PEER]:.3g}", *cells))
    header = ("Method", "Orbitals", f"{PEER}, s", f"{FIRST}, s (speed-up)", f"{REPEAT}, s (speed-up)")
    words = (
        "Water in cc-pVDZ, best of 5 runs, and its dimer in aug-cc-pVDZ, best of 2, with NumPy's BLAS on one "
        f"thread. Each solver takes at most {MAX_CYCLES} iterations. EOM and the gradient start from a "
        f'converged CCSD and its integrals. "{FIRST}" starts with no plans, and "{REPEAT}" has them.'
    )
    return f"{words}\n\n{table(header, rows)}"
