"""CP of a molecule's density-fitted integrals, in the manner of tensor hypercontraction.

With B[i, a, P] = sum over r of w[r] X[i, r] Y[a, r] W[P, r], the integrals fall apart into matrices:
(ia|jb) = sum over r and s of X[i, r] Y[a, r] Z[r, s] X[j, s] Y[b, s], where Z = w Wᵀ W w.
"""

import argparse

import numpy as np
from fitted_integrals import add_molecule_options, fitted_integrals

import trntensor


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_molecule_options(parser)
    parser.add_argument(
        "--ranks", type=int, nargs="+", help="default: 0.5, 1 and 2 times the fitting functions"
    )
    parser.add_argument("--sweeps", type=int, default=200)
    options = parser.parse_args(arguments)

    b, eps_occ, eps_vir = fitted_integrals(options.file, options.basis)
    exact = float(trntensor.mp2_energy(b, eps_occ, eps_vir))
    gaps = eps_occ[:, None] - eps_vir
    denominators = gaps[:, :, None, None] + gaps
    print(f"B has shape {b.shape}, and the MP2 correlation energy is {exact:.8f} hartree")
    print(f"{'rank':>6}{'sweeps':>8}{'storage':>10}{'error in B':>12}{'MP2 error, hartree':>20}")
    for rank in options.ranks or [b.shape[2] * halves // 2 for halves in (1, 2, 4)]:
        (x, y, w), weights = cp = trntensor.cp_decompose(b, rank, options.sweeps, seed=0)
        z = trntensor.einsum("r,Pr,Ps,s->rs", weights, w, w, weights)
        integrals = trntensor.einsum("ir,ar,rs,js,bs->iajb", x, y, z, x, y)
        energy = np.sum(integrals * (2 * integrals - integrals.swapaxes(1, 3)) / denominators)
        storage = cp.stored_elements / b.size
        print(f"{rank:6}{cp.iterations:8}{storage:10.1%}{cp.relative_error:12.2e}{energy - exact:20.2e}")


if __name__ == "__main__":
    main()
