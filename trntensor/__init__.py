"""A Trainium-first einsum planner with fused kernels.

Names load on first use, so that planning, and the command's checks of its input, do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trntensor.registration import register
from trntensor.released import forward_moved_modules

__version__ = "0.1.0"

forward_moved_modules()
register()

_EXPORTS = {
    "errors": (
        "BackendError",
        "ConvergenceError",
        "EinsumError",
        "MemoryLimitError",
        "TrntensorError",
        "XYZError",
    ),
    "formats.chip": ("RangeWarning",),
    "nki.fallback": ("FallbackWarning",),
    "nki.emulator.errors": ("KernelWarning",),
    "runtime.resident": ("is_resident",),
    "chemistry.xyz": ("read_xyz",),
    "chemistry.xyz_frames": ("read_frames",),
    "contract.einsum": ("einsum",),
    "contract.functions": ("einsum_path", "matmul", "tensordot", "transpose"),
    "contract.blocks.tensor": ("BlockTensor",),
    "structure.leg": ("Leg",),
    "contract.multi": ("multi_einsum",),
    "contract.planning": (
        "ContractionPlan",
        "clear_plan_cache",
        "estimate_flops",
        "plan_cache_info",
        "plan_contraction",
    ),
    "runtime.workspace": ("release_workspace", "workspace_info"),
    "nki.backend": ("get_backend", "set_backend", "use_backend"),
    "nki.sdk": ("HAS_NKI",),
    "contract.residency": ("from_device", "from_xla", "to_device", "to_xla"),
    "fusion": ("CaptureError", "CaptureWarning", "capture"),
    "chemistry.transform": ("ao_to_mo_transform",),
    "chemistry.jk": ("df_jk",),
    "chemistry.energy": ("mp2_energy", "mp2_pair_energies"),
    "decompose": (
        "CPResult",
        "TTResult",
        "TuckerResult",
        "cp_decompose",
        "cp_reconstruct",
        "tt_decompose",
        "tt_reconstruct",
        "tucker_decompose",
        "tucker_reconstruct",
    ),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)

if TYPE_CHECKING:
    from trntensor import interop as interop
    from trntensor import nki as nki
    from trntensor import pyscf as pyscf
    from trntensor.chemistry.energy import mp2_energy as mp2_energy
    from trntensor.chemistry.energy import mp2_pair_energies as mp2_pair_energies
    from trntensor.chemistry.jk import df_jk as df_jk
    from trntensor.chemistry.transform import ao_to_mo_transform as ao_to_mo_transform
    from trntensor.chemistry.xyz import read_xyz as read_xyz
    from trntensor.chemistry.xyz_frames import read_frames as read_frames
    from trntensor.contract.blocks.tensor import BlockTensor as BlockTensor
    from trntensor.contract.einsum import einsum as einsum
    from trntensor.contract.functions import einsum_path as einsum_path
    from trntensor.contract.functions import matmul as matmul
    from trntensor.contract.functions import tensordot as tensordot
    from trntensor.contract.functions import transpose as transpose
    from trntensor.contract.multi import multi_einsum as multi_einsum
    from trntensor.contract.planning import ContractionPlan as ContractionPlan
    from trntensor.contract.planning import clear_plan_cache as clear_plan_cache
    from trntensor.contract.planning import estimate_flops as estimate_flops
    from trntensor.contract.planning import plan_cache_info as plan_cache_info
    from trntensor.contract.planning import plan_contraction as plan_contraction
    from trntensor.contract.residency import from_device as from_device
    from trntensor.contract.residency import from_xla as from_xla
    from trntensor.contract.residency import to_device as to_device
    from trntensor.contract.residency import to_xla as to_xla
    from trntensor.decompose import CPResult as CPResult
    from trntensor.decompose import TTResult as TTResult
    from trntensor.decompose import TuckerResult as TuckerResult
    from trntensor.decompose import cp_decompose as cp_decompose
    from trntensor.decompose import cp_reconstruct as cp_reconstruct
    from trntensor.decompose import tt_decompose as tt_decompose
    from trntensor.decompose import tt_reconstruct as tt_reconstruct
    from trntensor.decompose import tucker_decompose as tucker_decompose
    from trntensor.decompose import tucker_reconstruct as tucker_reconstruct
    from trntensor.errors import BackendError as BackendError
    from trntensor.errors import ConvergenceError as ConvergenceError
    from trntensor.errors import EinsumError as EinsumError
    from trntensor.errors import MemoryLimitError as MemoryLimitError
    from trntensor.errors import TrntensorError as TrntensorError
    from trntensor.errors import XYZError as XYZError
    from trntensor.formats.chip import RangeWarning as RangeWarning
    from trntensor.fusion import CaptureError as CaptureError
    from trntensor.fusion import CaptureWarning as CaptureWarning
    from trntensor.fusion import capture as capture
    from trntensor.nki.backend import get_backend as get_backend
    from trntensor.nki.backend import set_backend as set_backend
    from trntensor.nki.backend import use_backend as use_backend
    from trntensor.nki.emulator.errors import KernelWarning as KernelWarning
    from trntensor.nki.fallback import FallbackWarning as FallbackWarning
    from trntensor.nki.sdk import HAS_NKI as HAS_NKI
    from trntensor.runtime.resident import is_resident as is_resident
    from trntensor.runtime.workspace import release_workspace as release_workspace
    from trntensor.runtime.workspace import workspace_info as workspace_info
    from trntensor.structure.leg import Leg as Leg
else:

    def __getattr__(name: str) -> Any:
        if name in ("interop", "nki", "pyscf"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "interop", "nki", "pyscf"]
