"""Run benchmarks, each in a process of its own, and write their figures into docs/benchmarks.md.

A benchmark is a module whose `run(quick)` returns Markdown. The page holds a marked block for each.
"""

import argparse
import re
from importlib import import_module

from benchmarks.harness import ROOT, in_fresh_process

PAGE = ROOT / "docs" / "benchmarks.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run (default: all on the page)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the scripts run")
    parser.add_argument("--print", action="store_true", help="print the figures and leave the page alone")
    options = parser.parse_args()
    for name in options.names or re.findall(r"<!-- begin (\w+) -->", PAGE.read_text()):
        if options.quick or options.print:
            print(import_module(f"benchmarks.{name}").run(options.quick))
            continue
        figures = in_fresh_process("benchmarks", name, "--print")
        print(figures, flush=True)
        head, begin, rest = PAGE.read_text().partition(f"<!-- begin {name} -->\n")
        _, end, tail = rest.partition(f"<!-- end {name} -->")
        if not end:
            parser.error(f"{PAGE.name} has no block for {name}")
        PAGE.write_text(head + begin + figures + end + tail)


if __name__ == "__main__":
    main()
