"""The bridge to PySCF. Importing it does not need PySCF; calling it does."""

from trntensor.pyscf.acceleration import accelerate
from trntensor.pyscf.ccsd import CCSDResult, dfccsd
from trntensor.pyscf.mp2 import dfmp2
from trntensor.pyscf.patch import EinsumStats, patch_einsum
from trntensor.pyscf.result import MP2Result

__all__ = ["CCSDResult", "EinsumStats", "MP2Result", "accelerate", "dfccsd", "dfmp2", "patch_einsum"]
