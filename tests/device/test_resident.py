"""The emulator's resident tensor behaves as a tensor on a device does, and its traffic is counted."""

import copy
import io
import operator
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trntensor
from trntensor import BackendError, MemoryLimitError, from_xla, to_xla, use_backend
from trntensor.contract import residency
from trntensor.nki.device import current_device, host_values, is_resident


@pytest.fixture
def report():
    with trntensor.nki.profile() as report:
        yield report


def traffic(report):
    return report.to_device_bytes, report.from_device_bytes


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.int32, torch.bool]
)
def test_a_round_trip_keeps_every_bit_and_counts_each_way_once(report, dtype):
    x = (torch.randn(3, 5) * 9).to(dtype)
    there = to_xla(x)
    assert is_resident(there) and to_xla(there) is there
    back = from_xla(there)
    assert type(back) is torch.Tensor and back.dtype == dtype and torch.equal(back, x)
    assert traffic(report) == (x.nbytes, x.nbytes)


@given(st.permutations(range(3)), st.sampled_from(["whole", "sliced", "expanded", "conjugate", "negative"]))
def test_any_view_goes_up_with_its_values(axes, kind):
    x = torch.randn(4, 3, 2, dtype=torch.complex64)
    views = {"whole": x, "sliced": x[1::2], "expanded": x[:1].expand(5, 3, 2), "conjugate": x.conj()}
    view = views.get(kind, x.conj().imag).permute(axes)
    with use_backend("emulator"):
        there = to_xla(view)
        base, order = current_device().dense(there)
    assert torch.equal(from_xla(there), view)
    assert base.is_contiguous() and torch.equal(from_xla(base), view.permute(order))


def test_the_copies_are_independent(report):
    x = torch.ones(4)
    there = to_xla(x)
    x.zero_()
    from_xla(there).zero_()
    assert from_xla(there).tolist() == [1] * 4


def test_arrays_that_torch_cannot_share_go_up(report):
    array = np.arange(6, dtype=">f4")[::-1]
    array.flags.writeable = False
    assert from_xla(to_xla(array)).tolist() == [5, 4, 3, 2, 1, 0]


OPERATIONS = {
    "arithmetic": lambda x: (2 * x - x.T) / (1 + x.abs()),
    "matmul": lambda x: x @ x.T,
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x),
    "reshape": lambda x: x.T.reshape(2, 8)[:, 1::3],
    "cat": lambda x: torch.cat([x, x.triu()]),
    "reduce": lambda x: x.max(0).values + x.sum(),
    "in place": lambda x: x.clone().mul_(3).transpose_(0, 1).add_(x),
    "cast": lambda x: x.to(torch.bfloat16).float(),
    "factories": lambda x: x.new_ones(4) + torch.zeros_like(x),
    "where": lambda x: torch.where(x > 0, x, 0.5),
    "conjugate": lambda x: (torch.complex(x, x.T).conj() * 2j).imag,
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "unbind": lambda x: operator.sub(*x.unbind()[:2]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATIONS)
def test_torch_operations_stay_resident_and_move_nothing(report, name, mode):
    x = torch.randn(4, 4)
    with mode():
        result = OPERATIONS[name](to_xla(x))
        assert is_resident(result) and traffic(report) == (x.nbytes, 0)
        torch.testing.assert_close(from_xla(result), OPERATIONS[name](x))


def test_views_are_free_and_arithmetic_is_not(report):
    there = to_xla(torch.randn(4, 6))
    view = there.T[1:].unsqueeze(0).detach()
    assert report.seconds == 0
    view.mul_(0)
    assert report.seconds > 0 and not from_xla(there)[:, 1:].any()


@pytest.mark.parametrize(
    "read, nbytes",
    [
        (lambda x: x.cpu(), 24),
        (lambda x: x.to("cpu"), 24),
        (lambda x: x.to("cpu", torch.float64), 24),
        (lambda x: x.tolist(), 24),
        (lambda x: x.numpy(force=True), 24),
        (lambda x: torch.empty(6, dtype=torch.float64).copy_(x), 24),
        (lambda x: float(x[0]), 4),
        (lambda x: f"{x[0]:.2f}", 4),
        (repr, 24),
    ],
)
def test_every_way_to_read_is_counted(report, read, nbytes):
    assert not is_resident(read(to_xla(torch.ones(6))))
    assert report.from_device_bytes == nbytes


