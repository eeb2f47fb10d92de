"""Keeping float32 products in float32 when torch has been told to run them in TF32 or bfloat16.

"kahan" and "dd" need no guard: they multiply in float64, which neither these settings nor autocast touch.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SWITCHES: tuple[Any, ...] = (torch.backends.mkldnn.matmul, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
_FULL = ("none", "ieee")
_read = torch._C._get_fp32_precision_getter

# The settings belong to the process, so the first thread in changes them and the last one out restores them.
_lock = threading.Lock()
_inside = 0
_saved: list[tuple[Any, str]] = []


def float32_is_narrowed() -> bool:
    """Whether torch may narrow a float32 product now, or once another thread leaves `true_float32`."""
    return _read("mkldnn", "matmul") not in _FULL or _read("cuda", "matmul") not in _FULL or bool(_saved)


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch TF32 and bfloat16 off for float32 products, on the CPU and CUDA, until the block ends."""
    global _inside
    with _lock:
        _inside += 1
        for switch in _SWITCHES:
            if (setting := switch.fp32_precision) not in _FULL:
                # "none" inherits. A setting that was only inherited must go on following its parent.
                _saved.append((switch, setting))
                switch.fp32_precision = "none"
                if switch.fp32_precision == setting:
                    _saved[-1] = (switch, "none")
                switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            while _saved and not _inside:
                switch, setting = _saved[-1]
                switch.fp32_precision = setting
                _saved.pop()
