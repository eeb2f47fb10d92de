"""The bridge to PySCF. Importing it does not need PySCF; calling it does."""

from trntensor.pyscf.mp2 import dfmp2
from trntensor.pyscf.patch import EinsumStats, patch_einsum
from trntensor.pyscf.result import MP2Result

__all__ = ["EinsumStats", "MP2Result", "dfmp2", "patch_einsum"]
