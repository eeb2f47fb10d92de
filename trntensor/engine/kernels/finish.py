"""Generates an epilogue: elementwise work on finished rows of the product, then stores and float64 sums."""

from math import factorial, log

import torch

from trntensor.engine.frames import BROADCAST, CONTIGUOUS, SCATTERED, C, Job
from trntensor.engine.kernels import elements
from trntensor.engine.kernels.elements import Number
from trntensor.engine.kernels.emit import WORD, Function, Module, Value, Variable
from trntensor.engine.kernels.launch import record
from trntensor.engine.problem import INPUT, MIRROR, NUMBER, PRODUCT, Epilogue, Node, Output, widest
from trntensor.engine.target import Target

_PREFETCH_BYTES = 2048
_SWEEP_PREFETCH_BYTES = 1024
_ROWS_AHEAD = 8
_FACTORS = 4  # the parts of alpha and beta come before a call's other numbers


def finish(target: Target, epilogue: Epilogue, block: torch.dtype, walks: tuple[int, ...] = ()) -> Module:
    """Without `walks`, one kernel serves every layout, and reads from the job how to walk each tensor."""
    return _Generator(target, epilogue, block, walks).generate()


class _Generator:
    def __init__(
        self, target: Target, epilogue: Epilogue, block: torch.dtype, walks: tuple[int, ...]
    ) -> None:
        self.fn = fn = Function(Module(), "main", 9)
        self.epilogue, self.dtype = epilogue, block
        address, bases, numbers, self.block = fn.arguments[:4]
        self.m_tables, self.rows, self.n_tables, self.columns, self.first = fn.arguments[4:]
        self.job: Job[Value] = record(fn, Job, address)
        is_narrow = all(elements.register_kind(node.dtype) == "float" for node in epilogue.nodes)
        self.lanes = target.vector_bytes // (4 if is_narrow and not block.is_complex else 8)
        self.first_input = C + len(epilogue.outputs)
        self.mirror = self.first_input + len(epilogue.inputs)
        tensors = range(C, self.mirror + any(node.op == MIRROR for node in epilogue.nodes))
        self.bases = {tensor: fn.entry(bases, tensor) for tensor in tensors}
        self.walks = {
            t: fn.constant(walks[t - C]) if walks else fn.entry(address + self.job.walks, t) for t in tensors
        }
        # A sweep's time is all here, so it finds where an input's run starts once, and not for each vector.
        self.is_sweep = epilogue.is_sweep
        self.hoisted = {
            t: walks[t - C]
            for t in tensors
            if self.is_sweep and walks and t >= self.first_input and walks[t - C] != SCATTERED
        }
        self.corners: dict[int, Value] = {}
        self.constants: dict[int, Number] = {}
        self.numbers = [fn.load(numbers + at * WORD, "double") for at in range(_FACTORS + epilogue.numbers)]

    def generate(self) -> Module:
        fn, job, outputs = self.fn, self.job, self.epilogue.outputs
        for row in fn.range(0, self.rows):
            starts = {
                t: base + fn.entry(self.m_tables + job.m_table_bytes * t, row)
                for t, base in self.bases.items()
            }
            # Each row prefetches for one lane, of a later row: that reaches every line, transposed or not.
            aheads = {
                t: base + fn.entry(self.m_tables + job.m_table_bytes * t, row + _ROWS_AHEAD)
                for t, base in self.bases.items()
                if t >= self.first_input and t not in self.hoisted
            }
            for start, run in fn.runs(self.first, self.columns, job.c_period):
                sums = {
                    tensor: elements.zeros(fn, widest(output.dtype), self.lanes)
                    for tensor, output in enumerate(outputs, C)
                    if output.summed
                }
                self._hoist(starts, start)
                for column, length in fn.vectors(start, run, self.lanes):
                    product = self.block + row * job.block_row_bytes + column * self.dtype.itemsize
                    if not self.is_sweep:
                        fn.prefetch(product + job.block_row_bytes * 2)
                    for tensor, ahead in aheads.items():
                        with fn.when(self.walks[tensor].differs(BROADCAST)):
                            fn.prefetch(ahead + fn.load(self._table(tensor, column + row % self.lanes)))
                    values: list[Number] = []
                    for node in self.epilogue.nodes:
                        values.append(self._evaluate(node, values, product, starts, column, length))
                    for tensor, output in enumerate(outputs, C):
                        place = (tensor, starts[tensor], column, length)
                        if output.summed:
                            self._add(output, values[output.node], sums[tensor], *place)
                        else:
                            self._store(output, values[output.node], *place)
                for tensor, variables in sums.items():
                    with fn.when(self.walks[tensor].equals(BROADCAST)):
                        total = tuple(part.total().splat(1) for part in elements.read(variables))
                        self._add_at(starts[tensor] + fn.load(self._table(tensor, start)), total, None)
        return fn.module

    def _hoist(self, starts: dict[int, Value], column: Value) -> None:
        for tensor, how in self.hoisted.items():
            dtype = self.epilogue.inputs[tensor - self.first_input]
            address = starts[tensor] + self.fn.load(self._table(tensor, column))
            if how == BROADCAST:
                self.constants[tensor] = elements.broadcast(self.fn, dtype, address, self.lanes)
            else:
                self.corners[tensor] = address - column * dtype.itemsize

    def _table(self, tensor: int, column: Value) -> Value:
        return self.n_tables + self.job.n_table_bytes * tensor + column * WORD

    def _walk(
        self, dtype: torch.dtype, tensor: int, start: Value, column: Value, length: Value | None
    ) -> Number:
        if tensor in self.constants:
            return self.constants[tensor]
        if tensor in self.corners:
            address = self.corners[tensor] + column * dtype.itemsize
            self.fn.prefetch(address + _SWEEP_PREFETCH_BYTES)
            return elements.load(self.fn, dtype, address, self.lanes, length)
        table = self._table(tensor, column)
        return elements.walk(self.fn, dtype, self.walks[tensor], start, table, self.lanes, length)

    def _evaluate(
        self,
        node: Node,
        values: list[Number],
        product: Value,
        starts: dict[int, Value],
        column: Value,
        length: Value | None,
    ) -> Number:
        if node.op == PRODUCT:
            return elements.rounded(
                elements.load(self.fn, self.dtype, product, self.lanes, length), node.dtype
            )
        if node.op == MIRROR:
            mirrored = self._walk(self.dtype, self.mirror, starts[self.mirror], column, length)
            return elements.rounded(mirrored, node.dtype)
        if node.op == INPUT:
            tensor = self.first_input + node.arguments[0]
            return self._walk(node.dtype, tensor, starts[tensor], column, length)
        if node.op == NUMBER:
            return elements.rounded(
                (self.numbers[_FACTORS + node.arguments[0]].splat(self.lanes),), node.dtype
            )
        if node.op == "imag":
            number = values[node.arguments[0]]
            return elements.rounded(number[1:] or (number[0].like(0),), node.dtype)
        # As in torch, a 16-bit operation takes a Python number unrounded.
        arguments = [
            (values[at][0].to_float(elements.register_kind(node.dtype)),)
            if self.epilogue.nodes[at].op == NUMBER and not node.dtype.is_complex
            else elements.rounded(values[at], node.dtype)
            for at in node.arguments
        ]
        return elements.rounded(_apply(node.op, *arguments), node.dtype)

    def _store(
        self, output: Output, value: Number, tensor: int, start: Value, column: Value, length: Value | None
    ) -> None:
        fn, dtype, table = self.fn, output.dtype, self._table(tensor, column)
        result = elements.zeros(fn, dtype, self.lanes)
        elements.write(result, elements.rounded(value, dtype))
        if tensor == C:
            alpha, beta = self.numbers[:2], self.numbers[2:4]
            has_beta = beta[0].differs(0) | beta[1].differs(0)
            with fn.when(alpha[0].differs(1) | alpha[1].differs(0) | has_beta):
                wide = elements.zeros(fn, widest(dtype), self.lanes)
                elements.write(wide, _scaled(elements.rounded(value, widest(dtype)), *alpha))
                with fn.when(has_beta):
                    old = elements.rounded(self._walk(dtype, tensor, start, column, length), widest(dtype))
                    elements.write(wide, elements.add(elements.read(wide), _scaled(old, *beta)))
                elements.write(result, elements.rounded(elements.read(wide), dtype))
        for is_contiguous in fn.either(self.walks[tensor].equals(CONTIGUOUS)):
            if is_contiguous:
                fn.prefetch(start + fn.load(table) + _PREFETCH_BYTES, write=True)
                elements.store(fn, dtype, start + fn.load(table), elements.read(result), length)
                continue
            spare = fn.stack(self.lanes * dtype.itemsize)
            elements.store(fn, dtype, spare, elements.read(result))
            for lane in fn.range(0, self.lanes if length is None else length):
                fn.store(
                    start + fn.entry(table, lane),
                    fn.load(spare + lane * dtype.itemsize, f"i{8 * dtype.itemsize}"),
                )

    def _add(
        self,
        output: Output,
        value: Number,
        sums: list[Variable],
        tensor: int,
        start: Value,
        column: Value,
        length: Value | None,
    ) -> None:
        fn, wide, table = self.fn, widest(output.dtype), self._table(tensor, column)
        value = elements.rounded(value, wide)
        for is_broadcast in fn.either(self.walks[tensor].equals(BROADCAST)):
            if is_broadcast:
                elements.write(sums, elements.add(elements.read(sums), elements.masked(fn, value, length)))
                continue
            for is_contiguous in fn.either(self.walks[tensor].equals(CONTIGUOUS)):
                if is_contiguous:
                    self._add_at(start + fn.load(table), value, length)
                    continue
                spare = fn.stack(self.lanes * wide.itemsize)
                elements.store(fn, wide, spare, value)
                for lane in fn.range(0, self.lanes if length is None else length):
                    term = elements.load(fn, wide, spare + lane * wide.itemsize, 1)
                    self._add_at(start + fn.entry(table, lane), term, None)

    def _add_at(self, address: Value, value: Number, length: Value | None) -> None:
        wide = torch.complex128 if len(value) == 2 else torch.float64
        old = elements.load(self.fn, wide, address, value[0].lanes, length)
        elements.store(self.fn, wide, address, elements.add(old, value), length)


