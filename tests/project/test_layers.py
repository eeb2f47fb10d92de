"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import trntensor

PACKAGE = Path(trntensor.__file__).parent
LAYERS = [
    "errors imports progress registration released saved torch_internals",
    "ir",
    "plan",
    "structure",
    "runtime",
    "engine",
    "backends",
    "nki",
    "formats",
    "interpreter",
    "compiler",
    "contract",
    "chemistry decompose",
    "fusion",
    "cc",
    "pyscf doctor interop",
    "cli",
    "__main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            module = ".".join(filter(None, (*parents, node.module)))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_no_layer_imports_a_higher_one():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imported(path)):
            if top == "trntensor":
                # The package's own names are for the applications.
                height = HEIGHT.get(rest[0], HEIGHT["pyscf"]) if rest else HEIGHT["pyscf"]
                assert height <= HEIGHT[own], f"{path} imports {'.'.join((top, *rest))}"


def test_planning_imports_neither_torch_nor_nki():
    paths = (path for package in ("ir", "plan") for path in (PACKAGE / package).glob("[a-z]*.py"))
    modules = ", ".join(f"trntensor.{path.parent.name}.{path.stem}" for path in paths)
    check = f"import sys, {modules}; assert not {{'torch', 'nki', 'trntensor.nki'}} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_every_public_name_loads():
    assert all(hasattr(trntensor, name) for name in dir(trntensor))
