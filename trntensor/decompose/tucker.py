"""The Tucker decomposition, by sequentially truncated HOSVD and sweeps of HOOI."""

import math
from collections.abc import Sequence

from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.decompose import checks
from trntensor.decompose.results import Array, Network, TuckerResult
from trntensor.decompose.subject import Subject, full_precision, prepare, sum_of_squares
from trntensor.decompose.tree import visit_modes
from trntensor.decompose.truncation import error_budget, truncate, unfold
from trntensor.progress import progress


@full_precision
def tucker_decompose(
    tensor: Array,
    ranks: int | Sequence[int | None] | None = None,
    *,
    tol: float | None = None,
    max_iter: int = 0,
) -> TuckerResult:
    """Return a core and, for each mode, a factor of shape (extent, rank) with orthonormal columns.

    `ranks` is one number, or one for each mode. With `tol`, each rank is the smallest that keeps the relative
    error within `tol`; if `ranks` is given too, it wins, and `relative_error` says at what cost. Up to
    `max_iter` sweeps of HOOI then lower the error at those ranks.
    """
    tol, max_iter = checks.tolerance(tol), checks.whole_number(max_iter, "max_iter", 0)
    subject = prepare(tensor, "tucker_decompose")
    limits = [min(extent, subject.tensor.numel() // extent) for extent in subject.shape]
    caps = checks.rank_caps(ranks, "ranks", limits, f"mode of a tensor of shape {subject.shape}", tol)

    core, factors, squared_error = _hosvd(subject, caps, tol)
    if max_iter and squared_error > 0:
        core, factors, squared_error = _hooi(subject, core, factors, max_iter)
    return TuckerResult(
        subject.deliver(core, rescale=True),
        [subject.deliver(factor) for factor in factors],
        subject.relative(squared_error),
    )


def _hosvd(subject: Subject, caps: list[int], tol: float | None) -> tuple[Tensor, list[Tensor], float]:
    """Shrink one mode at a time, so that only the first sees the whole tensor."""
    core, factors, discarded = subject.tensor, [], 0.0
    with progress("HOSVD", len(caps), "mode") as bar:
        for mode, cap in enumerate(caps):
            matrix = unfold(core, mode)
            # The squared errors of the steps add up, so each takes an even share of what is left.
            allowance = None if tol is None else (error_budget(subject, tol) - discarded) / (len(caps) - mode)
            cut = truncate(subject, matrix, cap, allowance)
            product = einsum("ik,ij->kj", subject.put(cut.basis.conj()), matrix, order="C")
            core = product.reshape(-1, *core.shape[:mode], *core.shape[mode + 1 :]).movedim(0, mode)
            factors.append(cut.basis)
            discarded += cut.discarded
            bar.update()
    return core, factors, discarded


def _hooi(
    subject: Subject, core: Tensor, factors: list[Tensor], max_iter: int
) -> tuple[Tensor, list[Tensor], float]:
    """Refit each factor to the tensor projected on the others, until the core grows no more."""
    modes = tuple(range(len(factors)))
    factors = list(factors)
    conjugates = [subject.put(factor.conj()) for factor in factors]

    def project(partial: Tensor, _: Sequence[int], away: Sequence[int]) -> Tensor:
        terms = (modes, *((mode, len(modes) + mode) for mode in away))
        output = tuple(len(modes) + mode if mode in away else mode for mode in modes)
        return Network((partial, *(conjugates[mode] for mode in away)), terms, output).contract()

    captured = sum_of_squares(core)
    with progress("HOOI", max_iter, "sweep") as bar:
        for _ in range(max_iter):
            for mode, partial in visit_modes(subject.tensor, modes, project):
                factors[mode] = truncate(subject, unfold(partial, mode), factors[mode].shape[1]).basis
                conjugates[mode] = subject.put(factors[mode].conj())
            core = project(partial, modes, modes[-1:])
            before, captured = captured, sum_of_squares(core)
            bar.update()
            if captured - before <= subject.eps * captured:
                break

    squared_error = subject.norm_squared - captured
    if squared_error < math.sqrt(subject.eps) * subject.norm_squared:  # too few digits survive the difference
        squared_error = subject.residual_squared(TuckerResult(core, factors).as_network())
    return core, factors, squared_error
