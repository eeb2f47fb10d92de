"""`patch_einsum`: PySCF's own contractions, run by trntensor."""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from trntensor.errors import EinsumError
from trntensor.imports import ImportWatcher
from trntensor.ir.ops import PRECISIONS
from trntensor.plan.tolerance import read_tolerance
from trntensor.pyscf.adapter import Calls, contract
from trntensor.pyscf.require import require_pyscf


@dataclass
class EinsumStats:
    """What went through trntensor inside one `patch_einsum` block, from any thread."""

    calls: int = 0


@dataclass(eq=False)
class _Block:
    calls: Calls
    stats: EinsumStats
    thread: int
    context: contextvars.Context  # holds the backend and the profile, which PySCF's threads do not inherit


# The modules whose large contractions include calls of `numpy.einsum`.
_NUMPY_CALLERS = ("pyscf.cc.", "pyscf.adc.", "pyscf.grad.ccsd.", "pyscf.grad.uccsd.")

_lock = threading.RLock()
_blocks: list[_Block] = []  # those that are open, the newest last
_swaps: list[tuple[Any, Any]] = []  # (PySCF's function, its stand-in)


@contextmanager
def patch_einsum(*, precision: str = "fast", tolerance: float | None = None) -> Iterator[EinsumStats]:
    """Inside the block, send `lib.einsum`, its aliases, and CC's and ADC's `numpy.einsum` through trntensor.

    The patch is for the whole process, since PySCF contracts in threads of its own. Blocks may nest and
    overlap; when the last one ends, however it ends, everything is put back.
    """
    require_pyscf("patch_einsum")
    if precision not in PRECISIONS:
        raise EinsumError(f"patch_einsum: precision must be 'fast', 'kahan' or 'dd', not {precision!r}")
    accuracy = {"precision": precision, "tolerance": read_tolerance(tolerance, precision)}
    block = _Block(Calls(accuracy), EinsumStats(), threading.get_ident(), contextvars.copy_context())
    try:
        with _lock:
            _blocks.append(block)
            if len(_blocks) == 1:
                _install()
        yield block.stats
    finally:
        with _lock:
            _blocks.remove(block)
            if not _blocks:
                _restore()


def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*arguments: Any, **options: Any) -> Any:
        thread, block = threading.get_ident(), None
        with _lock:
            for each in _blocks:  # the newest of this thread's, or else the newest
                each.stats.calls += 1
                if block is None or each.thread == thread or block.thread != thread:
                    block = each
        if block is None:  # someone kept a reference
            return original(*arguments, **options)
        if block.thread == thread:
            block.context = contextvars.copy_context()
        return block.context.copy().run(contract, arguments, options, block.calls)

    patched.__wrapped__ = original  # type: ignore[attr-defined]
    return patched


class _NumPy(ModuleType):
    """NumPy as those modules see it. The real one must keep its einsum, on which `lib.direct_sum` relies."""

    einsum = staticmethod(_stand_in(np.einsum))

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(np, name))


_NUMPY = _NumPy("numpy")


def _calls_numpy(name: str) -> bool:
    return f"{name}.".startswith(_NUMPY_CALLERS)


def _patch_late(module: ModuleType) -> None:
    """For the modules that are first imported inside a block, such as `pyscf.cc.ccsd_t_slow`."""
    with _lock:
        if _blocks:
            _patch(module.__name__, module)


_LATE_IMPORTS = ImportWatcher(_calls_numpy, _patch_late)


def _install() -> None:
    from pyscf import lib

    _swaps[:] = [(lib.einsum, _stand_in(lib.einsum))]
    if lib.numpy_helper.einsum is not lib.einsum:
        _swaps.append((lib.numpy_helper.einsum, _stand_in(lib.numpy_helper.einsum)))
    for name, module in _pyscf_modules():
        _patch(name, module)
    sys.meta_path.insert(0, _LATE_IMPORTS)


def _patch(name: str, module: ModuleType) -> None:
    numpy_swaps = [(np, _NUMPY), (np.einsum, _NUMPY.einsum)] if _calls_numpy(name) else []
    _replace(module, [*_swaps, *numpy_swaps])


def _restore() -> None:
    """Look afresh, since a module imported inside the block has taken a stand-in as its alias."""
    if _LATE_IMPORTS in sys.meta_path:
        sys.meta_path.remove(_LATE_IMPORTS)
    swaps = [*_swaps, (np, _NUMPY), (np.einsum, _NUMPY.einsum)]
    for _, module in _pyscf_modules():
        _replace(module, [(new, old) for old, new in swaps])
    _swaps.clear()


def _replace(module: ModuleType, swaps: list[tuple[Any, Any]]) -> None:
    replacements = {id(old): new for old, new in swaps}
    names = vars(module)
    if replacements.keys().isdisjoint(map(id, list(names.values()))):  # as most of some hundreds are
        return
    names.update(
        {name: replacements[id(value)] for name, value in list(names.items()) if id(value) in replacements}
    )


def _pyscf_modules() -> list[tuple[str, ModuleType]]:
    modules = sys.modules.copy().items()
    return [(name, module) for name, module in modules if name.startswith("pyscf.") and module is not None]
