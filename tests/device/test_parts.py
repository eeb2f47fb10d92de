"""Resident tensors that are too large for the device to address whole."""

import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trntensor
from tests.chemistry.oracles import assert_near, jk_inputs
from trntensor import BackendError, MemoryLimitError, df_jk, einsum, from_xla, to_xla, use_backend
from trntensor.nki import emulated, profile
from trntensor.nki.targets import TARGETS
from trntensor.runtime.resident import is_resident

LIMIT = 2**14
SMALL = replace(TARGETS["trn2"], max_tensor_bytes=LIMIT)


def in_parts(tensor, **options):
    with profile(SMALL):
        held = to_xla(tensor, **options)
    assert len(held.parts) > 1 and all(part.nbytes < LIMIT for part in held.parts)
    return held


@settings(max_examples=40)
@given(st.permutations(range(3)), st.permutations(range(3)), st.data())
def test_views_and_the_way_down(stored, order, data):
    whole = torch.arange(30.0 * 20 * 25).view(30, 20, 25).permute(stored)
    held, want = in_parts(whole).permute(order), whole.permute(order)
    bound = st.none() | st.integers(-35, 35)
    cut = st.builds(slice, bound, bound, st.none() | st.integers(1, 7)) | st.integers(-20, 19)
    where = data.draw(st.tuples(cut, cut, cut))
    assert is_resident(held[where]) and torch.equal(from_xla(held[where]), want[where])


def test_it_is_rounded_a_part_at_a_time_and_saved_whole():
    whole = torch.randn(100, 100, dtype=torch.float64)
    held = in_parts(whole.numpy(), dtype="f32")
    assert torch.equal(pickle.loads(pickle.dumps(held)), whole.float())
    with profile(SMALL) as report:
        assert to_xla(held) is held and report.to_device_bytes == 0
        assert torch.equal(from_xla(held[20:50] * 2), whole[20:50].float() * 2)  # across two parts


@pytest.mark.parametrize(
    ("subscripts", "other", "dtype"),
    [
        ("ij,jk->ik", (90, 3), torch.float32),
        ("ij,ik->kj", (120, 3), torch.float32),
        ("ij,ij->j", None, torch.float32),
        ("ij,i->j", (120,), torch.complex64),
    ],
)
def test_einsum_takes_it_a_block_at_a_time(subscripts, other, dtype):
    whole = torch.randn(120, 90, dtype=dtype)
    second = whole if other is None else torch.randn(other, dtype=dtype)
    held = in_parts(whole)
    with profile(SMALL) as report, emulated.recording() as launches:
        got = einsum(subscripts, held, held if other is None else to_xla(second))
    assert is_resident(got) and report.from_device_bytes == 0
    assert max(arg.nbytes for _, args in launches for arg in args if isinstance(arg, torch.Tensor)) < LIMIT
    assert_near(from_xla(got), torch.einsum(subscripts, whole, second), 1e-5)


def test_einsum_takes_it_inside_capture_on_any_backend():
    whole, vector = torch.randn(120, 90), torch.randn(90)
    held = in_parts(whole)
    captured = trntensor.capture(lambda a, x: trntensor.einsum("ij,j->i", a, x).square().sum())
    with profile(SMALL):
        assert_near(from_xla(captured(held, to_xla(vector))), (whole @ vector).square().sum(), 1e-5)
    with use_backend("pytorch"):
        assert_near(from_xla(einsum("ij,j->i", held, vector)), whole @ vector, 1e-5)


@pytest.mark.parametrize("layout", ["packed", "mnP"])
def test_the_chemistry_calls_take_it(layout):
    (eri, c_occ), want = jk_inputs(layout, 16, 3, 40, torch.float32)
    held = in_parts(eri)
    with profile(SMALL) as report:
        got = df_jk(held, to_xla(c_occ), layout=layout)
        b = trntensor.ao_to_mo_transform(held, c_occ, c_occ, layout=layout)
    assert report.from_device_bytes == 0 and report.to_device_bytes < eri.nbytes / 10
    for found, right in zip(got, want, strict=True):
        assert_near(from_xla(found), right, 1e-5)
    assert_near(from_xla(b), trntensor.ao_to_mo_transform(eri, c_occ, c_occ, layout=layout), 1e-5)


def test_five_gibibytes_go_up_once_and_stay():
    with profile("trn2") as report:
        held = to_xla(torch.empty(5 * 2**13, 2**15, device="meta"))
        assert [len(part) for part in held.parts] == [13654, 13654, 13652]
    with use_backend("pytorch"):  # torch's operations are quicker to model than the kernels
        assert is_resident(einsum("ij,j->i", held, held[0]))
    assert report.to_device_bytes == 5 * 2**30 and from_xla(held).shape == held.shape


def test_what_it_cannot_do_is_refused():
    held = in_parts(torch.zeros(120, 90))
    with pytest.raises(MemoryLimitError, match="held in 3 parts.*slice it"):
        held.exp()
    for view in (held, held[30:50], held[30:50].reshape(-1), held[30:50].unsqueeze(0)[0]):
        with pytest.raises(BackendError, match="cannot write"):
            view.fill_(1)
    with profile("trn2"):
        with pytest.raises(MemoryLimitError, match="the device has 24 GiB"):
            to_xla(torch.empty(2**33, device="meta"))
        with pytest.raises(MemoryLimitError, match="no axis"):
            to_xla(torch.empty((2,) * 31, device="meta"))
