"""What tells one correlated method's command from another's."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Correlated(NamedTuple):
    result: Any  # has auxbasis, naux, nocc, nvir, frozen and seconds
    figures: dict[str, Any]  # the method's own keys of the record, with e_scf, e_corr and e_tot


@dataclass(frozen=True)
class Method:
    name: str  # of the total energy, as in "MP2" or "CCSD(T)"
    energies: dict[str, str]  # the table's label for each key of the record
    correlate: Callable[[Any, argparse.Namespace], Correlated]  # from the mean field
    is_closed_shell: bool = False
