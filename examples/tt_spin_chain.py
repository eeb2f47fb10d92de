"""Tensor-train compression of the ground state of an open spin-1/2 Heisenberg chain.

The energy of each compressed state is taken from its cores alone, by giving the train to `einsum`.
"""

import argparse

import torch
from torch import Tensor

import trntensor
from trntensor import TTResult

LANCZOS_STEPS = 80

# S1 . S2 is half the swap of the two spins, less a quarter.
IDENTITY = torch.eye(4, dtype=torch.float64).reshape(2, 2, 2, 2)
BOND = IDENTITY.transpose(0, 1) / 2 - IDENTITY / 4


def hamiltonian_times(state: Tensor) -> Tensor:
    return sum(state.transpose(site, site + 1) / 2 - state / 4 for site in range(state.ndim - 1))


def ground_state(sites: int) -> tuple[float, Tensor]:
    """The lowest energy and its state, by Lanczos iteration from the Néel state."""
    vector = torch.zeros((2,) * sites, dtype=torch.float64)
    vector[tuple(site % 2 for site in range(sites))] = 1
    basis = vector.new_zeros(LANCZOS_STEPS, 2**sites)
    projected = vector.new_zeros(LANCZOS_STEPS, LANCZOS_STEPS)
    for step in range(LANCZOS_STEPS):
        basis[step] = vector.flatten()
        known, image = basis[: step + 1], hamiltonian_times(vector).flatten()
        projected[step, : step + 1] = known @ image
        for _ in range(2):  # once leaves rounding errors that grow
            image = image - (known @ image) @ known
        if image.norm() < 1e-8:
            break
        vector = (image / image.norm()).reshape(vector.shape)
    energies, states = torch.linalg.eigh(projected[: len(known), : len(known)])
    return float(energies[0]), (states[:, 0] @ known).reshape(vector.shape)


def energy_of(train: TTResult) -> float:
    sites = list(range(train.ndim))
    total = 0.0
    for site in sites[:-1]:
        flipped = [*sites[:site], "a", "b", *sites[site + 2 :]]
        total += float(trntensor.einsum(train, sites, BOND, [site, site + 1, "a", "b"], train, flipped, []))
    return total / float(trntensor.einsum(train, sites, train, sites, []))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=16, choices=range(2, 21), metavar="2..20")
    sites = parser.parse_args(arguments).sites

    exact, state = ground_state(sites)
    print(f"{sites} sites, {state.numel()} amplitudes, ground-state energy {exact:.10f}")
    print(f"{'tol':>8}{'largest bond':>14}{'stored':>8}{'error in state':>16}{'error in energy':>17}")
    for tol in (1e-1, 1e-2, 1e-3, 1e-4):
        train = trntensor.tt_decompose(state, tol=tol)
        print(
            f"{tol:8.0e}{max(train.ranks):14}{train.stored_elements:8}{train.relative_error:16.2e}"
            f"{energy_of(train) - exact:17.2e}"
        )


if __name__ == "__main__":
    main()
