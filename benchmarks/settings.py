"""Each library's best documented setting. Only a benchmark's own process gets them, and never a test."""

import os
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import psutil

from benchmarks import kernels, processor


def environment(huge_pages: bool) -> dict[str, str]:
    """The variables for a benchmark's process: one count of threads, and no kernels forced on NumPy."""
    variables = dict(os.environ)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        variables.pop(name, None)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = variables.get("OMP_NUM_THREADS") or str(
        min(allowed, psutil.cpu_count(logical=False) or allowed)
    )
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    if widest := processor.widest_kernels():  # BLIS runs plain C on a processor that it does not know
        variables.setdefault("BLIS_ARCH_TYPE", widest[1])
    if huge_pages:
        variables["THP_MEM_ALLOC_ENABLE"] = "1"
    return variables


def load(libraries: Sequence[str]) -> None:
    """Import the libraries, and refuse to go on if one has not taken its setting."""
    for module in ("numpy", "scipy.linalg", "torch"):
        import_module(module)
    if "PySCF" in libraries:
        load_pyscf()
    if "TBLIS" in libraries and find_spec("pytblis"):
        import_module("pytblis")
        if (asked := os.environ.get("BLIS_ARCH_TYPE")) and kernels.tblis() not in (asked, None):
            raise RuntimeError(f"TBLIS runs its {kernels.tblis()} kernels, and was asked for {asked}")


def load_pyscf() -> None:
    """Each OpenBLAS reads OPENBLAS_CORETYPE as it loads, so by now only PySCF's copy can."""
    widest = processor.widest_kernels()
    if widest:
        os.environ["OPENBLAS_CORETYPE"] = widest[0]
    import_module("pyscf.lib")
    if widest:
        del os.environ["OPENBLAS_CORETYPE"]
        # A build without AVX-512 answers a request for SkylakeX with Haswell.
        if kernels.openblas("pyscf") not in (widest[0], "Haswell", None):
            raise RuntimeError(
                f"PySCF runs its {kernels.openblas('pyscf')} kernels, and was asked for {widest[0]}"
            )


def describe(libraries: Sequence[str]) -> str:
    """The line that goes under a measured table."""
    import torch

    found = {
        "torch": ("torch's MKL", kernels.mkl() and f'"{kernels.mkl()}"'),
        "NumPy": ("NumPy's OpenBLAS", kernels.openblas("numpy")),
        "PySCF": ("PySCF's OpenBLAS", kernels.openblas("pyscf")),
        "TBLIS": ("TBLIS", kernels.tblis()),
    }
    listed = "; ".join(f"{label}, {which or 'not found'}" for label, which in map(found.get, libraries))
    pages = " with `THP_MEM_ALLOC_ENABLE=1`" * (os.environ.get("THP_MEM_ALLOC_ENABLE") == "1")
    return f"Measured on {processor.name()}, {torch.get_num_threads()} thread(s){pages}. Kernels: {listed}."
