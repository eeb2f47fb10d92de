"""For the libraries that take no `backend=`: their einsum is replaced inside a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from trntensor.contract.arguments import Options
from trntensor.interop.namespace import einsum
from trntensor.runtime.dtypes import read_dtype


@contextmanager
def patch_ebcc(**options: Any) -> Iterator[None]:
    """Inside the block, run ebcc's pairwise contractions with these options of einsum's, in every thread."""
    _check(**options)
    module = import_module("ebcc.util.einsumfunc")

    def contract(subscripts: str, a: Any, b: Any, alpha: Any = 1, beta: Any = 0, out: Any = None) -> Any:
        result = einsum(subscripts, a, b, alpha=alpha, **options)
        return result if out is None else result + beta * out  # ebcc reads `out`, and returns a new array

    with patch.multiple(module, CONTRACTION_METHOD="backend", _contract_backend=contract):
        yield


@contextmanager
def patch_tensorly(**options: Any) -> Iterator[None]:
    """Inside the block, run TensorLy's tensor algebra with these options of einsum's.

    It holds for TensorLy's current backend, which must be "numpy" or "pytorch".
    """
    _check(**options)
    tensorly, tenalg = import_module("tensorly"), import_module("tensorly.tenalg")
    if (name := tensorly.get_backend()) not in ("numpy", "pytorch"):
        raise ValueError(f"patch_tensorly needs TensorLy's backend 'numpy' or 'pytorch', not {name!r}")
    ours = staticmethod(lambda *arguments: einsum(*arguments, **options))
    before = tenalg.get_backend()
    with patch.object(type(tensorly.backend.current_backend()), "einsum", ours):
        tenalg.set_backend("einsum")
        try:
            yield
        finally:
            tenalg.set_backend(before)


def _check(dtype: Any = None, **options: Any) -> None:
    """Refuse a bad option here, and not from deep inside the other library."""
    Options.read(**options)
    if dtype is not None:
        read_dtype(dtype)
