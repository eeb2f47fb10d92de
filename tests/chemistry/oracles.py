"""The chemistry calls written out whole, in NumPy and double precision, and inputs for them."""

import re

import numpy as np
import pytest
import torch

from trntensor import MemoryLimitError

LAYOUTS = ("mnP", "Pmn", "packed")


def wide(x):
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        return x.to(torch.promote_types(x.dtype, torch.float64)).numpy(force=True)
    return np.asarray(x, dtype=np.promote_types(x.dtype, np.float64))


def draw(rng, shape, dtype):
    values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.is_complex else 0)
    return torch.from_numpy(np.asarray(values)).to(dtype)


def energy_inputs(nocc, nvir, naux, dtype=torch.float64, seed=0):
    rng = np.random.default_rng(seed)
    eps_dtype = torch.promote_types(dtype.to_real(), torch.float32)
    eps_occ, eps_vir = -0.3 - rng.random(nocc), 0.1 + 2 * rng.random(nvir)
    b = draw(rng, (nocc, nvir, naux), dtype) / 4
    return b, torch.from_numpy(eps_occ).to(eps_dtype), torch.from_numpy(eps_vir).to(eps_dtype)


def pair_energies(b, eps_occ, eps_vir):
    b, occ, vir = wide(b), wide(eps_occ), wide(eps_vir)
    t = np.einsum("iaP,jbP->ijab", b, b, optimize=True)
    d = occ[:, None, None, None] + occ[:, None, None] - vir[:, None] - vir
    return (abs(t - t.swapaxes(2, 3)) ** 2 / d).sum((2, 3)) / 2, (abs(t) ** 2 / d).sum((2, 3))


def energy(b, eps_occ, eps_vir):
    return sum(part.sum() for part in pair_energies(b, eps_occ, eps_vir))


def transform_inputs(layout, nbasis, nocc, nvir, naux, dtype=torch.float64, seed=0):
    """Return the operands and their B. Only packed integrals are Hermitian, so that a transpose shows."""
    rng = np.random.default_rng(seed)
    eri, c_occ, c_vir = (
        draw(rng, s, dtype) for s in ((naux, nbasis, nbasis), (nbasis, nocc), (nbasis, nvir))
    )
    if layout == "packed":
        eri = eri + eri.mH
    b = np.einsum("mi,na,Pmn->iaP", wide(c_occ).conj(), wide(c_vir), wide(eri), optimize=True)
    if layout == "packed":
        eri = eri[:, *np.tril_indices(nbasis)]
    return ((eri.permute(1, 2, 0) if layout == "mnP" else eri).contiguous(), c_occ, c_vir), b


def assert_near(got, want, tolerance):
    got, want = wide(got), np.asarray(want)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max(initial=0))


def least_bytes(call):
    """The least limit that a call's refusal states."""
    with pytest.raises(MemoryLimitError) as refusal:
        call(1)
    return int(re.search(r"least that would do is (\d+) bytes", str(refusal.value))[1])


def jk_inputs(layout, nbasis, nocc, naux, dtype=torch.float64, seed=0):
    """Hermitian integrals and orbitals; and their J and K, by PySCF's convention, in double precision."""
    generator = torch.Generator().manual_seed(seed)
    eri, c_occ = (
        torch.randn(shape, dtype=dtype, generator=generator)
        for shape in ((naux, nbasis, nbasis), (nbasis, nocc))
    )
    eri = eri + eri.mH
    square, c = (each.to(torch.promote_types(dtype, torch.float64)).numpy() for each in (eri, c_occ))
    density = c @ c.conj().T
    j, k = (
        np.einsum(f"Pij,Pkl,{rest}", square, square, density, optimize=True) for rest in ("ji->kl", "jk->il")
    )
    rows, columns = torch.tril_indices(nbasis, nbasis)
    eri = {"Pmn": eri, "mnP": eri.permute(1, 2, 0).contiguous(), "packed": eri[:, rows, columns]}[layout]
    return (eri, c_occ), (torch.from_numpy(j), torch.from_numpy(k))
