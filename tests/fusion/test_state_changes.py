"""After any change to what a function reads, a captured call gives what an eager call gives."""

import os
import sys
import types

import pytest
import torch
from torch.testing import assert_close

from trntensor import capture

pytestmark = pytest.mark.filterwarnings("error::trntensor.fusion.CaptureWarning")

X = torch.arange(1.0, 5.0)

# Each case runs as a module of its own, after this.
PRELUDE = """
import array, builtins, collections, contextvars, dataclasses, enum, functools, itertools, math, operator
import os, pathlib, random, sys, threading, time, types, weakref
import numpy as np, torch, trntensor
from torch import nn
class Base: pass
class C(Base): pass
o, G, d, a = C(), 2.0, {"k": 2.0}, np.ones(4)
o.s = 2.0
m = types.ModuleType("m")
def g(x, s=2.0, *, t=1.0): return x * s * t * G
def cell(s): return lambda x: x * s
def network(): return nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
"""
NET = "n = network(); n[0].bias.data.fill_(-9)"
USER_NET = """
class N(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.s, self.rng = network(), 2.0, np.random.default_rng()
        self.register_buffer("b", torch.ones(4))
    def forward(self, x): return self.inner(x) * self.s + self.b + self.training
n = N()
"""
FACTORS = "cp = trntensor.cp_decompose(torch.rand(4, 3, 2), 1, max_iter=1)"

