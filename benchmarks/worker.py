"""One benchmark's process: load its libraries in the right order, run it, and say what it ran on."""

import sys
from contextlib import redirect_stdout
from importlib import import_module

from benchmarks import harness, settings
from benchmarks.catalogue import HOST


def main(name: str, *flags: str) -> None:
    libraries = HOST.get(name, ())
    if "--plots" in flags:
        harness.plot_folder = harness.ROOT / "docs" / "plots"
    # What a library prints is no part of the page, and PySCF takes its stream as it loads.
    with redirect_stdout(sys.stderr):
        settings.load(libraries)
        text = import_module(f"benchmarks.{name}").run("--quick" in flags)
    print(text)
    if libraries:
        print(f"\n{settings.describe(libraries)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
