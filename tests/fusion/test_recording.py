"""What a captured function may do, and that each replay gives what eager torch does."""

import copy
import dataclasses
import pickle
import threading
import weakref
from collections import namedtuple

import numpy as np
import opt_einsum
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import trntensor
from trntensor import capture, einsum

pytestmark = pytest.mark.filterwarnings("error::trntensor.fusion.CaptureWarning")


def pair(dtype=torch.float64):
    return torch.randn(4, 4, dtype=dtype), torch.randn(4, 4, dtype=dtype)


def filled(x, y):
    out = x.new_zeros(4, 4)
    row = out[1]
    for i in range(3):
        out[i] = x[i] * (i + 1)
    out[:, 0] += y[0]
    out[out > 1] = 0
    return out, row


def updated(x, y):
    t = x @ y
    before, flipped = t + 0, t.T
    t /= 2
    t.relu_().add_(y, alpha=3)
    flipped[0].zero_()
    return before, t, flipped.sum(0)


def into_out(x, y):
    total = x.clone()
    einsum("ij,jk->ik", x, y, alpha=2, beta=0.5, out=total)
    einsum("ii->i", total).fill_(7)
    return torch.mul(total, y, out=torch.empty_like(x))


def reshaped_copy(x, y):
    t = x.T * 2  # lies transposed, so the reshape copies and the write is not seen
    t.reshape(-1).add_(1)
    u = x * 2
    u.reshape(-1).add_(1)
    return t, u


