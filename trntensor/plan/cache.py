"""The plan cache: bounded, safe across threads, and with a lock-free shortcut for repeated calls."""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

from trntensor.errors import EinsumError
from trntensor.plan.build import build_tree
from trntensor.plan.cuts import Unroll, cuts_by_hand
from trntensor.plan.parse import Subscripts, parse, quote
from trntensor.plan.paths import Optimize, find_path
from trntensor.plan.records import Program, Shape
from trntensor.plan.sandwich import find_sandwich
from trntensor.plan.schedule import Footprint, Schedule
from trntensor.plan.slicing import slice_to_fit

MAXSIZE = 1024
_MAX_BOUND = 32  # values that one entry keeps for dtypes, layouts and backends

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """Everything that a plan is cached on."""

    subscripts: Subscripts
    shapes: tuple[Shape, ...]
    precision: str = "fast"
    optimize: Optimize = "auto"
    limit_bytes: int | None = None
    unroll: Unroll = ()
    ranks: int = 1


class Entry:
    """A planned request, and what has since been bound to it for each dtype, layout and backend."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.equation = parse(request.subscripts, request.shapes)
        try:
            self.cuts = cuts_by_hand(self.equation, request.unroll)
            self.path = find_path(self.equation, request.optimize)
        except EinsumError as error:
            raise EinsumError(f"{quote(request.subscripts)}: {error}") from None
        self.is_searched = request.optimize in ("auto", "greedy", "optimal")
        is_fused = self.is_searched and request.precision == "fast"
        self.sandwich = find_sandwich(self.equation) if is_fused else None
        self.used = 0  # the clock at its last use
        self.shortcuts: list[Hashable] = []
        self._bound: dict[Hashable, Any] = {}

    @cached_property
    def program(self) -> Program:
        """The steps, unsliced, with no thought for layout."""
        return build_tree(self.equation, self.path).program(self.equation.extents, self.equation.labels)

    def bound(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self._bound.get(key)
        if found is None:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            found = self._bound.setdefault(key, make())
        return found

    def schedule(self, footprint: Footprint, limit_bytes: int | None) -> Schedule:
        def make() -> Schedule:
            tree = build_tree(self.equation, self.path)
            if 0 in self.equation.extents:
                return Schedule(self.equation, self.path, tree, footprint)
            whole = Schedule(self.equation, self.path, tree, footprint, (), self.request.ranks)
            try:
                return slice_to_fit(whole.cut(self.cuts), limit_bytes, self.is_searched)
            except EinsumError as error:
                raise type(error)(f"{quote(self.request.subscripts)}: {error}") from None

        return self.bound((footprint, limit_bytes), make)


_lock = threading.Lock()
_entries: dict[Request, Entry] = {}
# Every look-up takes a tick. Hits are the ticks not otherwise accounted for, so a hit needs no lock.
clock = count()
_other_ticks = 0
_misses = 0
# Calls that need no more thought, by a key that the caller makes. Whoever takes one sets `entry.used`.
shortcuts: dict[Hashable, tuple[Entry, Callable[..., Any]]] = {}


def look_up(request: Request) -> Entry:
    global _misses, _other_ticks
    entry = _entries.get(request)
    if entry is None:
        made = Entry(request)  # outside the lock: a search may be slow, or call back
        with _lock:
            entry = _entries.setdefault(request, made)
            entry.used = next(clock)
            if entry is made:
                _misses += 1
                _other_ticks += 1
            if len(_entries) > MAXSIZE:
                _drop_shortcuts(_entries.pop(min(_entries.values(), key=lambda each: each.used).request))
    else:
        entry.used = next(clock)
    return entry


def add_shortcut(key: Hashable, entry: Entry, call: Callable[..., Any]) -> None:
    with _lock:
        if _entries.get(entry.request) is entry:
            if len(entry.shortcuts) >= _MAX_BOUND:
                _drop_shortcuts(entry)
            entry.shortcuts.append(key)
            shortcuts[key] = entry, call


def _drop_shortcuts(entry: Entry) -> None:
    while entry.shortcuts:
        shortcuts.pop(entry.shortcuts.pop(), None)


def clear_plan_cache() -> None:
    """Forget every plan, and restart the counts."""
    global _misses, _other_ticks
    with _lock:
        _entries.clear()
        shortcuts.clear()
        _misses, _other_ticks = 0, next(clock) + 1


def plan_cache_info() -> dict[str, int]:
    """Return the plans held, the hits and misses since the last clearing, and the most plans ever held."""
    global _other_ticks
    with _lock:
        hits = next(clock) - _other_ticks
        _other_ticks += 1
        return {"size": len(_entries), "hits": hits, "misses": _misses, "maxsize": MAXSIZE}


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
