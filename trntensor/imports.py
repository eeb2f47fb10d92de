"""Acting on another library as it is imported, without importing it ourselves."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(MetaPathFinder):
    """While it is in `sys.meta_path`, it calls `then(module)` once each module that `matches` has run."""

    def __init__(self, matches: Callable[[str], bool], then: Callable[[ModuleType], None]) -> None:
        self._matches, self._then = matches, then
        self._asking: set[tuple[int, str]] = set()  # another finder may ask all the finders in its turn

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not self._matches(name) or (question := (threading.get_ident(), name)) in self._asking:
            return None
        self._asking.add(question)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.discard(question)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._then)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, then: Callable[[ModuleType], None]) -> None:
        self._spec, self._then = spec, then
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._then(module)


def when_imported(actions: dict[str, Callable[[ModuleType], None]]) -> None:
    """Run each module's action: now if it has been imported, and otherwise as soon as it is."""
    sys.meta_path.insert(0, ImportWatcher(actions.__contains__, lambda found: actions[found.__name__](found)))
    for name, action in actions.items():
        if sys.modules.get(name) is not None:
            action(__import__(name))  # which waits, if another thread is still importing it
