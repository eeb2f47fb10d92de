"""Tucker compression of the density-fitted integrals B, with a plot of the MP2 error against storage."""

import argparse
from pathlib import Path

from fitted_integrals import add_molecule_options, fitted_integrals
from matplotlib.figure import Figure

import trntensor

TOLERANCES = (0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.003)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_molecule_options(parser)
    parser.add_argument("--plot", type=Path, default=Path("tucker_mp2.png"), help="the image to write")
    options = parser.parse_args(arguments)

    b, eps_occ, eps_vir = fitted_integrals(options.file, options.basis)
    exact = float(trntensor.mp2_energy(b, eps_occ, eps_vir))
    print(f"B has shape {b.shape}, and the MP2 correlation energy is {exact:.8f} hartree")
    print(f"{'tol':>6}{'ranks':>16}{'storage':>10}{'error in B':>12}{'MP2 error, hartree':>20}")
    percents, errors = [], []
    for tol in TOLERANCES:
        core, (occupied, virtual, _) = tucker = trntensor.tucker_decompose(b, tol=tol, max_iter=2)
        # The energy sums over P, so an orthonormal factor on that axis drops out and need not be stored.
        compressed = trntensor.einsum("xyQ,ix,ay->iaQ", core, occupied, virtual)
        errors.append(abs(float(trntensor.mp2_energy(compressed, eps_occ, eps_vir)) - exact))
        percents.append(100 * (core.size + occupied.size + virtual.size) / b.size)
        ranks = "x".join(map(str, tucker.ranks))
        print(f"{tol:6}{ranks:>16}{percents[-1]:9.1f}%{tucker.relative_error:12.2e}{errors[-1]:20.2e}")

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(percents, errors, marker="o")
    axes.set(xlabel="storage, % of B", ylabel="MP2 error, hartree")
    axes.set_title(f"Tucker compression of B: {options.file.stem}, {options.basis}")
    axes.grid(alpha=0.3)
    figure.savefig(options.plot, dpi=90)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
