"""A Trainium-first einsum planner with fused kernels.

Names load on first use, so that planning, and the command's checks of its input, do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "errors": ("BackendError", "EinsumError", "MemoryLimitError"),
    "contract.einsum": ("einsum",),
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
    "runtime.residency": ("from_device", "from_xla", "to_device", "to_xla"),
    "fusion": ("CaptureError", "capture"),
    "chemistry.transform": ("ao_to_mo_transform",),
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("nki", "pyscf"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "nki", "pyscf"]
