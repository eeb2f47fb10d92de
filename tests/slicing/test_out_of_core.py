import sys

import h5py
import numpy as np
import pytest
import torch

from benchmarks.harness import peak_growth_bytes
from trntensor import EinsumError, einsum


@pytest.fixture(params=["memmap", "h5py"])
def store(request, tmp_path):
    """A function that writes an array to disk and opens it."""
    with h5py.File(tmp_path / "data.h5", "w") as file:

        def store(array):
            name = f"array{len(file) + len(list(tmp_path.iterdir()))}"
            if request.param == "h5py":
                return file.create_dataset(name, data=array)
            mapped = np.memmap(tmp_path / name, array.dtype, "w+", shape=array.shape)
            mapped[...] = array
            return mapped

        yield store


def whole(*shape, dtype=np.float64):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "f2", "i4", "c8", "g"])
@pytest.mark.parametrize(
    "options",
    [{}, {"memory_limit": 20_000}, {"unroll": {"j": [slice(0, None, 2), slice(1, None, 2)], "k": 7}}],
)
def test_operands_and_out_on_disk(store, dtype, options):
    a, b = whole(30, 20, 9, dtype=dtype), whole(20, 25, dtype=dtype)
    want = np.einsum("ijl,jk->kil", a, b)
    np.testing.assert_array_equal(einsum("ijl,jk->kil", store(a), store(b), **options), want)
    out = store(np.ones_like(want))
    assert einsum("ijl,jk->kil", store(a), b, out=out, beta=2, **options) is out
    np.testing.assert_array_equal(out[...], want + 2)


@pytest.mark.parametrize("precision", ["kahan", "dd"])
def test_every_precision_reads_from_disk(store, precision):
    a = store(np.float32([2**30, 1, -(2**30)]))
    assert (
        einsum("k->", a, precision=precision, unroll={"k": 1}) == einsum("k->", a, precision=precision) == 1
    )


def test_out_may_be_the_stored_operand(store):
    a = whole(8, 8)
    held = store(a)
    einsum("ij,jk->ki", held, held, out=held, beta=1, unroll={"i": 3})
    np.testing.assert_array_equal(held[...], (a @ a).T + a)


def test_a_stored_operand_takes_part_in_a_gradient(store):
    a, x = whole(8, 5), torch.ones(5, dtype=torch.float64, requires_grad=True)
    einsum("ij,j->", store(a), x, unroll={"i": 3}).backward()
    assert x.grad.tolist() == a.sum(0).tolist()


def test_a_copy_on_write_map_keeps_its_changes(tmp_path):
    np.zeros(2**19).tofile(tmp_path / "zeros")
    changed = np.memmap(tmp_path / "zeros", float, "c")
    changed[:] = 1
    assert einsum("i->", changed, memory_limit="1MB") == changed.sum() == 2**19


def test_a_read_only_file_is_refused_as_out(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["out"] = np.zeros(2)
    with h5py.File(tmp_path / "data.h5") as file, pytest.raises(EinsumError, match="read-only"):
        einsum("i->i", np.ones(2), out=file["out"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
def test_a_file_is_never_resident_whole(store):
    a = store(np.ones((2048, 4096)))
    einsum("ij,j->i", a, np.ones(4096), memory_limit="4MiB")  # drops the pages that filling it touched
    results = []
    assert (
        peak_growth_bytes(lambda: results.append(einsum("ij,i->j", a, np.ones(2048), memory_limit="4MiB")))
        < 2**24
    )
    assert (results[0] == 2048).all()
