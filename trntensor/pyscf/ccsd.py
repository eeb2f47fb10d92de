"""`dfccsd`: density-fitted coupled cluster of a closed-shell PySCF mean field."""

import math
import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.cc.equations import Hamiltonian, correlation_energy
from trntensor.cc.solver import Solver, can_use_group, divide_memory
from trntensor.cc.spaces import Spaces, adapt_fitting
from trntensor.cc.triples import triples_energy
from trntensor.chemistry.call import Call, on_host, start_call
from trntensor.errors import CastingError, EinsumError
from trntensor.ir.types import dtype_name
from trntensor.nki.backend import use_backend
from trntensor.pyscf.canonical import check_canonical, check_gap, fock_matrix
from trntensor.pyscf.cores import missing_core
from trntensor.pyscf.fitting import Fitting, check_scf_fit, choose_fitting
from trntensor.pyscf.integrals import temporary_array, transform_channels
from trntensor.pyscf.reference import Channel, read_channels, reference_name
from trntensor.pyscf.require import require_pyscf
from trntensor.pyscf.restart import Restart, describe
from trntensor.runtime.dtypes import NUMPY_DTYPES
from trntensor.runtime.ranks import Ranks, collective_errors, find_ranks, join
from trntensor.runtime.storage import read_block, write_block
from trntensor.runtime.workspace import ceiling, release_workspace

# The irreps of atoms and linear molecules are those of these subgroups, but for a multiple of ten.
_SUBGROUPS = {"SO3": "D2h", "Dooh": "D2h", "Coov": "C2v"}
_MOST_FORBIDDEN_FOCK = 1e-5  # hartree


@dataclass(frozen=True, eq=False)
class CCSDResult:
    """Energies in hartree. Amplitudes are over the correlated orbitals, as PySCF's are."""

    e_scf: float
    e_corr: float
    t1: np.ndarray = field(repr=False)  # (nocc, nvir)
    t2: np.ndarray = field(repr=False)  # (nocc, nocc, nvir, nvir)
    orbitals: np.ndarray = field(repr=False)  # theirs, (nao, nocc + nvir). Among ranks, those of the first.
    iterations: int
    auxbasis: str | dict[str, str]
    naux: int
    frozen: int
    point_group: str | None  # the abelian group that was used
    seconds: dict[str, float] = field(repr=False)  # "integrals", "setup", "iterations", and then "triples"
    _hamiltonian: Hamiltonian = field(repr=False)  # with the orbitals sorted by irrep, as in `_orders`
    _spaces: Spaces = field(repr=False)
    _orders: tuple[np.ndarray, np.ndarray] = field(repr=False)
    _options: dict[str, Any] = field(repr=False)
    _triples: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def e_tot(self) -> float:
        return self.e_scf + self.e_corr

    @property
    def nocc(self) -> int:
        return self.t1.shape[0]

    @property
    def nvir(self) -> int:
        return self.t1.shape[1]

    @property
    def t1_diagnostic(self) -> float:
        """The norm of t1 over the root of the count of correlated electrons."""
        return float(np.linalg.norm(self.t1)) / math.sqrt(max(1, 2 * self.nocc))

    def triples(self, **options: Any) -> float:
        """The (T) correction. It runs as `dfccsd` did, but for any of these that are given.

        Args:
            **options: `backend`, `dtype`, `precision`, `tolerance`, `memory_limit` or `distributed`.
        """
        if unknown := options.keys() - self._options.keys():
            raise TypeError(f"triples takes {', '.join(self._options)}, and not {min(unknown)}")
        options = self._options | ({"tolerance": None} if "precision" in options else {}) | options
        if (key := repr(options)) not in self._triples:
            start, h, spaces = time.perf_counter(), self._hamiltonian, self._spaces
            with use_backend(options.pop("backend")):
                t1, t2 = map(torch.from_numpy, _reordered(self.t1, self.t2, *self._orders))
                irreps = None if spaces.group is None else (spaces.o, spaces.v)
                self._triples[key] = triples_energy(
                    t1,
                    t2,
                    h.b_oo,
                    h.b_ov,
                    h.b_vv,
                    h.f_oo.diagonal(),
                    h.f_vv.diagonal(),
                    irreps=irreps,
                    **options,
                )
            self.seconds["triples"] = time.perf_counter() - start
        return self._triples[key]


@contextmanager
def _in_own_name() -> Iterator[None]:
    """The checks of a mean field and its fit are those of `dfmp2`, and their messages begin with its name."""
    try:
        yield
    except EinsumError as error:
        error.args = (re.sub("^dfmp2", "dfccsd", str(error)),)
        raise