FUNCTIONS = [
    filled,
    updated,
    into_out,
    reshaped_copy,
    lambda x, y: (x + 2, x + 2.0, 2 - x, 2 / x, x**3, 2**x, -x, abs(x), x * 0.0, 1 / (x * -0.0)),
    lambda x, y: torch.linalg.eigvalsh(x + x.T) * torch.sort(y, dim=0).values.cumsum(1),
    lambda x, y: (x.max(1), torch.split(y, 3), [row * 2 for row in x]),
    lambda x, y: torch.where(x > 0, x, y).softmax(-1) @ torch.cat([x, y], 1)[:, 1::2],
    lambda x, y: x[[0, 2]] + x[torch.tensor([1, 3])] + x[y.argmax(0)][:2] + x[True].sum(),
    lambda x, y: (x @ y).view(2, 8).T.flatten() + (x.T @ y).T.contiguous().view(-1),
    lambda x, y: (x.sum(), x.sum(0, keepdim=True), x.sum((0, -1)), x.mean(1), x.sum(dtype=torch.float32)),
    lambda x, y: (
        x.float() * y,
        x.to(y.device, torch.float32),
        x.type_as(y),
        x.cpu(),
        (x > 0).sum(),
        x.long() / 2,
    ),
    lambda x, y: (
        functional.linear(x, y, y[0]),
        torch.addmm(x, x, y, beta=2, alpha=3),
        x[0] @ y,
        x @ y[0],
        x[0] @ y[0],
    ),
    lambda x, y: (
        torch.einsum("ij,kj", x, y),
        torch.outer(x[0], y[0]),
        torch.tensordot(x, y, 1),
        torch.div(x, y, rounding_mode="floor"),
    ),
    lambda x, y: torch.eye(4, dtype=x.dtype, device=x.device) * x.shape[0] + torch.arange(len(x)) * x.numel(),
    lambda x, y: (
        x * float(torch.tensor(2.0).sqrt()) + torch.from_numpy(np.arange(4.0)) + torch.tensor(np.ones(4))
    ),
    lambda x, y: (
        einsum("ii", x),
        einsum("ij->ji", x),
        einsum("ij,jk,kl", x, y, x),
        einsum(x, [0, 1], y, [1, 2]),
    ),
    lambda x, y: (
        einsum("ij,jk", x, y, alpha=0.5),
        einsum("ij,jk", x, y, dtype="f32"),
        einsum("ij,,jk", x, 2.0, y.float()),
    ),
    lambda x, y: (
        einsum("ij,jk", x.long(), y.long()),
        einsum("ij,jk", x, y, memory_limit="1MB"),
        einsum("ij,j", x, np.ones(4)),
    ),
    lambda x, y: (
        einsum("ij,jk", x, y, alpha=y.sum()) + einsum("ij,jk,kl", x, y, x, optimize=[(1, 2), (0, 1)])
    ),
    lambda x, y: trntensor.multi_einsum(("ij,jk->ik", x, y), ("ij,ij->", x, y)),
    lambda x, y: trntensor.mp2_energy(einsum("ia,aP->iaP", x, y), -1 - x[0].abs(), y[0].abs()) * 2,
    lambda x, y: trntensor.ao_to_mo_transform(einsum("mn,nP->mnP", x, y), x[:, :1], x[:, 1:]) + 1,
    lambda x, y: (x.norm(), x.norm(dim=0), x.norm(1), torch.linalg.norm(x), torch.linalg.norm(x, ord=2)),
    lambda x, y: (opt_einsum.contract("ij,kj,kl", x, y, x), torch.tensordot(x, y, ([1, 0], [0, 1]))),
    lambda x, y: (x.type(torch.float32).to(y), x.type(torch.int32)),
    lambda x, y: (
        np.float64(2) * x.float(),
        np.float32(2) - x.bfloat16(),
        np.float64(0) < y,
        x / np.int64(2),
    ),
    lambda x, y: (x[:0] @ y, x[:, :0] @ y[:0], x[:0].sum()),
    lambda x, y: (torch.complex(x, y).conj() * torch.complex(y, x)).sum().real + (x * 1j).abs(),
    lambda x, y: (x[x > 0].sum(), x[y > 0] * 2, torch.unique(x.round())),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_call_agrees_with_eager_torch(function):
    captured = capture(function)
    for _ in range(3):
        x, y = pair()
        kept = x.clone(), y.clone()
        assert_close(captured(x, y), function(x, y))
        assert_close((x, y), kept, rtol=0, atol=0)


def test_one_input_used_twice():
    m = torch.tensor([[1.0, 2], [3, 4]], dtype=torch.float64)
    products = capture(lambda a, b: [einsum(each, a, b) for each in ("ab,bc->ac", "ab,bc->ca", "ba,bc->ac")])
    for _ in range(3):
        assert [each.tolist() for each in products(m, m)] == [
            [[7, 10], [15, 22]],
            [[7, 15], [10, 22]],
            [[10, 14], [14, 20]],
        ]
    assert products(m, 2 * m)[0].tolist() == [[14, 20], [30, 44]]


def test_precision_is_kept():
    x, ones = torch.tensor([2.0**24, 1, -(2.0**24)]), torch.ones(3)
    for precision in ("kahan", "dd"):
        assert (
            capture(lambda x, y, precision: einsum("i,i", x, y, precision=precision))(x, ones, precision) == 1
        )


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Scaled:
    tensor: torch.Tensor
    scale: float


def test_nested_arguments_and_results():
    def function(items, *, table):
        product = items[0].left @ items[1][0] * table["s"].scale
        return {
            "pair": Pair(product, [items[0].right + 1]),
            "record": Scaled(table["s"].tensor * 2, 3.0),
            "n": 4,
        }

    captured = capture(function)
    for _ in range(2):
        x, y = pair()
        args = {"items": [Pair(x, y), (y + 1,)], "table": {"s": Scaled(x * 3, 2.0)}}
        got, want = captured(**args), function(**args)
        assert type(got["pair"]) is Pair and got["n"] == 4 and got["record"].scale == 3
        assert_close((got["pair"], got["record"].tensor), (want["pair"], want["record"].tensor))
    assert captured.cache_info()["misses"] == 1


def test_arrays_give_arrays():
    captured = capture(lambda x, y: (einsum("ij,jk", x, y), (x * y).sum(), x.T))
    for _ in range(2):
        x, y = np.random.default_rng(0).normal(size=(2, 3, 3))
        y = y[::-1]
        product, total, view = captured(x, y)
        assert type(product) is np.ndarray and type(total) is np.float64 and not np.shares_memory(view, x)
        assert np.allclose(product, x @ y) and np.isclose(total, (x * y).sum())
    assert isinstance(captured(torch.from_numpy(x), y)[0], torch.Tensor)


def test_numpys_arithmetic_is_recorded():
    def function(x):
        return np.exp(x) * np.arange(3), np.maximum(x, 0.1), np.ones((2, 3), np.float32) @ np.sqrt(np.abs(x))

    captured = capture(function)
    for x in np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32):
        assert_close(captured(x), function(x), rtol=1e-6, atol=0)
    assert captured.cache_info()["misses"] == 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_common_work_is_done_once_and_dead_work_never():
    @capture
    def function(x, y):
        torch.linalg.inv(x @ x).exp()
        return torch.sin(x @ y) + torch.sin(einsum("ab,bc->ac", x, y)) + einsum("jk,ij->ki", y, x)

    x, y = pair()
    function(x, y)
    with Operations() as seen:
        result = function(x, y)
    assert sorted(seen.names) == ["add", "add", "mm", "permute", "sin"]
    assert_close(result, 2 * torch.sin(x @ y) + (x @ y).T)


