"""The machine and the versions behind the measured figures."""

import platform
from importlib import metadata
from pathlib import Path

import threadpoolctl
import torch

from benchmarks.harness import table

PACKAGES = ("torch", "numpy", "pyscf", "pytblis", "tensorly", "cotengra")


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def run(quick: bool) -> str:
    installed = {each.name: each.version for each in metadata.distributions()}
    kernels = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    rows = [
        ("Processor", f"{processor()}, {torch.backends.cpu.get_cpu_capability()}"),
        ("Threads", torch.get_num_threads()),
        ("torch's BLAS", "MKL" if torch.backends.mkl.is_available() else "not MKL"),
        ("NumPy's OpenBLAS kernels", ", ".join(sorted(kernels)) or "none"),
        ("Versions", ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)),
    ]
    return table(("Measured on", ""), rows)
