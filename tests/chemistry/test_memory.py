"""The chemistry calls under a memory limit, and on files."""

import h5py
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
from tests.watching import watching
from trntensor import EinsumError, MemoryLimitError, ao_to_mo_transform, mp2_energy, mp2_pair_energies
from trntensor.chemistry.call import start_call
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.pair_sums import pair_sums
from trntensor.runtime.machine import assume_host
from trntensor.runtime.ranks import Ranks


@pytest.fixture(params=["memmap", "h5py"])
def store(request, tmp_path):
    with h5py.File(tmp_path / "store.h5", "w") as file:

        def put(name, values):
            if request.param == "h5py":
                return file.create_dataset(name, data=values)
            np.save(tmp_path / f"{name}.npy", values)
            return np.load(tmp_path / f"{name}.npy", mmap_mode="r+")

        yield put


def allocated_bytes(call):
    """The most that the pool and torch's allocator held together, at worst, during a call."""
    trntensor.release_workspace()
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([0, *(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))])
    return held.max() + trntensor.workspace_info()["peak_bytes"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_from_disk_to_disk_within_a_tenth_of_the_integrals(store, layout):
    (eri, c_occ, c_vir), want = transform_inputs(layout, 40, 10, 30, 300)
    _, eps_occ, eps_vir = energy_inputs(10, 30, 1)
    limit = 300 * 40 * 41 * 4 // 8 if layout == "packed" else eri.nbytes // 10
    stored, b = store("eri", eri.numpy()), store("b", np.full(want.shape, np.nan))
    options = {"layout": layout, "memory_limit": limit, "out": b}
    assert allocated_bytes(lambda: ao_to_mo_transform(stored, c_occ, c_vir, **options)) <= limit
    assert_near(b[...], want, 1e-13)
    results = []
    assert (
        allocated_bytes(lambda: results.append(mp2_energy(b, eps_occ, eps_vir, memory_limit=limit))) <= limit
    )
    assert_near(results[0], energy(want, eps_occ, eps_vir), 1e-13)


@pytest.mark.parametrize("precision", ["fast", "kahan", "dd"])
def test_the_least_limit_is_enough_and_is_the_least(store, precision):
    (eri, c_occ, c_vir), b = transform_inputs("packed", 24, 2, 20, 4, torch.float32)
    _, eps_occ, eps_vir = energy_inputs(2, 20, 1)
    stored, out = store("eri", eri.numpy()), store("b", np.zeros(b.shape, np.float32))
    calls = [
        lambda limit: ao_to_mo_transform(
            stored, c_occ, c_vir, precision=precision, memory_limit=limit, out=out
        ),
        lambda limit: mp2_energy(out, eps_occ, eps_vir, precision=precision, memory_limit=limit),
    ]
    for call, want in zip(calls, (b, energy(b, eps_occ, eps_vir)), strict=True):
        least = least_bytes(call)
        assert_near(call(least)[...], want, 1e-5)
        with pytest.raises(MemoryLimitError):
            call(least - 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_limit_below_one_pair_slices_the_virtuals(store, dtype):
    b, eps_occ, eps_vir = energy_inputs(2, 53, 150, dtype)
    stored, limit, results = store("b", b.numpy()), b[0].nbytes * 2 // 3, []

    def run():
        results.extend(mp2_pair_energies(stored, eps_occ, eps_vir, memory_limit=limit))

    assert allocated_bytes(run) <= limit
    assert_near(torch.stack(results), pair_energies(b, eps_occ, eps_vir), 100 * torch.finfo(dtype).eps)


def test_two_spins_in_slices():
    (b, *eps), (b2, *eps2) = energy_inputs(2, 41, 40), energy_inputs(3, 30, 40, seed=1)
    call = start_call("pairs", [b], b.dtype, None, "fast", "20KiB")
    got = pair_sums(call, Ranks(), Orbitals(b, *eps), Orbitals(b2, *eps2))[0]
    d = (eps[0][:, None] - eps[1])[:, :, None, None] + (eps2[0][:, None] - eps2[1])
    assert_near(got, (torch.einsum("iaP,jbP->iajb", b, b2) ** 2 / d).sum((1, 3)), 1e-13)


def test_gradients_flow_past_stored_operands(store):
    (eri, c_occ, c_vir), _ = transform_inputs("packed", 5, 2, 3, 4)
    b, eps_occ, eps_vir = energy_inputs(2, 3, 4)
    stored_eri, stored_b = store("eri", eri.numpy()), store("b", b.numpy())
    assert torch.autograd.gradcheck(
        lambda c: ao_to_mo_transform(stored_eri, c, c_vir), c_occ.requires_grad_()
    )
    assert torch.autograd.gradcheck(lambda eps: mp2_energy(stored_b, eps, eps_vir), eps_occ.requires_grad_())


def test_out_must_not_be_the_file_being_read(store):
    eri = store("eri", np.ones((3, 3, 4)))
    with pytest.raises(EinsumError, match="overlaps eri"):
        ao_to_mo_transform(eri, np.eye(3), np.eye(3), out=eri)


def test_short_free_memory_shrinks_the_blocks_or_refuses():
    inputs = energy_inputs(16, 60, 200)
    want = energy(*inputs)
    assert allocated_bytes(lambda: mp2_energy(*inputs)) > 3e5
    with assume_host(unchecked_bytes=0, free_bytes=2 * 10**5):
        assert allocated_bytes(lambda: assert_near(mp2_energy(*inputs), want, 1e-13)) <= 2 * 10**5
    with (
        assume_host(unchecked_bytes=0, free_bytes=200),
        pytest.raises(MemoryLimitError, match="the free memory is 200 B"),
    ):
        mp2_energy(*inputs)


def test_an_interrupt_returns_the_workspace():
    def interrupt(*arguments):
        assert trntensor.workspace_info()["in_use_bytes"] > 0
        raise KeyboardInterrupt

    with watching(interrupt), pytest.raises(KeyboardInterrupt):
        mp2_energy(*energy_inputs(8, 400, 4), memory_limit=2**20)
    assert trntensor.workspace_info()["in_use_bytes"] == 0


def test_a_compressed_b_is_read_once(tmp_path, monkeypatch):
    inputs, reads, read = energy_inputs(12, 9, 20), [], h5py.Dataset.read_direct
    monkeypatch.setattr(h5py.Dataset, "read_direct", lambda *args: reads.append(args[1].size) or read(*args))
    with h5py.File(tmp_path / "b.h5", "w") as file, assume_host(pair_rows=18):
        b = file.create_dataset("b", data=inputs[0], chunks=(12, 9, 2), compression="gzip")
        assert_near(mp2_energy(b, *inputs[1:]), energy(*inputs), 1e-13)
    assert sum(reads) == inputs[0].numel()
