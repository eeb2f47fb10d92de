"""J and K for an SCF: where the integrals stay, and when float32 differences need correcting."""

import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trntensor import engine
from trntensor.backends.triangles import unpacked
from trntensor.chemistry.call import Call, move, start_call
from trntensor.chemistry.jk import coulomb_exchange, packed_coulomb
from trntensor.chemistry.layouts import read_layout
from trntensor.errors import CastingError, EinsumError
from trntensor.formats.chip import PLANE_BYTES
from trntensor.ir.types import dtype_name
from trntensor.nki.device import Device
from trntensor.pyscf import drift
from trntensor.pyscf.densities import Term, terms_of
from trntensor.runtime.machine import host
from trntensor.runtime.storage import as_tensor

Blocks = Callable[[int], Generator[np.ndarray, None, None]]  # packed integrals, in about so many rows each

_NAME = "accelerate"
_BLOCKS_IN_FLIGHT = 3  # PySCF reads a file ahead
_TERMS_IN_A_PASS = 8
_COLUMN_MULTIPLE = 8  # on the chip, so that densities of about one rank share a compiled kernel
_HBM_SHARE = 0.75  # that integrals may take
_PRODUCTS_IN_AN_SCF = 30  # of the size of one half-transform
_COMPILE_SECONDS = 60  # a few variants of a kernel at the limit on instructions
_FLOAT32_CUTOFF = 1e-8  # of a density's largest part, below which float32 would not see another
_REMEMBERED = 2  # builds of one kind: GHF asks for a density's real and imaginary parts in turn

_builders: "weakref.WeakSet[FockBuilder]" = weakref.WeakSet()


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype
    precision: str
    tolerance: float | None
    limit_bytes: int | None

    @staticmethod
    def read(dtype: Any, precision: str, tolerance: Any, memory_limit: Any) -> "Settings":
        asked = _start(dtype, "fast", None, memory_limit)
        if asked.dtype not in (torch.float32, torch.float64):
            raise CastingError(
                f"{_NAME}: an SCF needs dtype float64 or float32, not {dtype_name(asked.dtype)}"
            )
        exact = _start(torch.float64, precision, tolerance, memory_limit)
        replace(exact, dtype=asked.dtype).refuse_narrowing()
        return Settings(asked.dtype, precision, exact.tolerance, exact.limit_bytes)

    def exact(self) -> Call:
        call = _start(torch.float64, self.precision, self.tolerance, self.limit_bytes)
        replace(call, dtype=self.dtype).refuse_narrowing()
        return call if self.precision == "dd" else replace(call, backend="pytorch", device=None)

    def rough(self) -> Call:
        return _start(torch.float32, "fast", None, self.limit_bytes)


def _start(dtype: Any, precision: str, tolerance: Any, memory_limit: Any) -> Call:
    on_host = [torch.empty(0, device="cpu")]
    return start_call(_NAME, on_host, torch.float64, dtype, precision, memory_limit, tolerance)


class _Built(NamedTuple):
    densities: np.ndarray
    orthonormal: np.ndarray  # the same, by which steps are measured
    matrices: np.ndarray  # J and K of each
    drift: float


class _Resident(NamedTuple):
    device: Device
    blocks: list[Tensor]
    size_bytes: int


