"""The compiler's Python subset: each construct that it refuses, and the project's own kernels."""

import gc
import linecache
import pkgutil
import textwrap

import pytest
import torch

import trntensor
from trntensor.nki import emulator, kernels, targets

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
    ("for a, b in x:\n    pass", "loop target"),
    ("for [a] in x:\n    pass", "loop target"),
    ("for x.a in x:\n    pass", "loop target"),
    ("def body(i):\n    for a, b in x:\n        pass\nnl.fori_loop(0, 1, body)", "loop target"),
    ("d = {'a': 1}\nfor key in d:\n    pass", "loop over a dict"),
    ("[a, b] = x", "into a list"),
    ("(a, b), c = x", "plain names"),
    ("x[0], x[1] = x[1], x[0]", "plain names"),
    ("x.a, x.b = 1, 2", "plain names"),
    ("x[0] = x[1] = 2", "several elements"),
    ("y = 0 < x in (1, 2)", "chain"),
    ("with nl.no_reorder() as y:\n    pass", "binds a name"),
    ("x.insert(0, 1)", "list.insert"),
    ("x.parts[0].sort()", "list.sort"),
    ("x.pop(0)", "list.pop"),
    ("y = [1]\ny.pop(x)", "list.pop"),
    ("y = [1]\ny.count(1)", "list.count"),
    ("x.update(x)", "dict.update"),
    ("x.popitem()", "dict.popitem"),
    ("y = x[::-1]", "negative step"),
    ("x[-1] = 0", "negative index"),
    ("x[0:2] = [1, 2]", "to a slice"),
    ("y = [1]\ny[:] += x", "to a slice"),
    ("y = x[1:]\ny[0] = 1", "changing a slice"),
    ("y, z = x[1:], 0\nw = y\nw.append(1)", "changing a slice"),
    ("y = [1]\nfor i in x:\n    y.append(i)\n    y = y[1:]", "changing a slice"),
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
for pair in sizes[1:]:
    a, b = pair
rest = sizes[1:]
rest = list(rest)
rest[0] = a = rest.pop()
joined = sizes[:1] + sizes[2:]
joined.append({"a": 1}.pop("a"))
tile = nl.ndarray((4, 4))
tile[0:2] = 0
x[...] = 1
"""
    assert emulator.lint(kernel(body)) == []


@pytest.mark.parametrize(
    "source",
    [
        "def head(x):\n    return {}\ndef kernel(x):\n    x = head(x)\n    x[0] = 1",
        "def put(n, y):\n    y[n] = 1\ndef via(y):\n    put(0, y=y)\ndef kernel(x):\n    via({})",
    ],
    ids=["returned", "passed"],
)
def test_a_slice_is_followed_through_calls(source, tmp_path):
    for number, (value, count) in enumerate([("list(x[0:2])", 0), ("x[0:2]", 1)]):
        path, scope = tmp_path / f"k{number}.py", {"__name__": "k"}
        path.write_text(text := source.format(value))
        exec(compile(text, path, "exec"), scope)
        assert len(emulator.lint(text)) == len(emulator.lint(scope["kernel"])) == count


def test_a_class_may_have_a_method_named_as_a_lists():
    source = "class Queue(nl.NKIObject):\n    def insert(self, y):\n        pass\n"
    assert emulator.lint(kernel("x.insert(1)") + "\n" + source) == []


def test_generated_kernels_are_linted_and_their_hazards_are_errors(monkeypatch):
    sources, load_source = [], emulator.load_source
    monkeypatch.setattr(emulator, "load_source", lambda *args: sources.append(args[1]) or load_source(*args))
    a, b = torch.randn(37, 301), torch.randn(301, 43)
    with trntensor.use_backend("emulator"):
        found = trntensor.capture(lambda a, b: (a @ b / 9).tanh().sum(0))(a, b)
    torch.testing.assert_close(found, (a @ b / 9).tanh().sum(0), atol=1e-4, rtol=0)
    assert sources and all(emulator.lint(source) == [] for source in sources)

    body = """
import nki.isa as nisa
import nki.language as nl
def kernel(x):
    x_sbuf, sums_psum = nl.load(x), nl.ndarray((4, 2, 4), dtype=nl.float32, buffer=nl.psum)
    for part in range(2):
        nisa.nc_matmul(sums_psum[:, part, :], x_sbuf, x_sbuf, accumulate=False)
    return x
"""
    with pytest.raises(emulator.KernelError, match="several accumulation groups"):
        emulator.run(load_source("k", body).kernel, [torch.ones(4, 4)], targets.resolve("trn2")[0], 1, False)


def test_the_lines_of_a_generated_kernel_go_with_it():
    gc.freeze()  # so that the collections below walk only what this test makes
    function = emulator.load_source("brief", kernel("return x")).kernel
    gc.collect()
    assert linecache.getlines("<kernel brief>")
    del function
    gc.collect()
    assert not linecache.getlines("<kernel brief>")


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(kernels.__path__)])
def test_the_projects_kernels_keep_to_it(name):
    module = emulator.load(f"{kernels.__name__}.{name}")
    functions = [item for item in vars(module).values() if hasattr(getattr(item, "func", item), "__code__")]
    own = [item for item in functions if item.__module__ == module.__name__]
    assert own and [problem for item in own for problem in emulator.lint(item)] == []