def dfccsd(
    mf: Any,
    *,
    auxbasis: Any = None,
    frozen: Any = 0,
    dtype: Any = "float64",
    precision: str = "fast",
    tolerance: float | None = None,
    conv_tol: float = 1e-8,
    max_cycle: int = 50,
    memory_limit: int | str | None = None,
    distributed: Any = False,
    restart: str | os.PathLike[str] | None = None,
) -> CCSDResult:
    """Return the DF-CCSD energy and amplitudes of a converged RHF mean field, which is left as it is.

    `auxbasis` and `frozen` are as for `dfmp2`. The point group is used if `mf.mol` was built with one.
    `restart` names a file that holds the last iteration, and from which a later call goes on.
    Raises ConvergenceError if `max_cycle` iterations do not settle the energy to `conv_tol`.
    """
    require_pyscf("dfccsd")
    start = time.perf_counter()
    with collective_errors(distributed), _in_own_name():
        channel = _read_channel(mf, frozen)
        call = _start(dtype, precision, tolerance, memory_limit)
        _check_options(conv_tol, max_cycle, restart)
        fitting = choose_fitting(mf, auxbasis)
        check_scf_fit(mf)
        check_canonical(mf, [channel], fitting.built)
        group, irreps = _irreps(mf, channel)
        orders = [np.argsort(irreps[part], kind="stable") for part in (channel.occupied, channel.virtual)]
        active = np.concatenate([channel.occupied[orders[0]], channel.virtual[orders[1]]])
        nocc, orbitals, irreps = len(channel.occupied), channel.coefficients[:, active], irreps[active]
        has_work = 0 < nocc < len(active)
        file = guess = None
        if restart is not None and has_work and find_ranks(distributed).rank == 0:
            overlap = mf.mol.intor_symmetric("int1e_ovlp")
            path = Path(restart).expanduser().resolve()
            file = Restart(path, describe(fitting), orbitals[:, :nocc], orbitals[:, nocc:], overlap)
            with call.on_host().arithmetic():
                guess = file.read()
        agreed = (call.dtype, call.precision, call.tolerance, conv_tol, max_cycle, restart is None)
        ranks = join(distributed, ("dfccsd", fitting.name, nocc, group, irreps.tolist(), agreed))

    with ceiling(call.limit_bytes), call.arithmetic():
        naux = fitting.built.get_naoaux() if fitting.auxmol is None else fitting.auxmol.nao
        spaces = Spaces(tuple(irreps[:nocc].tolist()), tuple(irreps[nocc:].tolist()), (0,) * naux, group)
        if not (has_work and can_use_group(call, spaces)):
            spaces = replace(spaces, group=None)
        if has_work:
            divide_memory(call, ranks, spaces)  # refuses before the integrals are made
        # Each rank has run an SCF of its own, and their orbitals' signs need not agree.
        common, fock = (
            _from_first_rank(ranks, torch.from_numpy(x).contiguous()) for x in (orbitals, fock_matrix(mf))
        )
        with call.on_host().arithmetic():
            b = _fitted_integrals(call.on_host(), fitting, common.numpy())
            naux, fock = len(b), common.T @ fock @ common
            spaces, h = _hamiltonian(ranks, replace(spaces, P=(0,) * naux), fock, b)
            del b
        if call.limit_bytes is not None:
            release_workspace()  # what the integrals left idle there is of other sizes
        marks, iterations = [start, time.perf_counter()], 0
        t1, t2 = (h.f_ov.new_zeros(shape) for shape in (h.f_ov.shape, np.repeat(h.f_ov.shape, 2).tolist()))
        if has_work:
            with call.arithmetic():
                solver = Solver(call, ranks, spaces, h, _to_file)
                if not ranks.least(int(guess is None)):
                    solver.start_from(*(_from_first_rank(ranks, t.contiguous()) for t in guess or (t1, t2)))
                del guess, t1, t2
                marks.append(time.perf_counter())
                iterations = solver.solve(conv_tol, max_cycle, file.write if file else None)
            t1, t2 = (t.double() for t in solver.amplitudes())
            del solver
        with call.on_host().arithmetic():
            e_corr = correlation_energy(t1, t2, h.f_ov, h.b_ov)
    marks += [time.perf_counter()] * (4 - len(marks))
    options = dict(dtype=call.dtype, precision=precision, tolerance=tolerance, memory_limit=call.limit_bytes)
    return CCSDResult(
        float(mf.e_tot),
        e_corr,
        *_reordered(t1.numpy(), t2.numpy(), *map(np.argsort, orders)),
        common.numpy()[:, np.argsort(np.concatenate([orders[0], nocc + orders[1]]))],
        iterations,
        fitting.name,
        naux,
        channel.frozen,
        spaces.group,
        dict(zip(("integrals", "setup", "iterations"), np.diff(marks).tolist(), strict=True)),
        h,
        spaces,
        (orders[0], orders[1]),
        {"backend": call.backend, **options, "distributed": distributed},
    )


