"""Run-time control: registers, loops on the device, and the barrier between two cores."""

from collections.abc import Callable, Iterator
from typing import Any

from trntensor.nki.emulator import enums
from trntensor.nki.emulator.core import BARRIER, DRAIN, GPSIMD, Core, current
from trntensor.nki.emulator.costs import GPSIMD_START_CYCLES
from trntensor.nki.emulator.dtypes import INTEGERS
from trntensor.nki.emulator.errors import KernelError, NotModelledError
from trntensor.nki.emulator.isa_dma import touch
from trntensor.nki.emulator.memory import Region, Scope
from trntensor.nki.emulator.operands import check_tensor, indices, moved, stored
from trntensor.nki.emulator.tensor import NkiTensor, in_bounds
from trntensor.nki.emulator.values import Register, integer, integers

MAX_WHILE_ITERATIONS = 100_000  # the chip gives up after 30 s, and the emulator must not hang either


def register_alloc(x: Any = None) -> Register:
    current()
    return Register(None, is_set=False) if x is None else Register(_value(x, "a register's value"))


def register_move(dst: Any, src: Any) -> None:
    _register(dst)._write(_value(src, "register_move's src"))


def register_load(dst: Any, src: Any) -> None:
    core = current()
    src = _one_element(core, "register_load", src, is_write=False)
    core.program.reads_values = True
    _register(dst)._write(int(stored(src).item()) if core.computes else None)


def register_store(dst: Any, src: Any) -> None:
    core = current()
    value = _register(src)._read()
    dst = _one_element(core, "register_store", dst, is_write=True)
    if core.computes:
        stored(dst)[...] = value


def _one_element(core: Core, name: str, view: Any, is_write: bool) -> NkiTensor:
    check_tensor(view, f"{name}'s tensor")
    if view.size != 1 or view.buffer is enums.PSUM or view.dtype not in INTEGERS:
        raise KernelError(f"{name} takes one integer in SBUF or HBM, not {view}")
    if view._indirect is not None:
        view = moved(view, (indices(core, view) or [0])[0])
        if not in_bounds(view):
            raise KernelError(f"{name}: a run-time index is out of bounds of {view._home}")
    touched: list[Region] = []
    touch(core, view, touched, is_write)
    # The sequencers that need the value all wait for it.
    seconds = GPSIMD_START_CYCLES / core.hz[GPSIMD] if view._on_chip else core.target.dma_latency_seconds
    core.issue(
        name, GPSIMD if is_write else DRAIN, seconds, () if is_write else touched, touched if is_write else ()
    )
    return view


def _register(value: Any) -> Register:
    if not isinstance(value, Register):
        raise KernelError(f"expected a register from nisa.register_alloc, not {value!r}")
    return value


def _value(value: Any, what: str) -> int | None:
    return value._read() if isinstance(value, Register) else integer(value, what)


def _known(value: Any, what: str) -> int:
    result = _value(value, what)
    if result is None:
        raise NotModelledError(f"{what} comes from a meta tensor, which holds no values: run on real tensors")
    return result


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Register], Any], step: Any = 1) -> None:
    if integer(step, "fori_loop's step") < 1:
        raise KernelError(f"fori_loop's step must be positive, not {step}")
    loop = _Loop(current(), body_fun)
    for index in range(_known(lower, "fori_loop's lower"), _known(upper, "fori_loop's upper"), step):
        if loop.iterate(index) is not None:
            raise KernelError(
                "fori_loop's body returns nothing: carry state in tiles allocated before the loop"
            )


def while_loop(init: Any, body_fun: Callable[[Register], Any]) -> None:
    loop, condition = _Loop(current(), body_fun), _register(init)
    for _ in range(MAX_WHILE_ITERATIONS):
        value = _known(condition, "while_loop's condition")
        if value == 0:
            return
        condition = _register(loop.iterate(value))
    raise KernelError(f"while_loop has not ended after {MAX_WHILE_ITERATIONS} iterations")


class _Loop:
    """A loop on the device. The compiler sees its body once, so every iteration must issue the same."""

    def __init__(self, core: Core, body: Callable[[Register], Any]) -> None:
        self.core, self.body = core, body
        self.place = len(core.trip_counts)
        core.trip_counts.append(0)
        self.first: list[tuple[str, float]] | None = None

    def iterate(self, index: int) -> Any:
        core = self.core
        outer, start, loops = core.scope, len(core.trace), len(core.repeated)
        core.trip_counts[self.place] += 1
        core.scope = Scope()
        result = self.body(Register(index, read_only=True))
        core.scope.is_open, core.scope = False, outer
        core.issue("branch", DRAIN, 0.0, (), ())
        issued = list(self._compiled(start, loops))
        if self.first is None:
            self.first = issued
            return result
        if issued != self.first and not core.program.reads_values:
            raise KernelError(
                "a device loop's iterations issue different instructions, but its body is compiled once: "
                "it must not change Python values outside it"
            )
        core.repeated[loops:] = [range(start, len(core.trace))]
        return result

    def _compiled(self, start: int, loops: int) -> Iterator[tuple[str, float]]:
        """The instructions from `start` on, without the repeats of inner loops."""
        trace = self.core.trace
        for repeat in [*self.core.repeated[loops:], range(len(trace), len(trace))]:
            yield from ((each.name, each.seconds) for each in trace[start : repeat.start])
            start = repeat.stop


def core_barrier(data: Any, cores: Any, engine: Any = enums.engine.gpsimd, name: Any = None) -> None:
    core = current()
    check_tensor(data, "core_barrier's data")
    enums.check_member(engine, enums.engine, "core_barrier's engine")
    if core.program.lnc != 2 or integers(cores, "core_barrier's cores") != (0, 1):
        raise KernelError("core_barrier takes cores=(0, 1), and needs lnc=2")
    if data.buffer is not enums.SHARED_HBM:
        raise KernelError(f"core_barrier's data must be in shared HBM, not {data}")
    core.issue("core_barrier", BARRIER, core.target.dma_latency_seconds, (), ())
    core.epochs[data._home] = core.epochs.get(data._home, 0) + 1
    core.wait_for_peer()