def test_a_host_tensor_that_meets_a_resident_one_is_counted(report):
    there = to_xla(torch.ones(6))
    assert is_resident(there + torch.ones(6).to(there.device)) and is_resident(there.to(there.device))
    assert traffic(report) == (48, 0)


def test_copies_and_saved_files(report):
    there = to_xla(torch.arange(3.0))
    twin = copy.deepcopy(there)
    file = io.BytesIO()
    torch.save(there, file)
    there.zero_()
    file.seek(0)
    assert is_resident(twin) and twin.tolist() == torch.load(file).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="from_xla"):
        np.asarray(there)


def test_gradients_cross_the_link_to_second_order(report):
    x = torch.randn(3, 2).T.requires_grad_()
    (first,) = torch.autograd.grad(from_xla(to_xla(x) ** 3).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert not is_resident(first)
    torch.testing.assert_close((first, second), (3 * x**2, 6 * x))


def test_transfers_work_under_torch_funcs_transforms(report):
    def cube(x):
        return from_xla(to_xla(to_xla(x)) ** 3)

    x = torch.randn(3, 2)
    got = torch.vmap(cube, 1)(x), torch.func.jvp(cube, (x,), (x,))[1], torch.func.jacrev(cube)(x[0])
    assert not any(map(is_resident, got))
    torch.testing.assert_close(got, (x.T**3, 3 * x**3, torch.diag(3 * x[0] ** 2)))


def test_short_vectors_are_validated_without_a_download_until_written(report):
    x = torch.arange(4.0)
    there = to_xla(x)
    x.zero_()
    assert host_values(there).tolist() == [0, 1, 2, 3] and report.from_device_bytes == 0
    there[1:][0] = 7
    assert host_values(there).tolist() == [0, 7, 2, 3] and report.from_device_bytes == 16


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_wide_dtypes_are_refused_with_the_ways_out(report, dtype):
    with pytest.raises(BackendError, match='precision="dd".*dtype=torch'):
        to_xla(torch.ones(2, dtype=dtype))
    with pytest.raises(BackendError, match="from_xla"):
        to_xla(torch.ones(2)).to(dtype)
    with pytest.raises(BackendError, match="from_xla"):
        to_xla(torch.ones(2)) + torch.ones(2, dtype=dtype)


def test_rounding_on_request(report):
    there = to_xla(np.array([1 / 3]), dtype=torch.float32)
    assert there.dtype == torch.float32 and report.to_device_bytes == 4
    assert to_xla(there, dtype="bf16").dtype == torch.bfloat16


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: to_xla([1.0]), TypeError, "not list"),
        (lambda: from_xla(None), TypeError, "not NoneType"),
        (lambda: to_xla(torch.ones(2), precision="kahan"), ValueError, "kahan"),
        (lambda: to_xla(torch.ones(2) * 1j, dtype=torch.float32), TypeError, "complex64"),
        (lambda: to_xla(torch.tensor([2**24 + 1])), BackendError, r"2\*\*24"),
        (lambda: to_xla(torch.eye(2).to_sparse()), BackendError, "to_dense"),
        (lambda: to_xla(torch.empty(2**29, device="meta", requires_grad=True)), MemoryLimitError, "2 GiB"),
    ],
)
def test_what_cannot_go_up_is_refused_by_name(report, call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert report.to_device_bytes == 0


def test_with_no_runtime_to_xla_warns_once_and_returns_its_argument(bare_machine):
    residency._warn_no_runtime.cache_clear()
    x, array = torch.ones(2, dtype=torch.float64), np.ones(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert to_xla(x) is x and trntensor.to_device(array) is array and from_xla(x) is x
    assert [(w.filename, "no device runtime" in str(w.message)) for w in caught] == [(__file__, True)]
