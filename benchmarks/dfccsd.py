"""An iteration of `dfccsd`, and its (T), against PySCF's."""

import time
from functools import partial

from pyscf import cc, df
from pyscf.cc import dfccsd as pyscf_dfccsd
from threadpoolctl import threadpool_limits

from benchmarks.harness import check, interleave, settle, table
from benchmarks.pyscf_peer import EINSUM_BACKENDS, einsum_backend, mean_field
from trntensor.pyscf import dfccsd

_AUXBASIS = "cc-pvdz-ri"


def peer_seconds(solver, eris, t1, t2, rounds: int) -> float:
    """The best of PySCF's settings for one update of the amplitudes, with its energy and DIIS left out."""

    def update(backend: str | None, threads: int | None) -> None:
        # NumPy's OpenBLAS threads spin against the OpenMP threads of PySCF and TBLIS, so one may be faster.
        with einsum_backend(backend), threadpool_limits({"libscipy_openblas": threads}):
            solver.update_amps(t1, t2, eris)

    settings = [(backend, threads) for backend in EINSUM_BACKENDS.values() for threads in (None, 1)]
    return min(interleave({each: partial(update, *each) for each in settings}, rounds).values())


def run(quick: bool) -> str:
    molecule, basis, frozen = ("water", "sto-3g", 1) if quick else ("benzene", "cc-pvdz", 6)
    mf = mean_field(molecule, basis, cached=not quick)
    mf._eri = mf.mol.intor("int2e", aosym="s8")
    mf.run(mf.make_rdm1(), conv_tol=1e-11)  # its orbitals came from a fitted SCF
    fitted, stored = pyscf_dfccsd.RCCSD(mf, frozen), cc.CCSD(mf, frozen)
    fitted.with_df = df.DF(mf.mol, _AUXBASIS)
    eris = {"PySCF's `dfccsd`": (fitted, fitted.ao2mo()), "PySCF's `cc.CCSD`": (stored, stored.ao2mo())}
    dtypes = ("float64",) if quick else ("float64", "float32")
    iteration, triples, results, energies = {}, {}, {}, {}

    def note(seconds: dict[str, float], name: str, taken: float) -> None:
        seconds[name] = min(taken, seconds.get(name, taken))

    for _ in range(1 if quick else 2):
        for dtype in dtypes:
            settle()
            results[dtype] = result = dfccsd(mf, auxbasis=_AUXBASIS, frozen=frozen, dtype=dtype)
            note(iteration, dtype, result.seconds["iterations"] / result.iterations)
        amplitudes = results["float64"].t1, results["float64"].t2
        for name, pair in eris.items():
            note(iteration, name, peer_seconds(*pair, *amplitudes, rounds=1))
        solver, integrals = eris["PySCF's `dfccsd`"]
        calls = {dtype: results[dtype].triples for dtype in dtypes}
        for name, call in (calls | {"PySCF": partial(solver.ccsd_t, *amplitudes, integrals)}).items():
            settle()
            start = time.perf_counter()
            energies[name] = call()
            note(triples, name, time.perf_counter() - start)
    # Ours are PySCF's converged amplitudes if its update leaves their energy as it is.
    want = solver.energy(*solver.update_amps(*amplitudes, integrals), integrals)
    for dtype, tolerance in zip(dtypes, (1e-8, 1e-6), strict=False):
        check(f"CCSD in {dtype}", results[dtype].e_corr, want, tolerance / abs(want))
        check(f"(T) in {dtype}", energies[dtype], energies["PySCF"], tolerance / abs(energies["PySCF"]))

    def rows(work: str, seconds: dict[str, float]) -> list[list[str]]:
        return [
            [
                work,
                peer,
                f"{seconds[peer]:.2f}",
                *(f"{seconds[x]:.2f} ({seconds[peer] / seconds[x]:.1f})" for x in dtypes),
            ]
            for peer in seconds
            if peer not in dtypes
        ]

    header = ["Work", "Peer", "Its seconds", *(f"Ours in {dtype} (speed-up)" for dtype in dtypes)]
    result = results["float64"]
    return (
        f"{molecule.capitalize()} in {basis} with frozen cores and no point group: o = {result.nocc}, "
        f"v = {result.nvir} and naux = {result.naux}. Our iteration is the mean over the better of two "
        "whole runs, with DIIS and the energy. PySCF's is its best update alone, on integrals in memory. "
        "Before "
        f"iterating, ours spends {result.seconds['setup']:.1f} s on the ladder's integrals, which PySCF's "
        "`dfccsd` makes again each time."
        f"\n\n{table(header, [*rows('An iteration', iteration), *rows('(T)', triples)])}"
    )
