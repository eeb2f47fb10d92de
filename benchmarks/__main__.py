"""Run benchmarks, each in a process of its own, and write their figures into the docs.

A benchmark is a module whose `run(quick)` returns Markdown. One page of docs/ holds a marked block for each.
"""

import argparse
import re
from importlib import import_module
from pathlib import Path

from benchmarks.harness import ROOT, in_fresh_process


def blocks() -> dict[str, Path]:
    """Return the page that holds each benchmark's figures."""
    pages = sorted((ROOT / "docs").glob("*.md"))
    return {name: page for page in pages for name in re.findall(r"<!-- begin (\w+) -->", page.read_text())}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the scripts run")
    parser.add_argument("--print", action="store_true", help="print the figures and leave the docs alone")
    options = parser.parse_args()
    pages = blocks()
    for name in options.names or pages:
        if options.quick or options.print:
            print(import_module(f"benchmarks.{name}").run(options.quick))
            continue
        if name not in pages:
            parser.error(f"no page has a block for {name}: choose from {', '.join(pages)}")
        figures = in_fresh_process("benchmarks", name, "--print")
        print(figures, flush=True)
        head, begin, rest = pages[name].read_text().partition(f"<!-- begin {name} -->\n")
        _, end, tail = rest.partition(f"<!-- end {name} -->")
        pages[name].write_text(head + begin + figures + end + tail)


if __name__ == "__main__":
    main()
