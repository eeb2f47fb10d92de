"""The reader of many frames: trajectories as programs write them, damaged ones, and the limits."""

import io
import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.test_xyz import ATOMS, EXPECTED, SAME, WATER
from trntensor import read_frames
from trntensor.chemistry import xyz_index
from trntensor.chemistry.xyz import XYZError

GEOMETRIES = [
    [("O", (0, 0, 0.125)), ("H", (0, 0.75, -0.5)), ("H", (0, -0.75, -0.5))],
    [("He", (1.5, 0, 0))],
    [("Li", (0, 0, 0)), ("H", (0.25, 0, 1.5))],
]
COMMENTS = {
    "xtb": " energy: -5.07036{n}761845 gnorm: 0.007212 xtb: 6.7.1",
    "crest": "        -5.0705{n}444",
    "ase": 'Properties=species:S:1:pos:R:3 energy=-14.2{n} pbc="F F F"',
    "orca": "Coordinates from ORCA-job scan E -76.32{n}",
    "orca md": "# ORCA AIMD Position Step {n}, t={n}.00 fs, E_Pot=-76.609 Hartree, Unit is Angstrom",
    "cp2k": " i = {n:8}, time = {n:8}.500, E = -17.1610244940",
    "open babel": "",
    "numbered": "{n}",
    "a whole energy": "-{n}.000000",
}


def trajectory(comment="step {n}", between="", geometries=GEOMETRIES):
    return between.join(
        f"{len(atoms):5}\n{comment.format(n=n)}\n"
        + "".join(f"{symbol:2} {x:14.8f} {y:14.8f} {z:14.8f}\n" for symbol, (x, y, z) in atoms)
        for n, atoms in enumerate(geometries)
    )


def frames_of(text, unit=None):
    return read_frames(io.BytesIO(text if isinstance(text, bytes) else text.encode()), unit)


def atoms_of(text, unit=None):
    return [molecule.for_pyscf() for molecule in frames_of(text, unit)]


@pytest.mark.parametrize("comment", COMMENTS.values(), ids=COMMENTS)
def test_programs_trajectories(comment):
    for between in ("", "\n \n", ">\n", "\ufeff", "Next conformer\n"):
        assert atoms_of(trajectory(comment, between)) == GEOMETRIES
    assert atoms_of(trajectory(comment).rstrip()) == GEOMETRIES


def test_whatever_is_one_molecule_is_one_frame():
    for name, text in SAME.items():
        assert atoms_of(text) == [EXPECTED], name
    assert atoms_of(ATOMS + WATER) == [EXPECTED] * 2


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    order=st.lists(st.integers(0, 2), min_size=1, max_size=8),
    comment=st.sampled_from(list(COMMENTS.values())),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    read_bytes=st.integers(24, 200),
)
def test_frames_and_line_numbers_do_not_depend_on_the_blocks(order, comment, newline, encoding, read_bytes):
    geometries = [GEOMETRIES[i] for i in order]
    text = "# title\n" + trajectory(comment, geometries=geometries)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xyz_index, "_READ_BYTES", read_bytes)
        frames = frames_of(text.replace("\n", newline).encode(encoding))
    assert [frames[i].for_pyscf() for i in reversed(range(len(frames)))] == geometries[::-1]
    assert frames[-1].atoms[-1].line == (text.count("\n") - 1) * (1 + (newline == "\n\n")) + 1


