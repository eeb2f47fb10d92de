"""What `mp2` and `ccsd` print for one molecule: a record, as JSON or as a table."""

import argparse
from typing import Any

from trntensor.chemistry.xyz import Molecule
from trntensor.cli.method import Correlated, Method
from trntensor.nki.backend import get_backend
from trntensor.plan.limits import format_bytes

MODEL_SUMS = ("seconds", "launches", "to_device_bytes", "from_device_bytes")


def collect(
    options: argparse.Namespace,
    file: str,
    molecule: Molecule,
    mean_field: Any,
    scf_seconds: float,
    correlated: Correlated,
    profile: Any,
) -> dict[str, Any]:
    """The record, in JSON's types. `profile` is the emulator's report, or None."""
    mol, result = mean_field.mol, correlated.result
    report = {
        "file": file,
        "formula": molecule.formula,
        "atoms": len(molecule.atoms),
        "charge": mol.charge,
        "spin": mol.spin,
        "reference": ("ROHF" if options.rohf else "UHF") if mol.spin else "RHF",
        "basis": options.basis,
        "auxbasis": _names(result.auxbasis),
        "scf_auxbasis": options.scf_auxbasis or _names(mean_field.with_df.auxbasis),
        "ecp_electrons": {
            mol.atom_symbol(i): int(n) for i in range(mol.natm) if (n := mol.atom_nelec_core(i))
        },
        "nbasis": int(mol.nao),
        **{name: getattr(result, name) for name in ("naux", "nocc", "nvir", "frozen")},
        "backend": get_backend(),
        "dtype": options.dtype,
        "precision": options.precision,
        **correlated.figures,
        "seconds": {"scf": scf_seconds, **result.seconds},
    }
    if mol.spin:
        report["s_squared"] = float(mean_field.spin_square()[0])
    if profile is not None and profile.launches:
        report["modelled_trainium"] = {
            "target": profile.target.name,
            "lnc": profile.lnc,
            "seconds": profile.seconds,
            "launches": len(profile.launches),
            "to_device_bytes": profile.to_device_bytes,
            "from_device_bytes": profile.from_device_bytes,
        }
    return report


def as_table(report: dict[str, Any], method: Method) -> str:
    state = f"charge {report['charge']}, spin {report['spin']}, {report['reference']}"
    if "s_squared" in report:
        state += f", <S^2> = {report['s_squared']:.4f}"
    fit = f"{method.name.removesuffix('(T)')} fit"
    setting = {
        "Molecule": f"{report['formula']} from {report['file']}: {state}",
        "Basis": f"{report['basis']}, {report['nbasis']} functions",
        "ECP": ", ".join(
            f"{count} core electrons of {symbol}" for symbol, count in report["ecp_electrons"].items()
        ),
        "SCF fit": _in_words(report["scf_auxbasis"]),
        fit: f"{_in_words(report['auxbasis'])}, {report['naux']} functions",
        "Orbitals": ", ".join(
            f"{_by_spin(report[name])} {kind}"
            for name, kind in (("frozen", "frozen"), ("nocc", "occupied"), ("nvir", "virtual"))
        ),
        "Symmetry": (report["point_group"] or "none") if "point_group" in report else "",
        "Backend": f"{report['backend']}, {report['dtype']}, precision {report['precision']}",
    }
    lines = [f"{name:<10}{text}" for name, text in setting.items() if text]
    lines += ["", f"{'Energy':<20}{'hartree':>18}"]
    lines += [
        f"{label:<20}{report[name]:>z18.10f}" for name, label in method.energies.items() if name in report
    ]
    if "iterations" in report:
        lines += ["", f"{'Iterations':<20}{report['iterations']:>18}"]
        lines += [f"{'T1 diagnostic':<20}{report['t1_diagnostic']:>18.4f}"]
    lines += ["", f"{'Stage':<20}{'seconds':>18}"]
    lines += [
        f"{stage.replace('scf', 'SCF'):<20}{seconds:>18.3f}" for stage, seconds in report["seconds"].items()
    ]
    if model := report.get("modelled_trainium"):
        lines += ["", *model_lines(model)]
    return "\n".join(lines)


def model_lines(model: dict[str, Any]) -> list[str]:
    return [
        f"Modelled Trainium time, not measured: {model['seconds'] * 1e3:.3f} ms on {model['target']} "
        f"(lnc={model['lnc']}) in {model['launches']} launches.",
        f"It leaves out the transfers: {format_bytes(model['to_device_bytes'])} to the device and "
        f"{format_bytes(model['from_device_bytes'])} back.",
    ]


def _names(basis: Any) -> str | dict[str, str]:
    """A fitting basis by name: one for each element, unless they all agree."""
    names = {}
    for symbol, name in sorted(basis.items()) if isinstance(basis, dict) else [("", basis)]:
        # The command takes only names, so any shells were generated for want of a set.
        names[symbol] = name if isinstance(name, str) else "even-tempered"
    return names if len(set(names.values())) > 1 else next(iter(names.values()))


def _in_words(names: str | dict[str, str]) -> str:
    return (
        names
        if isinstance(names, str)
        else ", ".join(f"{name} on {symbol}" for symbol, name in names.items())
    )


def _by_spin(count: int | tuple[int, int]) -> str:
    return "{} alpha and {} beta".format(*count) if isinstance(count, tuple) else str(count)
