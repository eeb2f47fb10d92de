"""The AO to MO transform on the host."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chemistry.oracles import LAYOUTS, assert_near, least_bytes, transform_inputs, wide
from trntensor import EinsumError, ao_to_mo_transform
from trntensor.runtime.machine import assume_host

DTYPES = [torch.float64, torch.complex128, torch.float32, torch.complex64, torch.bfloat16, torch.float16]


@settings(max_examples=80)
@given(
    st.sampled_from(LAYOUTS),
    st.tuples(*[st.integers(1, 9)] * 4),
    st.sampled_from(DTYPES),
    st.sampled_from(["fast", "kahan"]),
    st.sampled_from([1, 4, 256]),
    st.booleans(),
)
def test_any_layout_shape_dtype_strides_and_blocking(layout, extents, dtype, precision, block, reverse):
    operands, want = transform_inputs(layout, *extents, dtype)
    if reverse:
        operands = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in operands]
    before = [x.clone() for x in operands]
    with assume_host(stream_bytes=1500 * block):
        got = ao_to_mo_transform(*operands, layout=layout, precision=precision)
    assert got.dtype == dtype and got.is_contiguous()
    rounded_once = dtype.to_real().itemsize < (4 if precision == "fast" else 8)
    assert_near(got, want, torch.finfo(dtype).eps * (1 if rounded_once else 50))
    assert all(map(torch.equal, operands, before))


def test_a_basis_of_several_index_blocks_unpacks():
    operands, want = transform_inputs("packed", 150, 3, 4, 2)
    assert_near(ao_to_mo_transform(*operands), want, 1e-13)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_give_arrays_in_the_common_dtype(layout):
    (eri, c_occ, c_vir), want = transform_inputs(layout, 5, 2, 3, 4, torch.float32)
    backwards = eri.flip(0).numpy().astype(">f4")[::-1]
    got = ao_to_mo_transform(backwards, c_occ.numpy() * (1 + 2j), wide(c_vir), layout=layout)
    assert type(got) is np.ndarray and got.dtype == np.complex128
    assert_near(got, want * (1 - 2j), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("extents", [(4, 0, 3, 5), (4, 2, 0, 5), (4, 2, 3, 0), (0, 2, 3, 5)])
def test_empty_axes(layout, extents):
    operands, _ = transform_inputs(layout, *extents)
    got = ao_to_mo_transform(*(x.requires_grad_() for x in operands), layout=layout)
    assert torch.equal(got, torch.zeros(extents[1:]))
    for gradient, x in zip(torch.autograd.grad(got.sum(), operands), operands, strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_dd_in_blocks(layout, dtype):
    operands, want = transform_inputs(layout, 4, 2, 3, 2, dtype)

    def run(limit):
        return ao_to_mo_transform(*operands, layout=layout, precision="dd", memory_limit=limit)

    for limit in (None, least_bytes(run)):
        assert_near(run(limit), want, max(torch.finfo(dtype).eps / 2, 2e-15))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtypes", ["ddd", "zzz", "dzd"])
@assume_host(stream_bytes=1500)
def test_gradients_to_second_order(layout, dtypes):
    operands, _ = transform_inputs(layout, 3, 2, 2, 3, torch.complex128)
    operands = [
        (x if kind == "z" else x.real.clone()).requires_grad_()
        for x, kind in zip(operands, dtypes, strict=True)
    ]

    def run(*operands):
        return ao_to_mo_transform(*operands, layout=layout)

    assert torch.autograd.gradcheck(run, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, operands, fast_mode=True)


def test_vmap_and_meta():
    (eri, c_occ, c_vir), want = transform_inputs("packed", 4, 2, 3, 5)
    got = torch.vmap(ao_to_mo_transform, (None, 0, None))(eri, torch.stack((c_occ, -c_occ)), c_vir)
    assert_near(got, [want, -want], 1e-13)
    shadow = ao_to_mo_transform(eri.to("meta"), c_occ, c_vir)
    assert (shadow.shape, shadow.dtype, shadow.is_meta) == (want.shape, torch.float64, True)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["fast", "kahan", "dd"])
def test_cuda(layout, precision):
    (eri, c_occ, c_vir), want = transform_inputs(layout, 6, 2, 4, 5, torch.float32)
    got = ao_to_mo_transform(eri.cuda(), c_occ.cuda(), c_vir, layout=layout, precision=precision)
    assert got.is_cuda
    assert_near(got, want, 1e-5)


@pytest.mark.parametrize("precision", ["fast", "dd"])
def test_out_is_filled_and_returned(precision):
    operands, want = transform_inputs("mnP", 5, 2, 3, 4, torch.float32)
    room = torch.full((2, 3, 8), torch.nan, dtype=torch.float64)
    for out in (room[:, :, ::2], np.empty((2, 3, 4))[::-1], torch.empty(4, 3, 2).double().permute(2, 1, 0)):
        assert ao_to_mo_transform(*operands, out=out, precision=precision) is out
        assert_near(out, want, 1e-14)  # a wider `out` widens the arithmetic
    assert room[:, :, 1::2].isnan().all()
    out = ao_to_mo_transform(*operands, out=np.empty((2, 3, 4)), dtype="f32", precision="kahan")
    assert np.array_equal(out, want.astype(np.float32))


@assume_host(stream_bytes=360)
def test_out_may_overlap_an_operand():
    operands, want = transform_inputs("Pmn", 4, 2, 3, 4)
    assert_near(ao_to_mo_transform(*operands, layout="Pmn", out=operands[0].numpy()[2:, :3]), want, 1e-14)


ERI, OCC, VIR = np.ones((4, 4, 5)), np.ones((4, 2)), np.ones((4, 3))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((ERI, OCC.T, VIR), {}, r"C_occ and C_vir.*\(2, 4\) and \(4, 3\)"),
        ((ERI, OCC[:, 0], VIR), {}, "C_occ and C_vir"),
        ((ERI.T, OCC, VIR), {}, "would fit layout='Pmn'"),
        ((ERI, OCC, VIR), {"layout": "Pmn"}, "would fit layout='mnP'"),
        ((ERI, OCC, VIR), {"layout": "packed"}, r"must be \(naux, npair\)"),
        ((ERI, OCC, VIR), {"layout": "mPn"}, "layout must be"),
        ((ERI[None], OCC, VIR), {}, r"eri has shape \(1, 4, 4, 5\)"),
        ((np.ones((5, 16)), OCC, VIR), {}, r"must be \(naux, 10\)"),
        ((np.ones((10, 5)), OCC, VIR), {}, "pass its transpose"),
        ((ERI, OCC, VIR), {"out": np.empty((3, 2, 5))}, "out has shape"),
        ((ERI, OCC, VIR), {"out": np.empty((2, 3, 5), np.float32)}, "cannot hold a float64"),
        ((ERI, OCC, VIR), {"out": np.broadcast_to(0.0, (2, 3, 5))}, "read-only"),
        ((ERI, OCC, VIR), {"out": torch.zeros(5).double().expand(2, 3, 5)}, "broadcast"),
        ((ERI, torch.ones(4, 2, requires_grad=True), VIR), {"out": np.empty((2, 3, 5))}, "gradient"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(EinsumError, match=message):
        ao_to_mo_transform(*arguments, **options)