def test_a_file_cut_anywhere_gives_whole_frames_or_an_error():
    text = trajectory(geometries=[GEOMETRIES[0]] * 2)
    for end in range(len(text) // 2 + 5, len(text) - 1):
        frames = frames_of(text[:end])
        assert frames[0].for_pyscf() == GEOMETRIES[0]
        with pytest.raises(XYZError, match="line"):
            frames[1]
    with pytest.raises(XYZError, match="line 10: the file seems cut off, in the coordinate '-0.5'"):
        frames_of(text[:-8])[1]


def test_a_damaged_frame_spoils_no_other(tmp_path):
    (path := tmp_path / "md.xyz").write_text(WATER + WATER[:-18] + WATER.replace("0.125", "NaN") + WATER)
    with read_frames(path) as frames:
        assert len(frames) == 4 and frames[0].for_pyscf() == frames[-1].for_pyscf() == EXPECTED
        for frame, message in (
            (1, "line 6: the atom count is 3, but 2"),
            (2, "line 12: the coordinate 'NaN'"),
        ):
            with pytest.raises(XYZError, match=f"md.xyz: {message}"):
                frames[frame]
        with pytest.raises(IndexError, match="from 0 to 3"):
            frames[4]


def test_each_frame_has_its_own_charge_and_unit():
    frames = frames_of("1\ncharge=1 units=bohr\nLi 0 0 2\n1\ncharge=-1 units=angstrom\nH 0 0 2\n")
    assert [molecule.stated[0].value for molecule in frames] == [1, -1]
    assert [molecule.atoms[0].position[2] for molecule in frames] == pytest.approx([1.058354, 2])
    assert atoms_of("# units=nm\n" + 2 * "1\n\nH 0 0 2\n") == [[("H", (0, 0, 20))]] * 2


def test_a_unit_is_never_guessed_from_another_frame():
    plain, declared = "1\n\nH 0 0 2\n", "1\nunits=bohr\nH 0 0 2\n"
    with pytest.raises(XYZError, match="line 7: this frame has no unit"):
        frames_of(declared + 2 * plain)[2]
    joined = frames_of(2 * plain + "# units=bohr\n" + plain)
    for frame, message in ((1, "between two frames"), (2, "has no unit")):
        with pytest.raises(XYZError, match=message):
            joined[frame]
    assert frames_of(declared + plain, "bohr")[1].atoms[0].position[2] == pytest.approx(1.058354)


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, trajectory().encode())
    os.close(writer)
    with open(reader, "rb") as file:
        frames = read_frames(file)
    assert [molecule.for_pyscf() for molecule in frames] == GEOMETRIES


def test_a_file_may_grow_but_not_be_rewritten(tmp_path):
    (path := tmp_path / "running.xyz").write_text(3 * WATER)
    with read_frames(path) as frames:
        path.write_text(5 * WATER)
        assert len(frames) == 3 and frames[2].for_pyscf() == EXPECTED
    path.write_text(5000 * WATER)
    with read_frames(path) as frames:
        path.write_text(5000 * WATER.replace("0.125", "0.126"))
        with pytest.raises(XYZError, match="rewritten"):
            frames[2500]


def test_a_long_file_is_not_held(tmp_path):
    (path := tmp_path / "long.xyz").write_text(4000 * ("60\n\n" + 20 * ATOMS) + WATER)
    tracemalloc.start()
    with read_frames(path) as frames:
        assert len(frames) == 4001 and frames[-1].atoms[-1].line == 4000 * 62 + 5
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 3


def test_limits(tmp_path, monkeypatch):
    (path := tmp_path / "huge.xyz").write_text(WATER)
    os.truncate(path, xyz_index.MAX_TRAJECTORY_BYTES + 1)  # a hole, which takes no space
    with pytest.raises(XYZError, match="huge.xyz: .* limit of 16 GiB"):
        read_frames(path)
    with pytest.raises(XYZError, match="line 6: the frame here .* limit of 1 MiB"):
        frames_of(WATER + "70000\n\n" + 30000 * ATOMS)
    for data, message in ((b"\n", "empty"), (b"", "empty"), (b"PK\x03\x04\0\0" + b"x" * 50, "not a text")):
        with pytest.raises(XYZError, match=message):
            frames_of(data)
    monkeypatch.setattr(xyz_index, "MAX_FRAMES", 3)
    assert len(frames_of(3 * WATER)) == 3
    with pytest.raises(XYZError, match="more frames than the limit of 3"):
        frames_of(4 * WATER)
