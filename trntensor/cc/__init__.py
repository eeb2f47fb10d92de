"""Density-fitted coupled cluster for closed shells, from integrals in the orbital basis."""
