"""The one check that PySCF is installed."""

from importlib.util import find_spec


def require_pyscf(function: str) -> None:
    if find_spec("pyscf") is None:
        raise ModuleNotFoundError(f'{function} needs PySCF: pip install "pyscf>=2.15"', name="pyscf")
