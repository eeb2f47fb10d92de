"""einsum under `torch.compile`.

Dynamo cannot trace the planner. A plain call becomes one operator, which the compiler's later stages expand
into the planned steps; any other call breaks the graph and runs as it would uncompiled.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trntensor.contract.dtypes import HALVES, result_dtype
from trntensor.errors import CastingError
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.plan.cache import Request, look_up
from trntensor.plan.paths import read_optimize
from trntensor.runtime.operands import read_dtype

_library = torch.library.Library("trntensor", "FRAGMENT")
_library.define("einsum(str subscripts, Tensor[] operands, str optimize, ScalarType? dtype) -> Tensor")


def _planned(subscripts: str, operands: Sequence[Tensor], optimize: str, asked: torch.dtype | None) -> Tensor:
    # A symbolic size is planned at its present value. The steps, as einsums, hold for any other.
    shapes = tuple(tuple(_hint(size) for size in operand.shape) for operand in operands)
    entry = look_up(Request(subscripts, shapes, optimize=read_optimize(optimize)))
    dtype = result_dtype(entry.equation, operands, [False] * len(operands), (), None, asked, None, True)
    assert isinstance(dtype, torch.dtype)
    steps = entry.program.steps
    work = torch.float32 if dtype in HALVES and len(steps) > 1 else dtype
    values = [operand.to(dtype).to(work) for operand in operands]
    with torch._C._DisableAutocast():
        for step in steps:
            result = torch.einsum(step.equation.letters(), *(values[n] for n in step.operands))
            values.append(result.to(work))
    return values[-1].to(dtype)


_library.impl("einsum", _planned, "CompositeImplicitAutograd")


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _uses_kernels() -> bool:
    return get_backend() in KERNEL_BACKENDS


def _torch_dtype(dtype: Any) -> torch.dtype:
    found = read_dtype(dtype)
    if not isinstance(found, torch.dtype):
        raise CastingError(f"torch has no dtype {found}")
    return found


# What `torch.compiler.assume_constant_result` sets. Calling it would import Dynamo, which takes seconds.
_uses_kernels._dynamo_marked_constant = _torch_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]


def in_graph(subscripts: Any, operands: Sequence[Any], optimize: Any, dtype: Any) -> Tensor | None:
    """Put a call with no other options into the graph being traced, if it can go there."""
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):  # Dynamo 2.9 cannot trace `|`
        operands = operands[0]
    if not isinstance(subscripts, str) or not isinstance(optimize, (str, bool)) or _uses_kernels():
        return None
    if not operands or not all(isinstance(operand, Tensor) for operand in operands):
        return None
    name = optimize if isinstance(optimize, str) else "auto" if optimize else "left-to-right"
    return torch.ops.trntensor.einsum(subscripts, list(operands), name, dtype and _torch_dtype(dtype))
