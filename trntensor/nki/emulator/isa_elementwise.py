"""The instructions that map tiles to tiles, element by element."""

from typing import Any

import numpy as np

from trntensor.nki.emulator import costs, dtypes, enums
from trntensor.nki.emulator.core import GPSIMD, SCALAR, VECTOR, current
from trntensor.nki.emulator.dtypes import INTEGERS, ITEMSIZE, storage
from trntensor.nki.emulator.enums import PSUM
from trntensor.nki.emulator.errors import KernelError
from trntensor.nki.emulator.operands import (
    assign,
    column_or_constant,
    floats,
    operand,
    pick_engine,
    regions,
    rows,
    same_size,
    stored,
)
from trntensor.nki.emulator.operators import ARITHMETIC, BINARY, BITWISE, UNARY, apply, operator_name
from trntensor.nki.emulator.tensor import NkiTensor
from trntensor.nki.emulator.values import flag, number

_UNKNOWN = enums.engine.unknown
_SCALAR_OPS = BINARY | UNARY
VECTOR_OPS = tuple(name for name in ARITHMETIC if name != "power")
_ON_SCALAR_ENGINE = (["multiply"], ["add"], ["multiply", "add"])


def tensor_copy(dst: Any, src: Any, engine: Any = _UNKNOWN, name: Any = None) -> None:
    core = current()
    dst, src = operand(core, dst, "tensor_copy's dst", 4), operand(core, src, "tensor_copy's src", 4)
    count = same_size("tensor_copy", dst, src)
    allowed = (VECTOR, GPSIMD) if core.version == 2 else (VECTOR, SCALAR, GPSIMD)
    stream = pick_engine("tensor_copy", engine, allowed, dst, src)
    seconds = costs.seconds(core, stream, count / costs.one_input_speedup(core, stream, dst, src), dst, src)
    core.issue("tensor_copy", stream, seconds, (src._region,), (dst._region,))
    if core.computes:
        assign(dst, stored(src), src.dtype)


def memset(dst: Any, value: Any, engine: Any = _UNKNOWN, name: Any = None) -> None:
    core = current()
    dst = operand(core, dst, "memset's dst", 4)
    stream = pick_engine("memset", engine, (VECTOR, GPSIMD), dst)
    value = number(value, "memset's value")
    if dst.dtype in INTEGERS:
        low, high = (0, 1) if dst.dtype == "bool" else (np.iinfo(dst.dtype).min, np.iinfo(dst.dtype).max)
        if isinstance(value, float) or not low <= value <= high:
            raise KernelError(f"memset of {dst.dtype} takes an int from {low} to {high}, not {value!r}")
    if dst.buffer is PSUM and ITEMSIZE[dst.dtype] < 4 and core.version < 4:
        raise KernelError(f"memset cannot write {dst.dtype} to PSUM on {core.target.name} (NCC_IBIR441)")
    cycles = dst._region.footprint.count / (2 if value == 0 and ITEMSIZE[dst.dtype] == 2 else 1)
    core.issue("memset", stream, costs.seconds(core, stream, cycles, dst), (), (dst._region,))
    if core.computes:
        is_exact = dst.dtype in INTEGERS
        stored(dst)[...] = value if is_exact else dtypes.narrow(np.full(1, value, np.float32), dst.dtype)


def tensor_tensor(
    dst: Any, data1: Any, data2: Any, op: Any, engine: Any = _UNKNOWN, name: Any = None
) -> None:
    core = current()
    op = operator_name(op, BINARY, "tensor_tensor's op")
    dst = operand(core, dst, "tensor_tensor's dst")
    a, b = operand(core, data1, "tensor_tensor's data1"), operand(core, data2, "tensor_tensor's data2")
    count = same_size("tensor_tensor", dst, a, b)
    check_one_in_psum("tensor_tensor", a, b)
    is_integer = all(t.dtype in ("int32", "uint32") and t.buffer is not PSUM for t in (dst, a, b))
    allowed: tuple[int, ...] = (GPSIMD, VECTOR) if is_integer else (VECTOR, GPSIMD)
    if op in BITWISE:
        check_bits("tensor_tensor", dst, a, b)
        allowed = (VECTOR,)
    stream = pick_engine("tensor_tensor", engine, (GPSIMD,) if op == "power" else allowed, dst, a, b)
    passes = 2 if stream == GPSIMD else costs.two_input_passes(core, op, dst, a, b)
    seconds = costs.seconds(core, stream, passes * count, dst, a, b)
    core.issue("tensor_tensor", stream, seconds, (a._region, b._region), (dst._region,))
    if not core.computes:
        return
    if op in BITWISE:
        assign(dst, apply(op, _bits(a, dst), _bits(b, dst)), dst.dtype)
    elif is_integer and stream == GPSIMD and op != "power":
        exact = apply(op, rows(a).astype(np.int64), rows(b).astype(np.int64))
        assign(dst, exact.astype(dst.dtype), dst.dtype)
    else:
        assign(dst, apply(op, floats(a), floats(b)))


