"""The options of `capture`, and what they make of each contraction that it records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from trntensor.chemistry.energy import mp2_energy, mp2_pair_energies
from trntensor.chemistry.jk import df_jk
from trntensor.chemistry.transform import ao_to_mo_transform
from trntensor.compiler.context import context_of
from trntensor.compiler.contractions import Einsum
from trntensor.contract.arguments import Options
from trntensor.contract.blocks.operator import contract_data
from trntensor.contract.einsum import einsum
from trntensor.contract.gradient import Differentiable
from trntensor.errors import CastingError, EinsumError, prefixed
from trntensor.fusion.errors import Unfused
from trntensor.ir.equation import shaped
from trntensor.ir.ops import CALL
from trntensor.ir.program import Step
from trntensor.ir.types import TensorType, dtype_name
from trntensor.plan.cache import Plan
from trntensor.plan.parse import Subscripts, Terms
from trntensor.runtime.dtypes import KERNEL_DTYPES, WIDE_DTYPES, read_dtype

_SHARE_OF_A_CALL = 2  # one of our calls that runs unfused gets this part of the limit
_OPTIONS_TAKEN = {
    einsum: ("precision", "tolerance", "memory_limit", "distributed"),
    contract_data: ("precision", "tolerance", "memory_limit", "distributed"),
    mp2_energy: ("precision", "tolerance", "memory_limit", "distributed"),
    mp2_pair_energies: ("precision", "tolerance", "memory_limit", "distributed"),
    df_jk: ("precision", "tolerance", "memory_limit", "distributed"),
    ao_to_mo_transform: ("precision", "tolerance", "memory_limit"),
}


@dataclass(frozen=True)
class CaptureOptions:
    dtype: torch.dtype | None = None
    shared: Options = Options()

    @staticmethod
    def read(
        dtype: Any, precision: Any, memory_limit: Any, distributed: Any, tolerance: Any = None
    ) -> "CaptureOptions":
        try:
            found: Any = None if dtype is None else read_dtype(dtype)
            if found is not None and found not in (*KERNEL_DTYPES, torch.complex64, *WIDE_DTYPES):
                raise CastingError(
                    f"dtype must be a floating-point or complex one of torch's, not {dtype_name(found)}"
                )
            return CaptureOptions(
                found,
                Options.read(
                    precision, "auto", memory_limit, distributed=distributed or False, tolerance=tolerance
                ),
            )
        except EinsumError as error:
            raise prefixed(error, "capture") from None

    @property
    def are_defaults(self) -> bool:
        return self == _DEFAULTS

    def passed_to(self, function: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The options that a call of ours, which is recorded whole, takes over because it leaves them out."""
        limit = self.shared.limit_bytes
        mine = {**self.shared.keywords(), "memory_limit": limit and max(1, limit // _SHARE_OF_A_CALL)}
        default = _DEFAULTS.shared.keywords()
        names = _OPTIONS_TAKEN.get(function, ())
        if given.get("precision") == "kahan":
            mine["tolerance"] = None
        return {
            name: mine[name]
            for name in names
            if given.get(name, default[name]) == default[name] != mine[name]
        }


_DEFAULTS = CaptureOptions()


@dataclass(frozen=True)
class Written:
    """A contraction as the user wrote it. `is_ours` tells `trntensor.einsum` from torch's products."""

    subscripts: Subscripts
    options: Options = Options()
    is_ours: bool = False


def contraction(
    step: Step, operands: Sequence[TensorType], kind: TensorType, options: CaptureOptions
) -> tuple[Step, TensorType]:
    """The step that `einsum` would build for a contraction, whose constant says how it was written."""
    equation, shared = step.equation, options.shared
    written = step.constants[0] if step.constants else Written(Terms(equation.inputs, equation.output))
    own = written.options
    own = replace(
        own,
        precision=shared.precision if own.precision == "fast" else own.precision,
        tolerance=None if own.precision == "kahan" else own.tolerance or shared.tolerance,
        distributed=shared.distributed,
    )
    context = context_of(())
    has_no_kernel = own.precision == "fast" and kind.dtype not in KERNEL_DTYPES and len(operands) > 1
    if has_no_kernel and not written.is_ours and context.forces_kernels and options.are_defaults:
        raise Unfused  # torch computes it, where our einsum would refuse
    is_plain = own == Options(optimize=own.optimize) and shared.limit_bytes is None
    if not step.constants and is_plain:
        return step, kind
    if kind.tracked and not (is_plain and context.chip is None and not kind.resident):
        limits = (own.limit_bytes, shared.limit_bytes and max(1, shared.limit_bytes // _SHARE_OF_A_CALL))
        own = replace(own, limit_bytes=min(filter(None, limits), default=None))
        call = Differentiable(_plan(written, own, operands), own, kind.dtype)
        return Step(shaped(kind.shape), step.operands, CALL, (call,)), kind
    # A result in a GEMM's own order costs nothing to make contiguous, as `a @ b` promises it is.
    is_natural = (
        step.is_primitive
        and len(operands) == 2
        and equation.output == sum((step.roles[role] for role in ("batch", "m", "n")), ())
    )
    constants = (Einsum(_plan(written, own, operands), kind.dtype),) if step.constants else ()
    return step.but(constants=constants, precision=own.precision, tolerance=own.tolerance), kind.but(
        order="C" if is_natural and not kind.resident else None
    )


def _plan(written: Written, options: Options, operands: Sequence[TensorType]) -> Plan:
    try:
        return Plan(options.request(written.subscripts, tuple(kind.shape for kind in operands)))
    except EinsumError:
        raise Unfused from None  # the call itself then says what is wrong