# (setup, the function's result, the change). These replay without running the function's Python.
WATCHED = [
    ("", "x * G", "G = 3.0"),
    ("", "g(x)", "G = 3.0"),
    ("", "sum(x * G for _ in range(2))", "G = 3.0"),
    ("G = 0.0", "1 / (x * G)", "G = -0.0"),
    ("G = 2", "x.long() * G", "G = 2.0"),
    ("", "x * math.sqrt(G) + torch.exp(x)", "math = types.SimpleNamespace(sqrt=abs)"),
    ("", "x * abs(-G)", "abs = float"),
    ("", "g(x)", "g = cell(7.0)"),
    ("h = cell(2.0)", "h(x)", "h.__closure__[0].cell_contents = 3.0"),
    ("", "g(x)", "g.__defaults__ = (3.0,)"),
    ("", "g(x)", "g.__kwdefaults__['t'] = 3.0"),
    ("h = lambda x: x", "h(x)", "h.__code__ = (lambda x: -x).__code__"),
    ("g.s = 2.0", "x * g.s", "g.s = 3.0"),
    ("p = functools.partial(g, s=2.0)", "p(x)", "p.keywords['s'] = 3.0"),
    ("p = functools.partial(g); p.s = 2.0", "x * p.s", "p.s = 3.0"),
    ("h = torch.no_grad()(g)", "h(x)", "G = 3.0"),
    ("h = trntensor.capture(g)", "h(x)", "G = 3.0"),
    ("", "x * o.s", "o.s = 3.0"),
    ("", "x * o.s", "o.__dict__ = {'s': 3.0}"),
    ("Base.t = 2.0", "x * o.t", "Base.t = 3.0"),
    ("Base.t = 2.0", "x * o.t", "C.t = 3.0"),
    ("Base.t = 2.0", "x * o.t", "o.t = 3.0"),
    ("Base.t = 2.0; o.t = 3.0", "x * o.t", "del o.t"),
    ("C.t = 2.0\nclass D(Base): t = 3.0", "x * o.t", "o.__class__ = D"),
    ("Base.t = 2.0\nclass D: t = 3.0", "x * o.t", "C.__bases__ = (D,)"),
    ("", "x * o.s", "C.s = property(lambda self: 3.0)"),
    ("C.t = property(lambda self: self.s * 2)", "x * o.t", "o.s = 3.0"),
    ("C.__getattr__ = lambda self, name: d[name]", "x * o.k", "d['k'] = 3.0"),
    ("", "x * o.s", "C.__getattribute__ = lambda self, name: 3.0"),
    ("C.t = property(None, lambda self, _: d.update(k=G))\ndef h(): o.t = 0", "h() or x * d['k']", "G = 3.0"),
    ("@dataclasses.dataclass\nclass D:\n def __call__(self): return G\no = D()", "x * o()", "G = 3.0"),
    ("n = nn.ParameterDict({'k': 2.0})", "x * n['k']", "n['k'] = 3.0"),
    ("C.__float__ = lambda self: self.s", "x * float(o)", "o.s = 3.0"),
    ("", "x * bool(o)", "C.__len__ = lambda self: 0"),
    ("C.__call__ = lambda self, x: x", "o(x)", "C.__call__ = lambda self, x: -x"),
    ("C.m = lambda self, x: x * self.s", "o.m(x)", "o.m = torch.neg"),
    ("C.m = classmethod(lambda cls: cls.t); C.t = 2.0", "x * o.m()", "C.t = 3.0"),
    ("class D:\n def __get__(self, *_): return G\nC.t = D()", "x * o.t", "G = 3.0"),
    ("class D:\n def __init__(self): self.s = G", "x * D().s", "G = 3.0"),
    ("class D:\n def __init__(self): self.s = G\no = D()", "x * type(o)().s", "G = 3.0"),
    ("class M(type): t = 2.0\nclass D(metaclass=M): pass", "x * D.t", "M.t = 3.0"),
    ("class D: __slots__ = ('s',)\no = D(); o.s = 2.0", "x * o.s", "o.s = 3.0"),
    ("class D(C):\n def m(self): return super().m()\nC.m = lambda _: G; o = D()", "x * o.m()", "G = 3.0"),
    ("def h():\n try: return o.t\n except AttributeError: return 1", "x * h()", "o.t = 3.0"),
    ("def h():\n try: return T\n except NameError: return 1", "x * h()", "T = 3.0"),
    ("o = dataclasses.make_dataclass('D', ['s'])(2.0)", "x * o.s", "o.s = 3.0"),
    ("o = dataclasses.make_dataclass('D', ['s'])(2.0)", "x * len(repr(o))", "o.s = 3.25"),
    ("o = collections.namedtuple('D', 's')([2.0])", "x * o.s[0]", "o.s[0] = 3.0"),
    ("o = types.SimpleNamespace(s=2.0)", "x * o.s", "o.s = 3.0"),
    ("E = enum.Enum('E', 'A B'); o.s = E.A", "x * o.s.value", "o.s = E.B"),
    ("C.append = lambda self, x: x * self.s", "o.append(x)", "o.s = 3.0"),
    ("C.sum = lambda self, **_: self.s", "x * np.sum(o)", "o.s = 3.0"),
    ("m.s = 2.0", "x * m.s", "m.s = 3.0"),
    ("m.s = 2.0", "(lambda module: x * module.s)(m)", "m.s = 3.0"),
    ("m.__getattr__ = lambda name: G", "x * m.s", "G = 3.0"),
    ("", "x * d['k']", "d['k'] = 3.0"),
    ("", "x * d.get('new', 1)", "d['new'] = 3.0"),
    ("d = {}", "x * len(d)", "d[0] = 0"),
    ("d = collections.OrderedDict(a=1, b=2)", "x * next(iter(d.values()))", "d.move_to_end('a')"),
    ("class D(dict):\n def __missing__(self, key): return G\nd = D()", "x * d[0]", "G = 3.0"),
    ("d = ([[2.0]],)", "x * d[0][0][0]", "d[0][0][0] = 3.0"),
    ("d = {1}", "x * (2 in d)", "d.add(2)"),
    ("d = collections.deque([1, 2])", "x * d[0]", "d.rotate()"),
    ("d = bytearray(1)", "x * d[0]", "d[0] = 3"),
    ("d = array.array('d', [2])", "x * d[0]", "d[0] = 3"),
    ("", "x * np.exp(a)[0]", "a[0] = 3"),
    ("v = a[::2]", "x * v.sum()", "a[2] = 3"),
    ("", "trntensor.einsum('i,i', x, a)", "a *= 3"),
    ("", "x * torch.from_numpy(a)", "a *= 3"),
    ("w = torch.ones(4)", "x * w", "w.mul_(3)"),
    ("w = torch.ones(4)", "x * w", "w = torch.zeros(4)"),
    ("w = torch.ones(4)", "x * len(w)", "w.resize_(2)"),
    ("w = torch.ones(4); w.s = 2.0", "x * w.s", "w.s = 3.0"),
    (FACTORS, "trntensor.einsum('i,ijk', x, cp)", "cp.factors[0] = cp.factors[0] * 3"),
    (FACTORS, "trntensor.cp_reconstruct(cp)", "cp.factors[0] = cp.factors[0] * 3"),
    (NET, "n(x)", "n[0].forward = torch.neg"),
    (NET, "n(x)", "n[0].bias = nn.Parameter(torch.ones(4))"),
    (NET, "n(x)", "n[1].negative_slope = 0.5"),
    (NET, "n(x)", "n[1] = nn.Tanh()"),
    (NET, "n(x)", "n.append(nn.Tanh())"),
    (NET, "n(x)", "n[0].register_forward_hook(lambda module, args, y: -y)"),
    (NET, "n(x)", "n.register_forward_pre_hook(lambda module, args: -args[0])"),
    (NET, "n(x)", "undo(nn.modules.module.register_module_forward_hook(lambda m, args, y: y + 1).remove)"),
    (NET, "n(x)", "patch.setattr(nn.LeakyReLU, 'forward', lambda self, x: x)"),
    (NET, "n(x)", "patch.setattr(nn.functional, 'leaky_relu', lambda x, *_: x)"),
    (NET + "; n.register_forward_hook(lambda module, args, y: y * G)", "n(x)", "G = 3.0"),
    (USER_NET, "n(x)", "n.s = 3.0"),
    (USER_NET, "n(x)", "n.b = torch.zeros(4)"),
    (USER_NET, "n(x)", "n.eval()"),
    ("", "torch.exp(x)", "patch.setattr(torch, 'exp', torch.sin)"),
    ("", "x.exp()", "patch.setattr(torch.Tensor, 'exp', torch.Tensor.sin)"),
    (
        "def h():\n from string import digits\n return len(digits)",
        "x * h()",
        "patch.setattr('string.digits', '')",
    ),
]

