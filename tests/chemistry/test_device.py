"""The chemistry calls on the emulated device: which kernels run, and what crosses the link."""

import numpy as np
import pytest
import torch

import trntensor
from tests.chemistry.oracles import (
    LAYOUTS,
    assert_near,
    energy,
    energy_inputs,
    least_bytes,
    pair_energies,
    transform_inputs,
)
from trntensor import BackendError, EinsumError, ao_to_mo_transform, mp2_energy, mp2_pair_energies, to_xla
from trntensor.nki import profile
from trntensor.nki.device import is_resident


def resident(*tensors, **options):
    with trntensor.use_backend("emulator"):
        return [to_xla(tensor, **options) for tensor in tensors]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_pipeline_uploads_each_input_once_and_downloads_a_scalar(layout):
    operands, b = transform_inputs(layout, 9, 3, 6, 10, torch.float32)
    _, *eps = energy_inputs(3, 6, 1, torch.float32)
    with profile() as report:
        *there, eps_occ, eps_vir = map(to_xla, (*operands, *eps))
        result = mp2_energy(ao_to_mo_transform(*there, layout=layout), eps_occ, eps_vir)
        assert is_resident(result) and report.from_device_bytes == 0
        value = trntensor.from_xla(result)
    assert report.to_device_bytes == sum(x.nbytes for x in (*operands, *eps))
    assert report.from_device_bytes == 4
    assert_near(value, energy(b, *eps), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("blocked", [False, True])
def test_host_operands_run_on_kernels_and_give_host_results(dtype, blocked):
    operands, b = transform_inputs("packed", 6, 2, 4, 3, dtype)
    inputs = energy_inputs(3, 4, 5, dtype)
    cases = [
        (lambda limit: ao_to_mo_transform(*operands, memory_limit=limit), b),
        (lambda limit: mp2_energy(*inputs, memory_limit=limit), energy(*inputs)),
        (lambda limit: torch.stack(mp2_pair_energies(*inputs, memory_limit=limit)), pair_energies(*inputs)),
    ]
    for call, want in cases:
        with profile() as report:
            got = call(least_bytes(call) if blocked else None)
        assert got.is_cpu and report.launches
        assert_near(got, want, 2e-2 if dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("pytorch", "fast"), ("auto", "fast"), ("emulator", "kahan"), ("emulator", "dd")],
)
@pytest.mark.parametrize("layout", ["mnP", "packed"])
def test_one_resident_operand_makes_the_result_resident(backend, precision, layout):
    (eri, c_occ, c_vir), want = transform_inputs(layout, 5, 2, 3, 4, torch.float32)
    _, eps_occ, eps_vir = energy_inputs(2, 3, 1)
    with trntensor.use_backend(backend):
        b = ao_to_mo_transform(eri.numpy(), *resident(c_occ), c_vir, layout=layout, precision=precision)
        result = mp2_energy(b, eps_occ, eps_vir.numpy(), precision=precision)
        pairs = mp2_pair_energies(b, eps_occ, eps_vir, precision=precision)
    assert is_resident(b) and is_resident(result) and result.dtype == b.dtype == torch.float32
    assert_near(b, want, 1e-5)
    assert_near(result, energy(want, eps_occ, eps_vir), 1e-5)
    assert all(part.is_cpu for part in pairs)
    assert_near(torch.stack(pairs), pair_energies(want, eps_occ, eps_vir), 1e-5)


def test_resident_work_in_blocks():
    operands, want = transform_inputs("Pmn", 5, 3, 3, 3, torch.float32)
    _, *eps = energy_inputs(3, 3, 1, torch.float32)
    there = resident(*operands)
    with profile() as report:

        def transform(limit):
            return ao_to_mo_transform(*there, layout="Pmn", memory_limit=limit)

        b = transform(least_bytes(transform))
        result = mp2_energy(b, *eps, memory_limit=least_bytes(lambda n: mp2_energy(b, *eps, memory_limit=n)))
    assert is_resident(b) and is_resident(result) and len(report.launches) >= 3 + 6
    assert_near(result, energy(want, *eps), 1e-5)


