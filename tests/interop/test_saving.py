"""Results go through a default `torch.load`, and a damaged file is refused."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import trntensor
from trntensor import BlockTensor, CPResult, EinsumError, Leg, TTResult, TuckerResult, saved

rng = np.random.default_rng(0)
LEG = Leg([1, 0, 1, 2])


def normal(*shape):
    return rng.standard_normal(shape)


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def dense(value):
    return value.to_dense() if isinstance(value, BlockTensor) else value.reconstruct()


def pairs(kind=np.asarray):
    whole = BlockTensor(kind(normal(4, 4, 4, 4)), [LEG, LEG, -LEG, -LEG], atol=np.inf)
    return whole.symmetrize("ijab=-jiab=-ijba")


MAKERS = {
    "cp": lambda kind: trntensor.cp_decompose(kind(normal(3, 4, 2)), 2, max_iter=2),
    "tucker": lambda kind: trntensor.tucker_decompose(kind(normal(3, 4, 2)), (2, 2, 2)),
    "tt": lambda kind: trntensor.tt_decompose(kind(normal(3, 4, 2) + 1j), 2),
    "folded": pairs,
    "factor": lambda kind: pairs(kind).qr([0, 2])[0],
    "no one charge": lambda kind: trntensor.einsum("ijab,ik->kjab", pairs(kind), kind(normal(4, 2))),
    "charged": lambda kind: BlockTensor(kind(normal(2, 3)), [-Leg({(1, 1): 2}, (0, 2)), 3], charge=(-1, 1)),
    "packed": lambda kind: BlockTensor(kind(normal(2, 6)), [2, 3, 3], symmetry="Pmn=Pnm"),
    "empty": lambda kind: BlockTensor(kind(np.zeros(2)), [Leg({1: 2}, "C2v")]),
}


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize("name", MAKERS)
def test_round_trips(name, kind):
    value = MAKERS[name](kind)
    for again in (reloaded({"x": value})["x"], pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
        assert repr(again) == repr(value) and type(dense(again)) is type(dense(value))
        assert getattr(again, "structure", None) == getattr(value, "structure", None)
        np.testing.assert_allclose(dense(again), dense(value), atol=1e-14)


def test_awkward_arrays_and_other_devices():
    core = normal(1, 3, 1).astype(">f8")[:, ::-1]
    core.flags.writeable = False
    np.testing.assert_array_equal(reloaded(TTResult([core]))[0], core)
    assert reloaded(pairs(), map_location="meta").data.is_meta
    with trntensor.use_backend("emulator"):
        value = pairs(torch.tensor)
        assert torch.equal(reloaded(trntensor.to_xla(value, precision="dd")).data, value.data)


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def file_of(value, version=saved.VERSION, **changes):
    return Reduced(saved.restore, (type(value).__name__, version, value._saved() | changes))


def test_the_order_of_a_block_tensors_data_is_part_of_the_format():
    """If this fails, raise `saved.VERSION`, and go on reading the old one."""
    leg, blocks = Leg({0: 1, 1: 2}), ((0, 0, 0), (0, 1, 1), (1, 0, 1))
    fields = {"legs": (leg, leg, -leg), "charge": 0, "symmetry": None, "blocks": blocks}
    got = saved.restore("BlockTensor", 1, fields | {"data": np.arange(1.0, 10)}).to_dense()
    assert got[got != 0].tolist() == list(range(1, 10)) and got[0, 1, 2] == 3 and got[2, 0, 1] == 8
    fields = {"legs": (1, 3, 3), "charge": None, "symmetry": "Pmn=Pnm", "blocks": ((0, 0, 0),)}
    got = saved.restore("BlockTensor", 1, fields | {"data": np.arange(6.0)}).to_dense()
    assert got.tolist() == [[[0, 1, 3], [1, 2, 4], [3, 4, 5]]]


def test_damaged_files_are_refused():
    tensor, train = pairs(torch.tensor), TTResult([torch.ones(1, 2, 3), torch.ones(3, 2, 1)])
    blocks, vast = tensor._saved()["blocks"], {"charge": None, "blocks": ((0, 0, 0),)}
    cp = CPResult([torch.ones(2, 3)], torch.ones(3))
    for file, words in [
        (file_of(tensor, data=tensor.data[1:]), "not as many"),
        (file_of(tensor, data=tensor.data.long()), "floating-point"),
        (file_of(tensor, data=torch.ones(1).expand(len(tensor.data))), "contiguous"),
        (file_of(tensor, data="text"), "is a str"),
        (file_of(tensor, blocks=(*blocks, (3, 0, 0, 0))), "sector that its leg lacks"),
        (file_of(tensor, blocks=((0,),)), "each of 4 legs"),
        (file_of(tensor, blocks=blocks[::-1]), "out of order"),
        (file_of(tensor, blocks=((0, 1, 0, 1),)), "image"),
        (file_of(tensor, charge=1), "charge is not 1"),
        (file_of(tensor, legs=(LEG, 4, -LEG, -LEG), charge=None, blocks=()), "do not match"),
        (file_of(tensor, legs=(LEG, "leg")), "leg 1"),
        (file_of(tensor, legs=(2**32,) * 3, symmetry=None, data=torch.ones(0), **vast), "not as many"),
        (file_of(tensor, legs=(1, 10**6, 10**6), symmetry="Pmn=Pnm", **vast), "not as many"),
        (file_of(tensor, extra=1), "extra"),
        (file_of(LEG, direction=0), "direction"),
        (file_of(LEG, charges={0: -1}), "count"),
        (file_of(train, cores=train.cores[::-1]), "left bond"),
        (file_of(train, cores=[1]), "must be a tensor"),
        (file_of(train, relative_error="small"), "relative_error"),
        (file_of(cp, weights=torch.ones(2)), "column"),
        (file_of(train, version=2), "format 2"),
        (Reduced(saved.restore, ("os", 1, {})), "does not know"),
        (Reduced(saved.restore_array, ("text",)), "holds a str"),
    ]:
        with pytest.raises(EinsumError, match=words):
            reloaded(file)


def test_files_of_the_last_release_load_and_are_checked(monkeypatch):
    monkeypatch.delattr(saved.Saved, "__reduce_ex__")  # it pickled the fields as they were
    value = TuckerResult(torch.ones(2), [torch.ones(3, 2)], 0.5)
    assert repr(reloaded(value)) == repr(value)
    value.factors[0] = torch.ones(3, 5)
    with pytest.raises(EinsumError, match="damaged"):
        reloaded(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import trntensor; assert not {'torch', 'numpy'} & set(sys.modules); import torch",
        "import torch, trntensor",
    ],
)
def test_importing_trntensor_is_enough(imports, tmp_path):
    torch.save([pairs(), TTResult([np.ones((1, 2, 1))])], tmp_path / "results.pt")
    script = f"import sys; {imports}; print(*torch.load(sys.argv[1]), type(torch.__loader__).__name__)"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "results.pt"], text=True)
    assert "symmetry=" in printed and "TTResult(shape=(2,)" in printed and "SourceFileLoader" in printed


def test_a_core_is_replaced_as_in_a_list():
    tensor = torch.tensor(normal(3, 4, 2))
    train, total = (
        trntensor.tt_decompose(tensor, 4),
        trntensor.capture(lambda x: trntensor.einsum("ijk->", x)),
    )
    shallow = copy.copy(train)
    assert total(train) == total(train) == pytest.approx(tensor.sum()) and total.cache_info()["hits"] == 1
    train[-1] = 2 * train[-1]
    assert train.relative_error is None and total(train) == pytest.approx(2 * tensor.sum())
    torch.testing.assert_close(shallow.reconstruct(), tensor)

    first, second = train[:2]
    train[0] = first[..., :1]  # a bond changes one core at a time, and einsum would broadcast this one
    assert "ranks=(1, 2)" in repr(train)
    for use in (TTResult.reconstruct, pickle.dumps, lambda x: trntensor.einsum("ijk->", x)):
        with pytest.raises(EinsumError, match="left bond must be 1"):
            use(train)
    train[1] = second[:1]
    assert train.reconstruct().shape == (3, 4, 2)
    train[:2] = first, second
    for position, value, error in [(3, first, IndexError), (0, first[0], EinsumError), (0, "x", TypeError)]:
        with pytest.raises(error):
            train[position] = value
    torch.testing.assert_close(train.reconstruct(), 2 * tensor)