# These are traced at each call.
UNWATCHED = [
    ("", "x * getattr(o, 'scale', 1)", "o.scale = 3"),
    ("", "x * hasattr(o, '_t')", "o._t = 3"),
    ("", "x * len(vars(o))", "o.t = 3"),
    ("", "x * o.__dict__['s']", "o.s = 3"),
    ("", "x * globals()['G']", "G = 3"),
    ("", "x * eval('G')", "G = 3"),
    ("h = operator.attrgetter('s')", "x * h(o)", "o.s = 3"),
    ("", "x * float('{0.s}'.format(o))", "o.s = 3"),
    ("def h():\n match o:\n  case C(s=s): return s", "x * h()", "o.s = 3"),
    ("v = types.MappingProxyType(d)", "x * v['k']", "d['k'] = 3"),
    ("v = collections.ChainMap(d)", "x * v['k']", "d['k'] = 3"),
    ("v = d.values()", "x * sum(v)", "d['k'] = 3"),
    ("h = d.get", "x * h('k')", "d['k'] = 3"),
    ("v = memoryview(a)", "x * v[0]", "a[0] = 3"),
    ("v = a[:1]", "x * v.base[1]", "a[1] = 3"),
    ("v = np.array([o])", "x * v[0].s", "o.s = 3"),
    ("v = np.ma.array(a)", "x * v.sum()", "v[0] = np.ma.masked"),
    ("v = weakref.ref(o)", "x * v().s", "o.s = 3"),
    ("v = weakref.proxy(o)", "x * v.s", "o.s = 3"),
    ("v = threading.local(); v.s = 2", "x * v.s", "v.s = 3"),
    ("v = contextvars.ContextVar('v')", "x * v.get(1)", "v.set(3)"),
    ("h = functools.cache(lambda: G)", "x * h()", "G = 3; h.cache_clear()"),
    ("", "x * int(os.environ.get('TEST_SCALE', 1))", "patch.setenv('TEST_SCALE', '3')"),
    ("", "x * int(os.getenv('TEST_SCALE', 1))", "patch.setenv('TEST_SCALE', '3')"),
    ("path.write_text('2')", "x * int(path.read_text())", "path.write_text('3')"),
    ("path.write_text('2')", "x * float(np.loadtxt(str(path)))", "path.write_text('3')"),
    ("t = time.time() + 1e6", "x * (time.time() < t)", "t = 0"),
    ("r = random.Random(0)", "x * r.getstate()[1][-1]", "r.random()"),
    ("r = torch.Generator().manual_seed(1)", "x * r.initial_seed()", "r.manual_seed(3)"),
    ("torch.manual_seed(1)", "x * torch.initial_seed()", "torch.manual_seed(3)"),
    ("", "x * torch.backends.mkldnn.enabled", "patch.setattr(torch.backends.mkldnn, 'enabled', False)"),
]

