"""DF-MP2 of the water octamer on the host, against PySCF and against torch's large-GEMM rate."""

import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import torch

import trntensor
from benchmarks.harness import MOLECULES, in_fresh_process, interleave, peak_growth_bytes, table


def mean_field(molecule: str, basis: str, cached: bool):
    """A converged RHF. The octamer's takes minutes, so its orbitals are kept in the user's cache folder."""
    from pyscf import df, gto, scf

    path = MOLECULES / f"{molecule}.xyz"
    mf = scf.RHF(gto.M(atom=str(path), basis=basis, verbose=0, max_memory=3000))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trntensor"
    cache = folder / f"{molecule}-{basis}-{digest}.npz"
    if cached and cache.exists():
        with np.load(cache) as saved:
            return mf.set(converged=True, **saved)
    solved = mf.density_fit(df.make_auxbasis(mf.mol)).run(conv_tol=1e-10)
    if not solved.converged:
        raise RuntimeError(f"the SCF of {molecule} did not converge")
    fields = {name: getattr(solved, name) for name in ("mo_coeff", "mo_energy", "mo_occ", "e_tot")}
    if cached:
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = cache.with_suffix(f".{os.getpid()}.npz")
        np.savez(unfinished, **fields)
        unfinished.replace(cache)
    return mf.set(converged=True, **fields)


def extra_bytes(nocc: int, nvir: int, naux: int) -> int:
    b = torch.randn(nocc, nvir, naux, dtype=torch.float64)
    eps_occ, eps_vir = -torch.rand(nocc) - 0.3, torch.rand(nvir)
    trntensor.mp2_energy(b[:1, :2], eps_occ[:1], eps_vir[:2])  # loads the code
    return peak_growth_bytes(lambda: trntensor.mp2_energy(b, eps_occ, eps_vir))


def run(quick: bool) -> str:
    from pyscf import df
    from pyscf.mp import dfmp2

    molecule, basis = ("water", "cc-pvdz") if quick else ("water_octamer", "aug-cc-pvdz")
    mf = mean_field(molecule, basis, cached=not quick)
    mp = dfmp2.DFMP2(mf)
    mp.with_df = df.DF(mf.mol, f"{basis}-ri").build()
    packed = mp.with_df._cderi
    c_occ, c_vir = mp.split_mo_coeff()[1:3]
    eps = mp.split_mo_energy()[1:3]
    eris = mp.ao2mo()

    b = trntensor.ao_to_mo_transform(packed, c_occ, c_vir)
    np.testing.assert_allclose(b.reshape(eris.ovL.shape), eris.ovL, rtol=0, atol=1e-11)
    b32 = b.astype(np.float32)
    edge = 64 if quick else 4096  # as long a run as the energy: the best of short runs is luckier
    left, right, product = (torch.randn(edge, edge, dtype=torch.float64) for _ in range(3))
    energies = {}
    contenders = {
        "gemm": lambda: torch.mm(left, right, out=product),
        "f64": lambda: energies.update(f64=trntensor.mp2_energy(b, *eps)),
        "f32": lambda: energies.update(f32=trntensor.mp2_energy(b32, *eps)),
        "peer": lambda: energies.update(peer=dfmp2.kernel(mp, eris=eris, with_t2=False)[0]),
    }
    rounds = [interleave(contenders, rounds=1) for _ in range(1 if quick else 9)]
    seconds = {name: min(each[name] for each in rounds) for name in contenders}
    # Apart from the energies, so that neither transform always finds the integrals cold.
    seconds |= interleave(
        {
            "transform": lambda: trntensor.ao_to_mo_transform(packed, c_occ, c_vir),
            "peer transform": lambda: dfmp2._init_mp_df_eris(mp.with_df, c_occ, c_vir, mp.max_memory),
        },
        rounds=1 if quick else 6,
    )
    errors = {name: abs(float(energies[name]) - float(energies["peer"])) for name in ("f64", "f32")}
    if not (errors["f64"] < 1e-10 and errors["f32"] < 1e-5):
        raise AssertionError(f"the energies differ from PySCF's: {energies}")

    nocc, nvir, naux = b.shape
    # The machine's speed drifts by more than the margin here, so each round is compared within itself.
    work = nocc * (nocc + 1) * nvir**2 * naux / (2 * edge**3)
    shares = [work * each["gemm"] / each["f64"] for each in rounds]
    extra = extra_bytes(*b.shape) if quick else int(in_fresh_process(__spec__.name, *map(str, b.shape)))

    def against(ours: str, peer: str) -> str:
        return f"{seconds[peer] / seconds[ours]:.2f}x ({seconds[ours]:.2f} s against {seconds[peer]:.2f} s)"

    rows = [
        (
            "float64 energy, share of torch's GEMM rate",
            f"{np.median(shares):.0%} (median of rounds; {min(shares):.0%} to {max(shares):.0%})",
            "85% or more",
        ),
        ("float64 energy, speed over PySCF's", against("f64", "peer"), "1.5x"),
        ("float32 energy, speed over PySCF's float64", against("f32", "peer"), "3x"),
        ("float32 energy, error", f"{errors['f32']:.1e} hartree", "under 1e-7"),
        ("float64 energy, error", f"{errors['f64']:.1e} hartree", ""),
        (
            "transform from packed integrals, speed over PySCF's",
            against("transform", "peer transform"),
            "1.2x",
        ),
        ("float64 energy, extra memory", f"{extra / 1e6:.0f} MB", "under 100 MB"),
    ]
    method = (
        f"`{molecule}.xyz` in {basis}, (nocc, nvir, naux) = {b.shape}, on {torch.get_num_threads()} threads; "
        "best of interleaved runs. The peers are PySCF's `dfmp2.kernel` with its integrals ready and "
        "`with_t2=False`, and `dfmp2._init_mp_df_eris`. The rate counts nocc(nocc+1)·nvir²·naux flops, "
        f"against a {edge}³ `torch.mm`. Extra memory is the growth of the resident set in a fresh process."
    )
    return f"{method}\n\n{table(('Work', 'Measured', 'Target'), rows)}"


if __name__ == "__main__":
    print(extra_bytes(*map(int, sys.argv[1:])))
