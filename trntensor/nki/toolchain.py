"""Handing kernels to AWS's own tools: as functions for its compiler, or to run in its simulator."""

import hashlib
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trntensor.errors import BackendError
from trntensor.nki import sdk
from trntensor.nki.launch import Kernel
from trntensor.nki.targets import Target

_lock = threading.RLock()


@lru_cache(maxsize=256)
def load(kernel: Kernel) -> Any:
    """Return a kernel as the real `nki.jit` wraps it."""
    if problems := sdk.compiler_problems():
        raise BackendError(f"kernel {kernel.name} needs the Neuron SDK: {', '.join(problems)}")
    module = (
        importlib.import_module(kernel.module) if kernel.source is None else _import_source(kernel.source)
    )
    return getattr(module, kernel.name)


def simulate(kernel: Kernel, args: Sequence[Any], target: Target, lnc: int) -> Any:
    """Run a kernel on CPU tensors under `nki.simulate`, which needs the SDK but no chip."""
    function = load(kernel)
    import nki

    # The simulator takes its chip from the environment alone, and would otherwise assume trn3.
    settings = {sdk.TARGET_VARIABLE: target.name, sdk.LNC_VARIABLE: str(lnc)}
    with _lock:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            return nki.simulate(function[lnc])(*args)
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)


def _import_source(source: str) -> ModuleType:
    # NKI's parser reads a kernel back from its file. Its caches go by name, so the name follows the text.
    name = f"trntensor_kernel_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in sys.modules:
            path = Path(_folder().name, f"{name}.py")
            path.write_text(source, encoding="utf-8")
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trntensor-kernels-")