def _read_channel(mf: Any, frozen: object) -> Channel:
    from pyscf import scf

    if not isinstance(mf, scf.hf.SCF):
        raise TypeError(
            f"dfccsd takes a PySCF mean field, such as scf.RHF(mol).run(), not {type(mf).__name__}"
        )
    if not isinstance(mf, scf.hf.RHF | scf.uhf.UHF):
        raise EinsumError(f"dfccsd takes a molecule's closed-shell RHF reference, not {type(mf).__name__}")
    if (name := reference_name(mf)) != "RHF":
        kind = "a Kohn-Sham" if name.endswith("KS") else "an open-shell"
        raise EinsumError(f"dfccsd takes a closed-shell RHF reference, and {name} is {kind} one")
    (channel,) = read_channels(mf, frozen)
    if np.iscomplexobj(channel.coefficients):
        raise EinsumError("dfccsd takes real orbitals, and these are complex")
    if cause := missing_core(mf.mol):
        raise EinsumError(f"dfccsd: {cause}: build the molecule with the ecp that the basis was made for")
    check_gap(channel)
    return channel


def _start(dtype: Any, precision: str, tolerance: float | None, memory_limit: object) -> Call:
    host = [torch.empty(0, device="cpu")]
    call = start_call("dfccsd", host, torch.float64, dtype, precision, memory_limit, tolerance)
    if call.dtype not in (torch.float32, torch.float64):
        raise CastingError(f"dfccsd computes in float64 or float32, not {dtype_name(call.dtype)}")
    call.refuse_narrowing()
    return call


def _check_options(conv_tol: Any, max_cycle: Any, restart: Any) -> None:
    if isinstance(conv_tol, bool) or not isinstance(conv_tol, Real) or not 0 < float(conv_tol) < math.inf:
        raise EinsumError(f"dfccsd: conv_tol must be a positive number of hartree, not {conv_tol!r}")
    if isinstance(max_cycle, bool) or not isinstance(max_cycle, Integral) or int(max_cycle) < 1:
        raise EinsumError(f"dfccsd: max_cycle must be a positive integer, not {max_cycle!r}")
    if restart is not None and not (isinstance(restart, str | os.PathLike) and os.fspath(restart)):
        raise EinsumError(f"dfccsd: restart must be the path of a file, not {restart!r}")


def _irreps(mf: Any, channel: Channel) -> tuple[str | None, np.ndarray]:
    """The abelian group, and each orbital's irrep. The orbitals decide, since their labels may be stale."""
    from pyscf import symm

    mol = mf.mol
    if not mol.symmetry or mol.groupname == "C1":
        return None, np.zeros(len(channel.energies), int)
    ids = symm.label_orb_symm(mol, mol.irrep_id, mol.symm_orb, channel.coefficients, check=False)
    return _SUBGROUPS.get(mol.groupname, mol.groupname), np.asarray(ids) % 10


def _fitted_integrals(call: Call, fitting: Fitting, orbitals: np.ndarray) -> Tensor:
    """B[P,p,q]."""
    every, unused = np.arange(orbitals.shape[1]), np.zeros(orbitals.shape[1])
    made = transform_channels(call, fitting, [Channel(orbitals, unused, unused, every, every)], False)
    return read_block(made.orbitals[0].b, ()).permute(2, 0, 1)


def _hamiltonian(ranks: Ranks, spaces: Spaces, fock: Tensor, b: Tensor) -> tuple[Spaces, Hamiltonian]:
    irreps = np.array([*spaces.o, *spaces.v], int)
    if spaces.group is not None:
        is_forbidden = torch.from_numpy(irreps[:, None] != irreps)
        is_symmetric = (fock * is_forbidden).abs().max() <= _MOST_FORBIDDEN_FOCK
        adapted = adapt_fitting(b, irreps, ranks) if is_symmetric else None
        if adapted is None:
            warnings.warn(
                f"dfccsd runs without the point group {spaces.group}, which the "
                f"{'fitted integrals' if is_symmetric else 'orbitals or the Fock matrix'} do not have",
                stacklevel=3,
            )
            spaces = replace(spaces, group=None)
        else:
            b, spaces = adapted[0], replace(spaces, P=adapted[1])
    o, v = slice(len(spaces.o)), slice(len(spaces.o), None)
    blocks = [whole[..., p, q] for whole in (fock, b) for p, q in ((o, o), (o, v), (v, v))]
    return spaces, Hamiltonian(*(_from_first_rank(ranks, block.contiguous()) for block in blocks))


def _from_first_rank(ranks: Ranks, tensor: Tensor) -> Tensor:
    return ranks.broadcast(tensor, 0) if ranks.size > 1 and tensor.numel() else tensor


def _reordered(t1: np.ndarray, t2: np.ndarray, o: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if all((np.diff(order) > 0).all() for order in (o, v)):
        return np.ascontiguousarray(t1), np.ascontiguousarray(t2)
    return t1[np.ix_(o, v)], t2[np.ix_(o, o, v, v)]


def _to_file(tensor: Tensor) -> Any:
    if not tensor.numel():
        return tensor
    file = temporary_array(tuple(tensor.shape), NUMPY_DTYPES[tensor.dtype])
    write_block(file, (), on_host(tensor))
    return file