class FockBuilder:
    """Builds from one set of integrals, its `source`, with the copies and the builds that it remembers."""

    def __init__(self, settings: Settings, source: object, naux: int, overlap: np.ndarray) -> None:
        self.settings, self.source, self._naux = settings, source, naux
        self._basis = drift.Basis(overlap)
        self._resident: dict[torch.dtype, _Resident] = {}
        self._recent: dict[Hashable, list[_Built]] = {}
        _builders.add(self)

    def build(
        self,
        blocks: Blocks,
        densities: np.ndarray,
        orbitals: Sequence[np.ndarray] | None,
        with_j: bool,
        with_k: bool,
    ) -> np.ndarray:
        """J and K of a stack of densities, as (2, count, nao, nao). One that is not wanted is zero."""
        if not np.isfinite(densities).all():
            raise EinsumError("get_jk: the density has an inf or a NaN")
        (count, nao, _), is_complex = densities.shape, np.iscomplexobj(densities)
        # The integrals are real, so the two parts of a density never meet.
        parts = np.concatenate([densities.real, densities.imag] if is_complex else [densities], dtype=float)

        def whole(call: Call) -> np.ndarray:
            return self._matrices(call, blocks, parts, None if is_complex else orbitals, with_j, with_k)

        if self.settings.dtype == torch.float64:
            matrices = whole(self.settings.exact())
        else:
            # A response calculation between two steps of an SCF must not make it forget them.
            recent = self._recent.setdefault((orbitals is None, with_j, with_k), [])
            # A model's integrals may be over sites that its molecule knows nothing of.
            basis = self._basis if self._basis.size == nao else drift.Basis(np.eye(nao))
            orthonormal = basis.orthonormal(parts)
            last, step = _nearest(recent, orthonormal)
            if_whole = drift.of_whole(parts) if basis.bears_whole else inf
            if_change = inf if last is None else last.drift + drift.of_change(parts - last.densities)
            least = min(if_whole, if_change)
            if least == inf or (last is not None and least > basis.allowed_drift(step)):
                built = _Built(parts, orthonormal, whole(self.settings.exact()), 0.0)
            elif last is None or if_whole <= if_change:
                built = _Built(parts, orthonormal, whole(self.settings.rough()), if_whole)
            else:
                difference = parts - last.densities
                change = self._matrices(self.settings.rough(), blocks, difference, None, with_j, with_k)
                built = _Built(parts, orthonormal, last.matrices + change, if_change)
            recent[:] = [built, *(each for each in recent if each is not last)][:_REMEMBERED]
            matrices = built.matrices.copy()  # PySCF scales them in place
        return matrices[:, :count] + 1j * matrices[:, count:] if is_complex else matrices

    def _matrices(
        self,
        call: Call,
        blocks: Blocks,
        densities: np.ndarray,
        orbitals: Sequence[np.ndarray] | None,
        with_j: bool,
        with_k: bool,
    ) -> np.ndarray:
        nao, matrices = densities.shape[-1], np.zeros((2, *densities.shape))
        options = {"cutoff": _FLOAT32_CUTOFF} if call.dtype == torch.float32 else {}
        terms = [
            (number, term)
            for number, density in enumerate(densities if with_k else ())
            for term in terms_of(density, None if orbitals is None else orbitals[number], **options)
        ]
        # A thin product gains nothing from the chip's "dd", which also holds squares and not triangles.
        stays = with_k or call.precision != "dd"
        if call.backend == "auto" and call.uses_device and call.dtype not in self._resident:
            columns = sum(term.factors[0].shape[1] for _, term in terms)
            stays &= _repays_compiling(nao, columns, self._naux)
        with closing(self._integrals(call, blocks, nao, stays)) as integrals:
            for own, eri in integrals:
                layout = read_layout("get_jk", eri.shape, "Pmn", nao)
                if not with_k:
                    matrices[0] += _coulomb(own, eri, densities)
                for first in range(0, len(terms), _TERMS_IN_A_PASS):
                    some = terms[first : first + _TERMS_IN_A_PASS]
                    factors = [_factors(own, term) for _, term in some]
                    results = iter(coulomb_exchange(own, eri, layout, factors, with_j))
                    for number, term in some:
                        for matrix in matrices[not with_j :, number]:
                            matrix += term.sign * next(results).cpu().numpy()
        return matrices

    def _integrals(
        self, call: Call, blocks: Blocks, nao: int, may_stay: bool
    ) -> Generator[tuple[Call, Any], None, None]:
        """Each block of the integrals, and the call that takes it with what it leaves of the limit."""
        limit = call.limit_bytes
        room = host().stream_bytes if limit is None else min(host().stream_bytes, limit // 2)
        rows = max(1, room // (_BLOCKS_IN_FLIGHT * 4 * nao * (nao + 1)))
        resident = self._on_chip(call, blocks, rows, nao) if may_stay and call.uses_device else None
        if resident is not None:
            own = replace(call, home=resident.device, limit_bytes=limit and limit - resident.size_bytes)
            yield from ((own, block) for block in resident.blocks)
            return
        own = call if isinstance(self.source, np.ndarray) else replace(call, limit_bytes=limit and limit // 2)
        with closing(blocks(rows)) as stored:
            yield from ((own, block) for block in stored)

    def _on_chip(self, call: Call, blocks: Blocks, rows: int, nao: int) -> _Resident | None:
        """The integrals on the device, where they go once, or None if they do not fit and must stream."""
        device = call.device
        assert device is not None
        if (known := self._resident.get(call.dtype)) is not None and known.device is device:
            return known
        self._resident.pop(call.dtype, None)
        is_split = call.dtype == torch.float64
        # Split words take their planes, and as much again for the digits that products keep.
        row_bytes = 2 * PLANE_BYTES * nao**2 if is_split else 2 * nao * (nao + 1)
        size_bytes = row_bytes * self._naux
        taken = sum(each.size_bytes for builder in _builders for each in builder._resident.values())
        own = sum(each.size_bytes for each in self._resident.values())
        if taken + size_bytes > _HBM_SHARE * device.target.hbm_bytes * device.lnc or (
            call.limit_bytes is not None and own + size_bytes > call.limit_bytes // 2
        ):
            return None
        most = max(1, (device.target.max_tensor_bytes - 1) // row_bytes)
        copies = []
        for piece in _pieces(blocks, rows, most):
            read_layout("get_jk", piece.shape, "Pmn", nao)
            copies.append(move(unpacked(piece, nao) if is_split else piece, call.dtype, device))
        return self._resident.setdefault(call.dtype, _Resident(device, copies, size_bytes))


def _repays_compiling(nao: int, columns: int, naux: int) -> bool:
    """Whether an SCF would spend longer on the host than AWS's compiler takes over its kernels."""
    if engine.obstacle(torch.float32):
        return True
    product = engine.seconds((1, naux * columns, nao, nao), torch.float32, torch.get_num_threads())
    return _PRODUCTS_IN_AN_SCF * product >= _COMPILE_SECONDS * host().compile_scale


def _pieces(blocks: Blocks, rows: int, most: int) -> Iterator[Tensor]:
    for block in blocks(rows):
        yield from as_tensor(block).tensor_split(-(-len(block) // most))


def _nearest(recent: Sequence[_Built], orthonormal: np.ndarray) -> tuple[_Built | None, float]:
    """The remembered build of which these densities are a small change, if any, and the change's norm."""
    best, least = None, float(np.linalg.norm(orthonormal)) / 2
    for built in recent:
        is_alike = built.orthonormal.shape == orthonormal.shape
        if is_alike and (step := float(np.linalg.norm(orthonormal - built.orthonormal))) <= least:
            best, least = built, step
    return best, least


def _factors(call: Call, term: Term) -> list[Tensor]:
    spare = -term.factors[0].shape[1] % _COLUMN_MULTIPLE if term.is_derived else 0
    factors = [as_tensor(each) for each in term.factors]
    return (
        [torch.nn.functional.pad(each, (0, spare)).contiguous() for each in factors]
        if call.uses_device
        else factors
    )


def _coulomb(call: Call, triangles: Any, densities: np.ndarray) -> np.ndarray:
    nao = densities.shape[-1]
    rows, columns = np.tril_indices(nao)
    weights = densities[:, rows, columns] + densities[:, columns, rows] * (rows != columns)
    return unpacked(packed_coulomb(call, triangles, as_tensor(weights)).cpu(), nao).numpy()
