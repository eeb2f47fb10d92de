"""The (T) correction, against whole six-index arrays and against PySCF."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.chemistry.oracles import least_bytes
from tests.chemistry.test_memory import allocated_bytes
from tests.chemistry.triples_cases import triples_inputs, triples_oracle
from trntensor import BackendError, EinsumError, use_backend
from trntensor.cc.triples import _choose_tiles, triples_energy
from trntensor.cc.triples_tiles import Tiles, candidates
from trntensor.chemistry.call import start_call
from trntensor.nki import profile
from trntensor.runtime.ranks import SOLO

IRREPS = [0, 1, 1, 2], [0] * 6 + [1] * 3 + [2] * 5 + [3] * 4


def with_tiles(monkeypatch, tiles):
    """Small inputs would never be cut, since one tile is quickest."""
    monkeypatch.setattr("trntensor.cc.triples.candidates", lambda *_: [tiles])


@pytest.mark.parametrize(("nocc", "nvir"), [(0, 3), (3, 0), (1, 4), (4, 1), (2, 2), (4, 17)])
def test_random_amplitudes(nocc, nvir):
    inputs = triples_inputs(nocc, nvir)
    assert triples_energy(*inputs) == pytest.approx(triples_oracle(*inputs), rel=1e-12, abs=1e-16)


@pytest.mark.parametrize(
    ("backend", "options", "error"),
    [
        ("pytorch", {"dtype": "float32"}, 1e-6),
        ("pytorch", {"precision": "dd"}, 1e-13),
        ("pytorch", {"precision": "kahan", "dtype": "float32"}, 1e-6),
        pytest.param("emulator", {"precision": "dd"}, 1e-12, marks=pytest.mark.slow),
    ],
)
def test_backends_and_precisions(backend, options, error):
    inputs = triples_inputs(2, 5)
    with use_backend(backend):
        assert triples_energy(*inputs, **options) == pytest.approx(triples_oracle(*inputs), rel=error)


@pytest.mark.parametrize(
    ("backend", "dtype", "error"),
    [("pytorch", "float64", 1e-12), pytest.param("emulator", "float32", 2e-6, marks=pytest.mark.slow)],
)
def test_ragged_tiles_in_every_pattern(backend, dtype, error, monkeypatch):
    with_tiles(monkeypatch, Tiles((0,) * 2, (0,) * 5, 2))
    inputs = triples_inputs(2, 5)
    with use_backend(backend):
        assert triples_energy(*inputs, dtype=dtype) == pytest.approx(triples_oracle(*inputs), rel=error)


@pytest.mark.parametrize("order", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_tiles_by_irrep(order, monkeypatch):
    """In the subgroup, irreps 0 and 2 are one, and their orbitals are not neighbours."""
    ids = (tuple(irrep % order for irrep in each) for each in IRREPS)
    tiles = Tiles(*ids, 11 if order == 2 else 4)
    assert tiles in candidates(*IRREPS, 128) or order == 4
    with_tiles(monkeypatch, tiles)
    inputs = triples_inputs(4, 18, irreps=IRREPS)
    assert triples_energy(*inputs, irreps=IRREPS) == pytest.approx(triples_oracle(*inputs), rel=1e-12)


@pytest.mark.parametrize("irreps", [None, ([0, 1, 0, 0, 1, 0, 1], [0, 0, 1])])
def test_groups_of_occupied_orbitals(irreps, monkeypatch):
    tiles = Tiles(*map(tuple, irreps or ([0] * 7, [0] * 3)), 3)
    monkeypatch.setattr("trntensor.cc.triples._choose_tiles", lambda *_: (tiles, 3, 0))
    inputs = triples_inputs(7, 3, irreps=irreps)
    assert triples_energy(*inputs, irreps=irreps) == pytest.approx(triples_oracle(*inputs), rel=1e-12)


def meta_inputs(nocc, nvir, naux):
    sizes = {"o": nocc, "v": nvir, "N": naux}
    shapes = ([sizes[axis] for axis in axes] for axes in ("ov", "oovv", "Noo", "Nov", "Nvv", "o", "v"))
    return [torch.empty(shape, dtype=torch.float64, device="meta") for shape in shapes]


def test_symmetry_saves_most_of_the_work():
    """The irreps are about those of benzene in cc-pVDZ."""
    sizes = (4, 2, 1, 1, 0, 1, 3, 3), (18, 16, 8, 5, 6, 8, 15, 17)
    irreps = [[irrep for irrep, size in enumerate(each) for _ in range(size)] for each in sizes]
    call = start_call("(T)", (), torch.float64, None, "fast", None)
    tiles, *_ = _choose_tiles(call, SOLO, irreps, 420, None)
    assert 6 * tiles.count * tiles.edge**3 * sum(tiles.depths) < 15**3 * 93**3 * 108 / 3


@pytest.mark.slow
def test_the_modelled_time_is_near_the_tensor_engines_limit():
    from benchmarks.modelled_triples import row

    *_, ratio, kernels, instructions, _ = row(30, 250, 900, "trn2")
    assert float(ratio) <= 1.5 and int(kernels) <= 8 and int(instructions.replace(",", "")) < 20_000


def test_large_integrals_are_grouped_before_the_tiles_shrink():
    with use_backend("emulator"):
        call = start_call("(T)", (), torch.float32, None, "fast", None)
    tiles, group, _ = _choose_tiles(call, SOLO, ([0] * 40, [0] * 400), 1200, call.device)
    assert tiles.edge == 200 and 4 <= group < 40


def test_operands_go_up_once_and_each_triple_is_one_launch():
    inputs = meta_inputs(3, 6, 5)
    assert math.isnan(triples_energy(*inputs))
    with profile() as report:
        triples_energy(*inputs, dtype="float32")
    assert report.to_device_bytes == 4 * sum(each.numel() for each in inputs)
    assert [launch.kernel for launch in report.launches].count("triples") == 7


@pytest.mark.slow
def test_a_memory_limit_holds_with_integrals_on_disk(tmp_path):
    inputs = triples_inputs(2, 72)
    want = triples_oracle(*inputs)
    np.save(tmp_path / "b_vv.npy", inputs[4].numpy())
    inputs[4] = np.load(tmp_path / "b_vv.npy", mmap_mode="r")
    least = least_bytes(lambda limit: triples_energy(*inputs, memory_limit=limit))
    assert least < 2 * 72**3 * 8  # the ov^3 integrals
    for limit in (least, 3 * least):
        got = []
        assert allocated_bytes(lambda: got.append(triples_energy(*inputs, memory_limit=limit))) <= limit  # noqa: B023
        assert got == [pytest.approx(want, rel=1e-12)]


@pytest.fixture(scope="module")
def water():
    pyscf = pytest.importorskip("pyscf")
    from pyscf import cc, lib

    atoms = "O 0 0 0.117; H 0 0.757 -0.467; H 0 -0.757 -0.467"
    mf = pyscf.M(atom=atoms, basis="6-31g", symmetry=True, verbose=0).RHF().density_fit().run(conv_tol=1e-11)
    solver = cc.CCSD(mf, frozen=1).run(conv_tol=1e-6)
    eris, c = solver.ao2mo(), mf.mo_coeff[:, 1:]
    b = c.T @ lib.unpack_tril(mf.with_df._cderi) @ c
    o, v, ids = slice(4), slice(4, None), mf.get_orbsym()[1:]
    inputs = solver.t1, solver.t2, b[:, o, o], b[:, o, v], b[:, v, v], eris.mo_energy[o], eris.mo_energy[v]
    return inputs, (ids[o], ids[v]), solver.ccsd_t(eris=eris)


@pytest.mark.slow
def test_water_agrees_with_pyscf(water):
    inputs, irreps, want = water
    assert want < -5e-4
    assert triples_energy(*inputs, irreps=irreps) == pytest.approx(want, abs=1e-10)
    with use_backend("emulator"):
        assert triples_energy(*inputs, dtype="float32") == pytest.approx(want, abs=1e-8)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {1: torch.zeros(2, 2, 3, 4)},
            {},
            r"t2 has shape \(2, 2, 3, 4\), and must be \(o, o, v, v\), .* v = 3",
        ),
        ({4: torch.zeros(3, 3)}, {}, "b_vv has shape"),
        ({0: torch.zeros(2, 3, dtype=torch.complex64)}, {}, "t1 is complex64"),
        ({5: torch.ones(2) * 9}, {}, "gap"),
        ({}, {"dtype": "bfloat16"}, "float32 or float64"),
        ({}, {"irreps": ([0], [0, 0, 0])}, "2 occupied and the 3 virtual"),
        ({}, {"irreps": ([0, 8], [0, 0, 0])}, "from 0 to 7"),
        ({}, {"irreps": "C2v"}, "two lists"),
        ({}, {"irreps": ([0, 1], [0, 0, 1])}, "not these orbitals' irreps"),
        ({}, {"memory_limit": 1000}, "the least that would do"),
    ],
)
def test_bad_input_is_refused_by_name(change, options, message):
    inputs = dict(enumerate(triples_inputs(2, 3))) | change
    with pytest.raises(EinsumError, match=message):
        triples_energy(*inputs.values(), **options)


def test_float64_is_not_narrowed():
    with use_backend("emulator"), pytest.raises(BackendError, match="dd"):
        triples_energy(*triples_inputs(2, 3))


@pytest.mark.slow
def test_ranks_share_the_triples(tmp_path):
    command = [sys.executable, "-m", "tests.chemistry.triples_ranks", str(tmp_path / "rendezvous")]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stderr
