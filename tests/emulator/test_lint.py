"""The compiler's Python subset: each construct that it refuses, and the project's own kernels."""

import pkgutil
import textwrap

import pytest

from trntensor.nki import emulator, kernels

HEADER = "import math\nimport numpy as np\nimport nki.language as nl\nfrom math import sin\n"

REFUSED = [
    ("f = lambda: 1", "lambda"),
    ("y = [i for i in x]", "comprehension"),
    ("y = {'a': i for i in x}", "comprehension"),
    ("y = tuple(i for i in x)", "generator"),
    ("y = {1, 2}", "set"),
    ("y = {1: 2}", "dict key"),
    ("try:\n    pass\nfinally:\n    pass", "try"),
    ("raise x", "raise"),
    ("import nki", "import"),
    ("del x", "del"),
    ("global y", "global"),
    ("def body(i):\n    nonlocal x\nnl.fori_loop(0, 1, body)", "nonlocal"),
    ("match x:\n    case 1:\n        pass", "match"),
    ("class A(nl.NKIObject):\n    pass", "inner class"),
    ("for i in x:\n    pass\nelse:\n    pass", "else"),
    ("y = x @ x", "@"),
    ("y = max(*x)", "star"),
    ("y = dict(**x)", "star"),
    ("a, *b = x", "star"),
    ("y = x is True", "`is`"),
    ("y = (z := 1)", ":="),
    ("yield x", "yield"),
    ("with x:\n    pass", "`with`"),
    ("y = 5_000_000_000", "32 bits"),
    ("y = 1j", "complex"),
    ("y = list(range(3))", "range"),
    ("y = np.float32", "numpy"),
    ("y = math.prod(x)", "math.prod"),
    ("y = sin(1)", "math.sin"),
    ("def inner():\n    pass\ninner()", "nested function"),
    ("def inner():\n    pass\nreturn inner", "nested function"),
    *((f"y = {name}(x)", name) for name in ("enumerate", "zip", "sum", "any", "all", "sorted", "reversed")),
]


def kernel(body):
    return HEADER + "def kernel(x):\n" + textwrap.indent(body, "    ")


@pytest.mark.parametrize(("body", "reason"), REFUSED)
def test_refused(body, reason):
    (problem,) = emulator.lint(kernel(body), "k.py")
    assert reason in problem and problem.startswith("k.py:")
    with pytest.raises(emulator.KernelError, match="outside the subset"):
        emulator.load_source("k", kernel(body))


@pytest.mark.parametrize(
    "source",
    ["def f(*a): pass", "def f(**k): pass", "def f(*, k): pass", "class A: pass", "class A(dict): pass"],
)
def test_refused_definitions(source):
    assert len(emulator.lint(source)) == 1


def test_the_subset_passes():
    body = """
rows, columns = x.shape
sum = 0  # a local may shadow a refused built-in
sizes: list[np.ndarray] = []
for i in range(math.ceil(rows / 128)):
    if x is None or i in (1, 2) or not isinstance(i, int):
        continue
    sum += min(i, 3) if i else {"a": 1}["a"]
def body(i):
    print(f"{sum}")
with nl.no_reorder():
    nl.fori_loop(0, 4, body_fun=body)
assert sum, "none"
"""
    assert emulator.lint(kernel(body)) == []


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(kernels.__path__)])
def test_the_projects_kernels_keep_to_it(name):
    module = emulator.load(f"{kernels.__name__}.{name}")
    functions = [item for item in vars(module).values() if hasattr(getattr(item, "func", item), "__code__")]
    own = [item for item in functions if item.__module__ == module.__name__]
    assert own and [problem for item in own for problem in emulator.lint(item)] == []