# Each call changes what the next one reads.
STATEFUL = [
    ("it = itertools.count(1)", "x * next(it)"),
    ("it = iter([1, 2, 3])", "x * next(it)"),
    ("it = (i for i in range(9))", "x * it.send(None)"),
    ("d = [1, 2, 3]", "x * d.pop()"),
    ("d = []", "(d.append(0), x * len(d))[1]"),
    ("def h():\n global G\n G += 1\n return G", "x * h()"),
    ("def h():\n o.s += 1\n return o.s", "x * h()"),
    ("def h():\n d['k'] += 1\n return d['k']", "x * h()"),
    ("", "x * np.add(a, 1, out=a)[0]"),
    ("random.seed(0)", "x * random.random()"),
    ("np.random.seed(0)", "x * np.random.rand()"),
    ("r = np.random.default_rng(0)", "x * r.random()"),
]


def load(setup, result, **names):
    names["__name__"] = "case"
    exec(f"{PRELUDE}\n{setup}\nruns = []\ndef f(x):\n runs.append(0)\n return {result}", names)
    return names


@pytest.mark.parametrize(("setup", "result", "change"), WATCHED + UNWATCHED)
def test_a_change_is_seen(setup, result, change, request, monkeypatch, tmp_path):
    names = load(setup, result, patch=monkeypatch, undo=request.addfinalizer, path=tmp_path / "scale")
    function, captured = names["f"], capture(names["f"])
    before = captured(X)
    assert_close(captured(X), before)
    is_watched = (setup, result, change) in WATCHED
    assert len(names["runs"]) == (1 if is_watched else 2), captured.explain(X)
    assert captured.cache_info()["misses"] == 1
    assert_close(before, function(X))
    exec(change, names)
    after = function(X)
    assert before.dtype != after.dtype or not torch.equal(before, after)
    assert_close([captured(X), captured(X)], [after, after])


@pytest.mark.parametrize(("setup", "result"), STATEFUL)
def test_state_that_each_call_changes(setup, result):
    function = load(setup, result)["f"]
    want = [function(X) for _ in range(3)]
    captured = capture(load(setup, result)["f"])
    assert_close([captured(X) for _ in range(3)], want)


def test_a_state_that_comes_back_is_changed_again():
    stack = [2.0]
    captured = capture(lambda x: x * stack.pop())
    for _ in range(3):
        assert_close(captured(X), 2 * X)
        assert not stack
        stack.append(2.0)


def test_an_argument_that_names_a_file(tmp_path):
    captured, path = capture(lambda x, path: x * int(path.read_text())), tmp_path / "scale"
    for scale in (2, 3):
        path.write_text(str(scale))
        assert_close(captured(X, path), scale * X)


def test_a_module_imported_inside_the_function(monkeypatch):
    @capture
    def function(x):
        import settings

        return x * settings.scale

    for scale in (2, 3):
        monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
        sys.modules["settings"].scale = scale
        assert_close(function(X), scale * X)


def test_explain_says_why_a_function_is_traced_at_each_call():
    explanation = capture(lambda x: x * len(os.getcwd())).explain(X)
    assert "traced at each call, because it can reach `getcwd`" in explanation and explanation.peak_bytes


@pytest.mark.slow  # it walks much of PySCF's code; test_a_change_is_seen has each kind of state
def test_pyscf_objects():
    gto, scf = (pytest.importorskip(f"pyscf.{name}") for name in ("gto", "scf"))
    mol = gto.M(atom="H 0 0 0; H 0 0 0.74", basis="sto-3g", verbose=0)
    mf = scf.RHF(mol).run()

    def function(x):
        return x + mf.e_tot + mol.energy_nuc() + mol.atom_coords().sum()

    captured = capture(function)
    for length in (0.9, 1.1):
        assert_close(captured(X), function(X))
        mf.reset(mol.set_geom_(f"H 0 0 0; H 0 0 {length}")).run()
        assert_close(captured(X), function(X))
