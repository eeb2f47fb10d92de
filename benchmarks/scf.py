"""J and K on the host against PySCF's, and the whole `mp2` command against a PySCF script."""

import json
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO

from pyscf import df, gto, scf

from benchmarks.harness import MOLECULES, check, in_fresh_process, interleave, table
from trntensor.pyscf import accelerate


def jk_row(molecule: str, basis: str, rounds: int) -> list[str]:
    mol = gto.M(atom=str(MOLECULES / f"{molecule}.xyz"), basis=basis, verbose=0, max_memory=8000)
    fit = df.DF(mol, df.make_auxbasis(mol)).build()
    peer = scf.RHF(mol).density_fit(with_df=fit)
    ours = accelerate(scf.RHF(mol).density_fit(with_df=fit))
    density = ours.run(max_cycle=1).make_rdm1()
    check("J and K against PySCF's", ours.get_jk(mol, density), peer.get_jk(mol, density), 1e-12)
    contenders = {"ours": lambda: ours.get_jk(mol, density), "peer": lambda: peer.get_jk(mol, density)}
    shape = mol.nao, mol.nelectron // 2, fit.get_naoaux()
    return row(f"`get_jk`, `{molecule}.xyz` in {basis}, {shape}", interleave(contenders, rounds, calls=2))


def command_row(molecule: str, basis: str, rounds: int, run: Callable[..., str]) -> list[str]:
    path, reports = str(MOLECULES / f"{molecule}.xyz"), {}
    contenders = {
        "ours": lambda: reports.update(ours=run("trntensor", "mp2", path, "--basis", basis, "--json")),
        "peer": lambda: reports.update(peer=run("benchmarks.scf_script", path, basis)),
    }
    seconds = interleave(contenders, rounds)
    ours, peer = (json.loads(reports[name]) for name in contenders)
    for name, tolerance in (("e_scf", 1e-11), ("e_corr", 1e-7)):
        check(f"the command's {name} against PySCF's", ours[name], peer[name], tolerance)
    return row(f"SCF and MP2, `{molecule}.xyz` in {basis}, the whole process", seconds)


def row(work: str, seconds: dict) -> list[str]:
    ours, peer = seconds["ours"], seconds["peer"]
    return [work, f"{ours:.3g}", f"{peer:.3g}", f"{peer / ours:.2f}"]


def in_this_process(module: str, *arguments: str) -> str:
    """As `in_fresh_process`, without the seconds that its imports would take."""
    main = import_module("trntensor.cli" if module == "trntensor" else module).main
    with redirect_stdout(StringIO()) as output:
        main(list(arguments))
    return output.getvalue()


def run(quick: bool) -> str:
    if quick:
        rows = [jk_row("water", "cc-pvdz", 1), command_row("water", "cc-pvdz", 1, in_this_process)]
    else:
        rows = [
            jk_row("benzene", "cc-pvtz", 5),
            jk_row("water_octamer", "cc-pvdz", 5),
            jk_row("water_octamer", "aug-cc-pvdz", 5),
            command_row("water_octamer", "aug-cc-pvdz", 2, in_fresh_process),
        ]
    method = (
        "In float64, the best of several interleaved runs. `get_jk` is of an SCF's own density, from the "
        "same integrals in memory, at (nbasis, nocc, naux). The last row is `trntensor mp2` against "
        "`benchmarks/scf_script.py`, imports included, with the same fitting bases and thresholds. There "
        "only the script has PySCF's best BLAS kernels, as the command sets none."
    )
    return f"{method}\n\n{table(('Work', 'trntensor, s', 'PySCF, s', 'Speed-up'), rows)}"
