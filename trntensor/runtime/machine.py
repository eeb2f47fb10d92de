"""What the compiler assumes of the host, as one value."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from trntensor.plan.cache import forget_executables


@dataclass(frozen=True)
class Host:
    cache_bytes: int = 2**19  # a value up to this size stays in cache as it is
    max_tile_bytes: int = 2**23  # a larger tile is paid for as if it were far slower than it is
    call_seconds: float = 5e-6  # of one torch operation
    product_call_seconds: float = 20e-6
    run_bytes: int = 512  # each start of a contiguous run in main memory costs as much as this many bytes
    pair_rows: int = 2560  # a tile of MP2 amplitudes is one GEMM of about this many rows and columns
    stream_bytes: int = 2**28  # the limit under which work is streamed when none is given
    unchecked_bytes: int = 2**25  # a call that allocates less does not ask how much memory is free
    compile_scale: float = 1.0  # of the modelled time of AWS's compiler, as "auto" counts it
    free_bytes: int | None = None  # in place of asking the OS


_host = ContextVar("trntensor_host", default=Host())  # noqa: B039  (it is frozen)
host = _host.get

# A product that one thread finishes sooner stays on it. Set where another library's threads are at work.
least_threaded_seconds = ContextVar("trntensor_least_threaded_seconds", default=0.0)


@contextmanager
def assume_host(**changes: Any) -> Iterator[None]:
    """Compile for another host inside the block. Small sizes give small inputs large ones' paths."""
    token = _host.set(replace(host(), **changes))
    forget_executables()
    try:
        yield
    finally:
        _host.reset(token)
        forget_executables()
