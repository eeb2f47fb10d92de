"""Iterating the CCSD equations to convergence, on the host or with everything resident."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from trntensor.cc import budget, ladder
from trntensor.cc.diis import DIIS
from trntensor.cc.equations import Hamiltonian, Ladders, residuals
from trntensor.cc.spaces import Spaces, data_of, dense_of, restricted, with_data
from trntensor.chemistry.call import Call, move, on_host
from trntensor.contract.einsum import einsum
from trntensor.errors import ConvergenceError
from trntensor.fusion import capture
from trntensor.nki.launch import MAX_INTEGER
from trntensor.progress import progress
from trntensor.runtime.dtypes import CPU, WIDE_DTYPES
from trntensor.runtime.ranks import Ranks
from trntensor.runtime.workspace import available_bytes, ceiling
from trntensor.structure.leg import Axis

# The energy's error is a small part of the last step's norm, so this many times `conv_tol` is enough.
_STEP_TOLERANCE = 10
# Rounding leaves this much noise in the energy and in a step, in units of epsilon times their scale.
_ENERGY_NOISE, _STEP_NOISE = 4, 32
_SPLIT_BYTES = 36  # of an element of a split tensor: its planes, and its digits for one product


def update(
    t1: Any, t2: Any, h: Hamiltonian, g: Any, x: Tensor, gaps: tuple[Tensor, Tensor], legs: tuple[Axis, ...]
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """The data of the next amplitudes and of their step, and the energy of these ones."""
    (o, v), nocc = legs, t1.shape[0]
    ladders = Ladders(
        restricted(x[:, :, :nocc, :nocc], (o, o, o, o)),
        restricted(x[:, :, nocc:, :nocc], (o, o, v, o)),
        restricted(x[:, :, nocc:, nocc:], (o, o, v, v)),
    )
    r1, r2, energy = residuals(t1, t2, h, g, ladders)
    steps = [data_of(r1) / gaps[0], data_of(r2) / gaps[1]]
    return [data_of(t1) + steps[0], data_of(t2) + steps[1]], steps, energy


@lru_cache(maxsize=32)
def _captured(function: Callable[..., Any], **options: Any) -> Any:
    return capture(function, **options)


class Solver:
    """Holds the amplitudes, and all that an iteration reads, where the call's work runs."""

    def __init__(
        self, call: Call, ranks: Ranks, spaces: Spaces, h: Hamiltonian, to_file: Callable[[Tensor], Any]
    ) -> None:
        """`h` is dense, in float64 and on the host. `to_file` stores a tensor that memory has no room for."""
        self._call, self._ranks, self._spaces = call, ranks, spaces
        self._place = call.device if call.device is not None and is_for_chip(call) else CPU
        self.budget = divide_memory(call, ranks, spaces)
        options: dict[str, Any] = {"precision": call.precision, "tolerance": call.tolerance}
        limited = {**options, "memory_limit": self.budget.work_bytes}
        self._update = _captured(update, **limited, distributed=ranks.size > 1 and ranks.group)

        def rows_of_b(span: range) -> Any:
            nocc = len(spaces.o)
            occupied, virtual = (slice(max(0, span.start - at), max(0, span.stop - at)) for at in (0, nocc))
            legs = spaces.P, (*spaces.o, *spaces.v)[span.start : span.stop], spaces.v
            rows = torch.cat([h.b_ov[:, occupied], h.b_vv[:, virtual]], 1)
            return self._placed(rows, tuple(map(spaces.leg, legs)))

        self._ladder = ladder.Ladder(
            ladder.tiles(len(spaces.o) + len(spaces.v), self.budget.edge),
            rows_of_b,
            self.budget.kept_bytes // _item_bytes(call),
            ranks,
            partial(_captured, **options),
        )
        names = ("oo", "ov", "vv", "Poo", "Pov", "Pvv")
        self._h = Hamiltonian(*map(self._placed, h, map(spaces.legs, names)))
        gaps = h.f_oo.diagonal()[:, None] - h.f_vv.diagonal()
        singles = self._placed(gaps, spaces.legs("ov"))
        gaps = gaps.to(call.dtype)
        doubles = self._placed(gaps[:, None, :, None] + gaps[:, None], spaces.legs("oovv"))
        self._gaps = data_of(singles), data_of(doubles)
        self._g, self._t1, self._t2 = _captured(_first_order, **options)(self._h, singles, doubles)
        self._diis = DIIS(
            (lambda tensor: tensor) if self.budget.holds_history else to_file,
            lambda number: move(
                torch.tensor(number, dtype=torch.float64, device=CPU), call.dtype, self._place
            ),
            **options,
        )

    def _placed(self, dense: Tensor, legs: tuple[Axis, ...]) -> Any:
        with self._call.on_host().arithmetic():
            tensor = restricted(dense, legs)
        return with_data(tensor, move(data_of(tensor).contiguous(), self._call.dtype, self._place))

    def start_from(self, t1: Tensor, t2: Tensor) -> None:
        self._t1 = self._placed(t1, self._spaces.legs("ov"))
        self._t2 = self._placed((t2 + t2.permute(1, 0, 3, 2)) / 2, self._spaces.legs("oovv"))

    def amplitudes(self) -> list[Tensor]:
        """Dense, and on the host."""
        copies = [with_data(t, on_host(data_of(t))) for t in (self._t1, self._t2)]
        with self._call.on_host().arithmetic():
            return list(map(dense_of, copies))

    def step(self) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """What `update` gives for the present amplitudes."""
        x = self._ladder(self._t2)
        return self._update(self._t1, self._t2, self._h, self._g, x, self._gaps, self._spaces.legs("ov"))

    def iterate(self) -> tuple[float, float]:
        """Improve the amplitudes. Return the energy that they had before, and the norm of the step."""
        with ceiling(self.budget.work_bytes):
            amplitudes, steps, energy = self.step()
        amplitudes, norm = self._diis.extrapolate(amplitudes, steps)
        self._t1, self._t2 = map(with_data, (self._t1, self._t2), amplitudes)
        return float(on_host(energy)), norm

    def solve(self, conv_tol: float, max_cycle: int, save: Callable[[Tensor, Tensor], None] | None) -> int:
        """Return the count of iterations, or raise ConvergenceError."""
        epsilon = max(torch.finfo(self._call.dtype).eps, self._call.tolerance or 0)
        t = [data_of(self._t1), data_of(self._t2)]
        step_tolerance = max(_STEP_TOLERANCE * conv_tol, _STEP_NOISE * epsilon * self._diis.dot(t, t) ** 0.5)
        del t
        energy = math.nan
        with progress("CCSD", None, "iteration", show=self._ranks.rank == 0) as bar:
            for count in range(1, max_cycle + 1):
                earlier, (energy, norm) = energy, self.iterate()
                if not self._ranks.least(math.isfinite(norm) + 0):
                    raise _failure(f"diverged at iteration {count}", norm, energy)
                if save is not None:
                    save(*self.amplitudes())
                bar.set_postfix_str(f"energy {energy:.8f}, residual {norm:.1e}", refresh=False)
                bar.update()
                # A first step has no change of energy to show, and one this short needs none.
                is_steady = not abs(energy - earlier) > max(conv_tol, _ENERGY_NOISE * epsilon * abs(energy))
                if self._ranks.least(int(is_steady and norm <= step_tolerance)):
                    return count
        raise _failure(
            f"has not converged in {max_cycle} iterations", norm, energy, f", above {step_tolerance:.1e}"
        )


