"""Trainium: the chips' facts, the kernels, their launch, and the emulator that proves and profiles them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_MODULE_OF = {
    "HAS_NKI": "sdk",
    "get_backend": "backend",
    "profile": "profiling",
    "set_backend": "backend",
    "use_backend": "backend",
}

__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from trntensor.nki.backend import get_backend as get_backend
    from trntensor.nki.backend import set_backend as set_backend
    from trntensor.nki.backend import use_backend as use_backend
    from trntensor.nki.profiling import profile as profile
    from trntensor.nki.sdk import HAS_NKI as HAS_NKI
else:

    def __getattr__(name: str) -> Any:
        """Load these on first use: selecting a backend should not wait for the emulator."""
        if name in ("emulator", "transform", "pair_energy"):
            return import_module(f"{__name__}.{name}")
        if name in _MODULE_OF:
            return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