def tensor_scalar(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: Any = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: Any = False,
    engine: Any = _UNKNOWN,
    name: Any = None,
) -> None:
    core = current()
    dst, data = operand(core, dst, "tensor_scalar's dst"), operand(core, data, "tensor_scalar's data")
    count = same_size("tensor_scalar", dst, data)
    if (op1 is None) != (operand1 is None):
        raise KernelError("tensor_scalar takes op1 and operand1 together, or neither")
    given = [(op0, operand0, reverse0)] + ([] if op1 is None else [(op1, operand1, reverse1)])
    ops = [operator_name(op, _SCALAR_OPS, "tensor_scalar's op") for op, _, _ in given]
    is_bitwise = ops[0] in BITWISE
    if is_bitwise != (ops[-1] in BITWISE):
        raise KernelError("tensor_scalar cannot mix a bitwise operator with an arithmetic one")
    kind = None if is_bitwise else "float32"
    values = [column_or_constant(core, value, data, "tensor_scalar's operand", kind) for _, value, _ in given]
    flips = [flag(reverse, "tensor_scalar's reverse") for _, _, reverse in given]
    allowed: tuple[int, ...] = (VECTOR, GPSIMD)
    if is_bitwise:
        check_bits("tensor_scalar", dst, data, *values)
        allowed = (VECTOR,)
    elif "power" in ops:
        allowed = (GPSIMD,)
    elif core.version >= 3 and ops in _ON_SCALAR_ENGINE:
        allowed += (SCALAR,)
    stream = pick_engine("tensor_scalar", engine, allowed, dst, data, *values)
    seconds = costs.seconds(core, stream, count / costs.one_input_speedup(core, stream, dst, data), dst, data)
    core.issue("tensor_scalar", stream, seconds, regions(data, *values), (dst._region,))
    if core.computes:
        result = _bits(data, dst) if is_bitwise else floats(data)
        for op, value, flip in zip(ops, values, flips, strict=True):
            result = apply(op, result, _bits(value, dst) if is_bitwise else floats(value), flip)
        assign(dst, result, dst.dtype if is_bitwise else "float32")


def scalar_tensor_tensor(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: Any = False,
    reverse1: Any = False,
    name: Any = None,
) -> None:
    core, what = current(), "scalar_tensor_tensor"
    op0, op1 = (operator_name(op, VECTOR_OPS, f"{what}'s op") for op in (op0, op1))
    dst, data = operand(core, dst, f"{what}'s dst"), operand(core, data, f"{what}'s data")
    first = column_or_constant(core, operand0, data, f"{what}'s operand0")
    second = operand(core, operand1, f"{what}'s operand1")
    count = same_size(what, dst, data, second)
    check_one_in_psum(what, data, second)
    reverse0, reverse1 = flag(reverse0, "reverse0"), flag(reverse1, "reverse1")
    seconds = costs.seconds(core, VECTOR, 2 * count, dst, data, second)
    core.issue(what, VECTOR, seconds, regions(data, first, second), (dst._region,))
    if core.computes:
        assign(dst, apply(op1, apply(op0, floats(data), floats(first), reverse0), floats(second), reverse1))


def reciprocal(dst: Any, data: Any, name: Any = None) -> None:
    core = current()
    dst, data = operand(core, dst, "reciprocal's dst"), operand(core, data, "reciprocal's data")
    seconds = costs.seconds(core, VECTOR, 8 * same_size("reciprocal", dst, data), dst, data)
    core.issue("reciprocal", VECTOR, seconds, (data._region,), (dst._region,))
    if core.computes:
        assign(dst, np.reciprocal(floats(data)))


def tensor_copy_predicated(
    dst: Any, src: Any, predicate: Any, reverse_pred: Any = False, name: Any = None
) -> None:
    core, what = current(), "tensor_copy_predicated"
    dst, predicate = operand(core, dst, f"{what}'s dst"), operand(core, predicate, f"{what}'s predicate")
    count = same_size(what, dst, predicate)
    if predicate.dtype not in ("uint8", "uint16", "uint32"):
        raise KernelError(f"{what}'s predicate must be uint8, uint16 or uint32, not {predicate.dtype}")
    if isinstance(src, NkiTensor):
        src = operand(core, src, f"{what}'s src")
        same_size(what, dst, src)
        check_one_in_psum(what, src, predicate)
        if src.dtype != dst.dtype:
            raise KernelError(f"{what} cannot cast {src.dtype} to {dst.dtype}")
    else:
        src = number(src, f"{what}'s src")
    # What the predicate leaves alone passes through, so dst counts as read.
    seconds = costs.seconds(core, VECTOR, 2 * count, dst, predicate)
    core.issue(what, VECTOR, seconds, regions(dst, src, predicate), (dst._region,))
    if core.computes:
        new = rows(src) if isinstance(src, NkiTensor) else dtypes.narrow(np.full(1, src, "f4"), dst.dtype)
        chosen = (rows(predicate) != 0) != flag(reverse_pred, "reverse_pred")
        assign(dst, np.where(chosen, new, rows(dst)), dst.dtype)


def check_one_in_psum(name: str, a: NkiTensor, b: NkiTensor) -> None:
    if a.buffer is PSUM and b.buffer is PSUM:
        raise KernelError(f"{name} can read only one of its two tiles from PSUM")


def check_bits(name: str, dst: NkiTensor, *inputs: NkiTensor | float) -> None:
    """Bitwise operators cast nothing."""
    for value in (dst, *inputs):
        if isinstance(value, NkiTensor):
            suits = value.dtype in INTEGERS and ITEMSIZE[value.dtype] == ITEMSIZE[dst.dtype]
        else:
            suits = isinstance(value, int) and -(2**31) <= value < 2**32
        if not suits:
            raise KernelError(f"{name} with a bitwise operator takes integers of one width, not {value!r}")


def _bits(value: NkiTensor | float, like: NkiTensor) -> Any:
    kind = storage(like.dtype)
    return rows(value).view(kind) if isinstance(value, NkiTensor) else np.array(value).astype(kind)
