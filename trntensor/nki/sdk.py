"""What this machine has of AWS's Neuron SDK and chips, found without starting a runtime."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

HAS_NKI: bool  # whether AWS's real `nki` and its compiler are installed; worked out on first use

DEV = Path("/dev")
SYSFS = Path("/sys/devices/virtual/neuron_device")

# PyPI holds a placeholder under each name, whose version is below the first real one.
_FIRST_REAL = {"nki": (0, 1), "neuronx-cc": (2,), "torch-neuronx": (1, 1)}
_FLOORS = {"nki": (0, 6), "neuronx-cc": (2,), "torch-neuronx": (2, 9)}


@dataclass(frozen=True)
class Package:
    """One distribution of the SDK."""

    name: str
    version: str | None
    problem: str | None  # why it cannot be used, as a clause that begins with its name


@dataclass(frozen=True)
class Chip:
    """The Neuron devices of this machine."""

    count: int
    target: str | None  # "trn1", "trn2" or "trn3"; None if the driver does not say
    lnc: int  # physical cores in a logical core


@cache
def package(name: str) -> Package:
    """Look at an installed distribution's metadata, importing nothing."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Package(name, None, f"{name} is not installed")
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    problem = None
    if release < _FIRST_REAL.get(name, ()):
        problem = f"{name} {version} is PyPI's placeholder, not AWS's package"
    elif release < _FLOORS.get(name, ()):
        problem = f"{name} {version} is older than {'.'.join(map(str, _FLOORS[name]))}"
    return Package(name, version, problem)


@cache
def compiler_problems() -> tuple[str, ...]:
    """Say why kernels cannot be compiled or simulated with AWS's tools; nothing if they can."""
    problems = tuple(filter(None, (package("nki").problem, package("neuronx-cc").problem)))
    if problems:
        return problems
    try:
        import_module("nki")
    except (ImportError, OSError) as error:
        return (f"nki {package('nki').version} fails to import ({error})",)
    return ()


@cache
def chip() -> Chip | None:
    """Describe the chips that the driver shows, or return None if there is none."""
    nodes = sorted(node.name for node in DEV.glob("neuron[0-9]*"))
    if not nodes:
        return None
    return Chip(len(nodes), None, 1)


def missing() -> tuple[str, ...]:
    """Say what backend "nki" lacks on this machine; nothing if it can run."""
    problems = [*compiler_problems(), *filter(None, [package("torch-neuronx").problem])]
    lacks = [f"the Neuron SDK is missing ({', '.join(problems)})"] if problems else []
    if chip() is None:
        lacks.append(f"no Trainium chip was found (there is no {DEV}/neuron*)")
    return tuple(lacks)


def __getattr__(name: str) -> bool:
    if name == "HAS_NKI":
        return not compiler_problems()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