def _first_order(h: Hamiltonian, singles: Any, doubles: Any) -> tuple[Any, Any, Any]:
    """(ia|jb) and MP2's amplitudes, each stored as the gaps are."""
    g = einsum("Pia,Pjb->ijab", h.b_ov, h.b_ov)
    g = g.contiguous() if isinstance(g, Tensor) else g + 0 * doubles
    pairs = (h.f_ov, singles), (g, doubles)
    t1, t2 = (with_data(gaps, data_of(tensor) / data_of(gaps)) for tensor, gaps in pairs)
    return g, t1, t2


def is_for_chip(call: Call) -> bool:
    return call.uses_device and (call.precision == "dd") == (call.dtype in WIDE_DTYPES)


def can_use_group(call: Call, spaces: Spaces) -> bool:
    """The chip lays blocks out by tables of indices, which it holds exactly only so far.

    It multiplies split tensors a block at a time, which costs more than the blocks save.
    """
    o, v = len(spaces.o), len(spaces.v)
    largest = (o + v) ** 2 * max(o * o, v * v * spaces.allowed_share)
    return not is_for_chip(call) or (call.dtype not in WIDE_DTYPES and largest < MAX_INTEGER)


def divide_memory(call: Call, ranks: Ranks, spaces: Spaces) -> budget.Budget:
    """Within the call's limit and what is free, on the chip if the work is there."""
    is_resident = is_for_chip(call)
    if call.device is not None and is_resident:
        free = call.device.target.hbm_bytes * call.device.lnc
    else:
        free = available_bytes() // ranks.size
    room = ranks.least(min(call.limit_bytes or free, free * 7 // 8))
    return budget.divide(spaces, _item_bytes(call), room, ranks.size, is_resident)


def _item_bytes(call: Call) -> int:
    return _SPLIT_BYTES if is_for_chip(call) and call.dtype in WIDE_DTYPES else call.dtype.itemsize


def _failure(what: str, norm: float, energy: float, bound: str = "") -> ConvergenceError:
    error = ConvergenceError(
        f"CCSD {what}: the last residual is {norm:.1e}{bound}, at a correlation energy of {energy:.8f}"
    )
    error.residual, error.energy = norm, energy
    return error