@pytest.mark.parametrize("split", [False, True])
def test_dd_keeps_float64_with_the_products_on_the_chip(split):
    operands, want = transform_inputs("packed", 5, 2, 3, 4)
    _, *eps = energy_inputs(2, 3, 1)
    if split:
        operands = resident(*operands, precision="dd")
    with profile() as report:
        b = ao_to_mo_transform(*operands, precision="dd")
        transform_launches = len(report.launches)
        result = mp2_energy(b, *eps, precision="dd")
    assert 0 < transform_launches < len(report.launches)
    assert is_resident(b) == is_resident(result) == split
    assert_near(b, want, 1e-13)
    assert_near(result, energy(want, *eps), 1e-13)


def test_float64_is_never_narrowed_silently():
    operands, b = transform_inputs("mnP", 4, 2, 2, 3)
    inputs = energy_inputs(2, 3, 4)
    with profile() as report:
        for function, arguments in ((ao_to_mo_transform, operands), (mp2_energy, inputs)):
            with pytest.raises(BackendError, match='precision="dd".*dtype='):
                function(*arguments)
        assert_near(mp2_energy(*inputs, precision="kahan"), energy(*inputs), 1e-13)
        assert not report.launches
        assert_near(mp2_energy(*inputs, dtype=torch.float32), energy(*inputs), 1e-5)
        assert_near(ao_to_mo_transform(*operands, dtype="f32"), b, 1e-5)


def test_resident_orbital_energies_are_checked_too():
    b, eps_occ, eps_vir = resident(*energy_inputs(2, 3, 4, torch.float32))
    with trntensor.use_backend("emulator"), pytest.raises(EinsumError, match="gap"):
        mp2_energy(b, eps_occ.add_(5), eps_vir)


@pytest.mark.parametrize("backend", ["emulator", "pytorch"])
def test_a_small_gap_far_from_zero_keeps_its_digits(backend):
    b = energy_inputs(2, 2, 3, torch.float32)[0]
    eps = np.array([-1e-4, -2e-4]) - 300, np.array([1e-4, 3e-4]) - 300
    with trntensor.use_backend(backend):
        assert_near(mp2_energy(*resident(b), *eps), energy(b, *eps), 1e-5)


@pytest.mark.parametrize("is_there", [False, True])
def test_gradients_flow_through_the_kernels(is_there):
    operands, _ = transform_inputs("packed", 4, 2, 3, 3, torch.float32)
    inputs = [x.requires_grad_() for x in (*operands, *energy_inputs(2, 3, 1, torch.float32)[1:])]

    def pipeline(eri, c_occ, c_vir, eps_occ, eps_vir):
        return mp2_energy(ao_to_mo_transform(eri, c_occ, c_vir), eps_occ, eps_vir)

    wanted = torch.autograd.grad(pipeline(*inputs), inputs)
    with profile() as report:
        result = trntensor.from_xla(pipeline(*(resident(*inputs) if is_there else inputs)))
        forward_launches = len(report.launches)
        found = torch.autograd.grad(result, inputs)
    assert len(report.launches) > forward_launches
    for got, want in zip(found, wanted, strict=True):
        assert_near(got, want, 1e-4)


def test_vmap_keeps_results_resident():
    b, *eps = energy_inputs(2, 3, 4, torch.float32)
    with trntensor.use_backend("emulator"):
        got = torch.vmap(mp2_energy, (0, None, None))(*resident(torch.stack((b, 2 * b))), *eps)
    assert is_resident(got)
    assert_near(got, energy(b, *eps) * np.array([1, 16]), 1e-5)


def test_meta_tensors_give_the_same_profile():
    operands, _ = transform_inputs("Pmn", 9, 3, 6, 10, torch.float32)
    inputs = (*operands, *energy_inputs(3, 6, 1, torch.float32)[1:])
    reports = []
    for place in ("cpu", "meta"):
        *there, eps_occ, eps_vir = (x.to(place) for x in inputs)
        with profile() as report:
            result = mp2_energy(ao_to_mo_transform(*there, layout="Pmn"), eps_occ, eps_vir)
        assert result.device.type == place
        reports.append((report.seconds, report.to_device_bytes, report.from_device_bytes))
    assert reports[0] == reports[1]