def _scaled(number: Number, real: Value, imaginary: Value) -> Number:
    """A real factor scales each part by itself, so that an inf in one does not make a NaN of the other."""
    by_parts = tuple(part * real for part in number)
    if len(number) == 1:
        return by_parts
    whole = elements.multiply(number, (real, imaginary))
    return tuple(imaginary.equals(0).select(x, y) for x, y in zip(by_parts, whole, strict=True))


def _apply(op: str, x: Number, y: Number = ()) -> Number:
    match op:
        case "cast" | "real":
            return x
        case "conj":
            return (x[0], *(-part for part in x[1:]))
        case "neg":
            return tuple(-part for part in x)
        case "add":
            return elements.add(x, y)
        case "sub":
            return elements.add(x, _apply("neg", y))
        case "mul":
            return elements.multiply(x, y)
        case "square":
            return elements.multiply(x, x)
    (real,), one = x, x[0].like(1)
    match op:
        case "div":
            return (real / y[0],)
        case "reciprocal":
            return (one / real,)
        case "sqrt":
            return (real.intrinsic("sqrt"),)
        case "rsqrt":
            return (one / real.intrinsic("sqrt"),)
        case "abs":
            return (real.intrinsic("fabs"),)
        case "relu":
            return (real.max(0),)
        case "exp":
            return (_exp(real),)
        case "sigmoid":
            return (one / (_exp(-real) + 1),)
    raise ValueError(f"an epilogue cannot do {op!r}")


def _exp(x: Value) -> Value:
    """exp(x) = 2^n exp(r), with |r| at most ln(2) / 2 and a Taylor series for exp(r)."""
    is_double = x.kind == "double"
    integer, mantissa, bias, degree, limit = (
        ("i64", 52, 1023, 13, 750) if is_double else ("i32", 23, 127, 7, 105)
    )
    # ln(2) in two words, the first of which the type holds exactly.
    high, low = (log(2), 2.3190468138462996e-17) if is_double else (0.693359375, log(2) - 0.693359375)
    x = x.min(limit).max(-limit)
    shifter = 1.5 * 2**mantissa  # adding it rounds to an integer, which is left in the low bits
    shifted = x.fma(1 / log(2), shifter)
    n = shifted - shifter
    r = n.fma(-low, n.fma(-high, x))
    series = x.like(1 / factorial(degree))
    for power in reversed(range(degree)):
        series = series.fma(r, 1 / factorial(power))
    exponent = shifted.convert("bitcast", integer) - x.like(shifter).convert("bitcast", integer)
    for half in (exponent >> 1, exponent - (exponent >> 1)):  # in two steps, to reach subnormals and inf
        series *= ((half + bias) << mantissa).convert("bitcast", x.kind)
    return series
