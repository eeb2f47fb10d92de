"""What other libraries are told about trntensor, whichever of the two is imported first."""

from importlib import import_module
from types import ModuleType
from typing import Any

from trntensor.imports import when_imported
from trntensor.saved import allow_loading

_NAMESPACE = "trntensor.interop.namespace"
# autoray has defaults of its own for these, and would never look for them in the namespace.
_COMPOSED = ("astype", "get_dtype_name", "to_numpy")


def _tell_opt_einsum(opt_einsum: ModuleType) -> None:
    """It has no public table of backends. Without this one, it takes the package's own functions."""
    getattr(opt_einsum.backends.dispatch, "_aliases", {})["trntensor"] = _NAMESPACE


def _tell_autoray(autoray: ModuleType) -> None:
    def delegated(name: str) -> Any:
        return lambda *args, **options: import_module(_NAMESPACE).Delegated(name)(*args, **options)

    registry = autoray.autoray
    if not hasattr(registry, "register_module_alias"):  # an old autoray takes the package's own functions
        return
    registry.register_module_alias("trntensor", _NAMESPACE)
    for name in _COMPOSED:
        registry.register_function("trntensor", name, delegated(name))


def register() -> None:
    when_imported({"torch": allow_loading, "opt_einsum": _tell_opt_einsum, "autoray": _tell_autoray})
