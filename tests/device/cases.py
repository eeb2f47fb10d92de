"""Random contractions, and their float64 oracle."""

import torch
from hypothesis import strategies as st

from trntensor import from_xla

TOLERANCES = {torch.float32: 2e-5, torch.complex64: 2e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def assert_near(got, want):
    assert got.shape == want.shape
    assert (wide(from_xla(got)) - want).abs().max() <= TOLERANCES[got.dtype] * want.abs().max().clamp(min=1)


@st.composite
def calls(draw, dtypes=tuple(TOLERANCES)):
    extents = {label: draw(st.integers(1, 5)) for label in "abcde"}
    terms = draw(st.lists(st.text("abcde", max_size=4), min_size=1, max_size=3))
    labels = draw(st.permutations(sorted(set("".join(terms)))))
    output = "".join(labels[: draw(st.integers(0, len(labels)))])
    dtype = draw(st.sampled_from(dtypes))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))

    def tensor(term):
        axes = draw(st.permutations(range(len(term))))
        step = draw(st.sampled_from([1, 1, 2]))
        stored = torch.randn(
            [*(extents[term[axis]] for axis in axes), step], dtype=dtype, generator=generator
        )
        view = stored[..., 0].permute([axes.index(axis) for axis in range(len(term))])
        return view.conj() if draw(st.booleans()) else view

    *operands, out = map(tensor, [*terms, output])
    return f"{','.join(terms)}->{output}", operands, out