def test_filling_a_tensor_copies_it_once():
    @capture
    def function(x):
        out = torch.empty_like(x)
        for i in range(len(x)):
            out[i] = x[i] * i
        return out

    x, _ = pair()
    function(x)
    with Operations() as seen:
        result = function(x)
    assert seen.names.count("clone") == 1
    assert_close(result, x * torch.arange(4)[:, None])


def test_arguments_are_not_kept_alive():
    captured, (x, y) = capture(updated), pair()
    captured(x, y)
    argument = weakref.ref(x)
    del x
    assert argument() is None


def test_random_numbers_are_drawn_as_eager_torch_draws_them():
    def function(x):
        torch.rand(3)
        return functional.dropout(x, 0.5) + torch.randn_like(x) - torch.randn_like(x), torch.empty(
            2
        ).normal_()

    captured, (x, _) = capture(function), pair()
    torch.manual_seed(1)
    want = [function(x) for _ in range(3)]
    torch.manual_seed(1)
    assert_close([captured(x) for _ in range(3)], want)


def test_results_belong_to_the_caller():
    weight = torch.ones(4, 4, dtype=torch.float64)
    captured = capture(
        lambda x: (x + 1, x + 1, (x + 1).T, weight, torch.zeros(2), torch.as_tensor(np.ones(2)), x.clone())
    )
    x, y = pair()
    first = captured(x)
    want = copy.deepcopy(first)
    captured(y)
    assert_close(first, want)
    for position, result in enumerate(first):
        result.fill_(9)
        assert_close(first[position + 1 :], want[position + 1 :])
    assert_close(captured(x), want)


def test_captured_functions_and_modules_nest():
    inner = capture(lambda x: (x @ x).relu())
    net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3), torch.nn.GELU()).double()
    outer, (x, y) = capture(lambda x, y: net(inner(x) + inner(y))), pair()
    assert_close(outer(x, y), net((x @ x).relu() + (y @ y).relu()))
    assert inner.cache_info()["size"] == 0


def test_threads_share_one_recording(tiny_caches):
    def function(x, y):
        return (torch.einsum("ia,jb->ijab", x, y).exp() * x).sum((0, 1))

    captured, start, errors = capture(function), threading.Barrier(4), []

    def work(x, y):
        start.wait()
        errors.extend(float((captured(x, y) / function(x, y) - 1).abs().max()) for _ in range(20))

    threads = [threading.Thread(target=work, args=pair()) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 80 and max(errors) < 1e-9 and captured.cache_info()["misses"] == 1


@capture
def doubled(x):
    """Twice x."""
    return 2 * x


def test_a_captured_function_keeps_its_name_and_pickles():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(capture(torch.relu, maxsize=2)))(torch.tensor(-1.0)) == 0


def test_inference_mode_and_meta_tensors():
    captured, (x, y) = capture(updated), pair()
    with torch.inference_mode():
        assert_close(captured(x, y), updated(x, y))
    with torch.no_grad():
        assert_close(captured(x, y), updated(x, y))
    assert captured(x.to("meta"), y.to("meta"))[1].is_meta


@pytest.mark.cuda
def test_replay_uses_a_cuda_graph_and_results_survive_it():
    weight = torch.randn(4, 4, dtype=torch.float64, device="cuda")
    captured = capture(lambda x: (einsum("ij,jk", x, weight) + 1).relu())
    got, want = [], []
    for _ in range(6):
        x = torch.randn_like(weight)
        weight.mul_(1.5)
        got.append(captured(x))
        want.append((x @ weight + 1).relu())
    with Operations() as seen:
        captured(x)
    assert "mm" not in seen.names
    assert_close(got, want)


@pytest.mark.cuda
def test_a_step_that_waits_for_the_gpu_replays_without_a_graph():
    captured, x = capture(lambda x: torch.linalg.inv(x) * 2), torch.eye(3, device="cuda")
    with pytest.warns(trntensor.fusion.CaptureWarning, match="without a CUDA graph"):
        results = [captured(x) for _ in range(5)]
    assert_close(results, [2 * x] * 5)
