"""The passes in their order, and the executable that they give."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import torch

from trntensor.backends.site import Function, Site
from trntensor.compiler.context import Context, Remarks
from trntensor.compiler.contractions import lower_contractions
from trntensor.compiler.formulas import fuse_formulas
from trntensor.compiler.fuse import fuse
from trntensor.compiler.layouts import order_intermediates
from trntensor.compiler.match import match_kernels, match_sums
from trntensor.compiler.memory import held_bytes, plan_buffers
from trntensor.compiler.pairs import expand_pair_sums
from trntensor.compiler.permuted import fuse_permuted
from trntensor.compiler.place import place
from trntensor.compiler.prologues import fold_prologues
from trntensor.compiler.share import share_work
from trntensor.compiler.simplify import is_pipeline, separate_results, sink_slices, split_paths
from trntensor.compiler.structures import lower_structures
from trntensor.compiler.sums import expand_block_sums
from trntensor.errors import MemoryLimitError
from trntensor.interpreter import loops
from trntensor.interpreter.routine import Routine
from trntensor.ir.equation import shaped
from trntensor.ir.ops import CONTRACT, FOR_BLOCKS
from trntensor.ir.printer import show
from trntensor.ir.program import Program, Step
from trntensor.ir.types import NUMBER
from trntensor.ir.verify import verify
from trntensor.nki import payback
from trntensor.plan.cache import Plan, executables, keep
from trntensor.plan.limits import format_bytes, shortfall
from trntensor.runtime.machine import host
from trntensor.runtime.ranks import join, sharing_among
from trntensor.runtime.workspace import available_bytes, ceiling, release_workspace
from trntensor.torch_internals import is_autocasting, no_autocast

Pass = Callable[[Program, Context], Program]

# Of a limit: the largest value that fusion may leave whole, tried in turn until the program fits.
_KEPT_SHARES = (2, 4, 16, 64)
# Past this many tiles, each must average `_MIN_TILE_POINTS`, or the run would be all overhead.
_FREE_TILES, _MIN_TILE_POINTS = 2**14, 2**15


def passes(source: Program) -> dict[str, Pass]:
    return {
        "split_paths": split_paths,
        "sink_slices": sink_slices,
        "match_sums": match_sums,
        "order_intermediates": order_intermediates,
        "fuse_formulas": fuse_formulas,
        "fuse_permuted": fuse_permuted,
        "fuse": fuse,
        "expand_pair_sums": expand_pair_sums,
        "lower_structures": lower_structures,
        "lower_contractions": lower_contractions,
        "match_kernels": match_kernels,
        "expand_block_sums": expand_block_sums,
        "share_work": share_work,
        "separate_results": lambda program, context: separate_results(source, program),
        "place": place,
        "fold_prologues": fold_prologues,
        "plan_buffers": plan_buffers,
    }


def stages(source: Program, context: Context) -> Iterator[tuple[str, Program]]:
    """Run the passes, and yield the program after each that changes it."""
    verify(program := source, stage="the front end")
    is_placed = False
    for name, run in passes(source).items():
        is_placed |= run is place
        if (after := run(program, context)) is not program:
            verify(program := after, is_placed, f"after {name}")
            yield name, program


class Executable:
    """A compiled program. It is bound to its backends at its first run, so compiling starts no device."""

    def __init__(self, source: Program, context: Context) -> None:
        self.source, self.context = source, replace(context, remarks=Remarks())
        self.deferrals: payback.Deferrals = {}  # the steps that "auto" will move once they have run enough
        *_, (_, self.program) = self._stages(self.context, self.deferrals)

    def _stages(self, context: Context, deferrals: payback.Deferrals) -> list[tuple[str, Program]]:
        # Ranks must place alike, and need not have made the same calls before.
        with payback.collecting(deferrals if context.ranks == 1 else None):
            return list(stages(self.source, context))

    @cached_property
    def peak_bytes(self) -> int:
        """Apart from its results, and from scratch that is cut to what a limit leaves."""
        return max(held_bytes(self.program), default=0)

    @cached_property
    def host_bytes(self) -> int:
        return max(held_bytes(self.program, host_only=True), default=0)

    @cached_property
    def result_bytes(self) -> int:
        program = self.program
        owners = {program.memory[result] for result in program.results}
        return sum(program.size_bytes(owner) for owner in owners if owner in program.computed)

    def listings(self) -> dict[str, str]:
        """The printed program before the passes, and after each that changes it."""
        found = {"source": (last := show(self.source))}
        for name, program in self._stages(replace(self.context, remarks=Remarks()), {}):
            if (text := show(program)) != last:
                found[name] = last = text
        return found

    @cached_property
    def routine(self) -> Routine:
        site = Site(Step(shaped(()), ()), (), NUMBER, self.context.device, self.context.is_finite)
        return Routine(self.program, loops.bind, site)

    @cached_property
    def function(self) -> Function:
        """The first result, for a caller that has seen to autocast, and needs no limit or ranks."""
        return (lambda *inputs: self._run(inputs)[0]) if self.deferrals else self.routine.as_function()

    def __call__(self, *inputs: Any, distributed: Any = False, also_agreed: object = None) -> list[Any]:
        """Run it. Ranks first check that they hold the same program, and the same `also_agreed`."""
        context = self.context
        if context.ranks == 1 and context.limit_bytes is None and not is_autocasting():
            return self._run(inputs)
        with ExitStack() as stack:
            if context.ranks > 1:
                device = next(
                    (kind.device for kind in self.source.types if kind.device and kind.device.type != "cpu"),
                    None,
                )
                stack.enter_context(
                    sharing_among(join(distributed, (self._fingerprint, also_agreed), device))
                )
            stack.enter_context(ceiling(context.limit_bytes))
            stack.enter_context(no_autocast())  # the dtypes have been settled
            return self._run(inputs)

    def _run(self, inputs: tuple[Any, ...]) -> list[Any]:
        if self.deferrals:
            payback.count(self.deferrals)
        try:
            return self.routine.run(*inputs)
        except KeyboardInterrupt:
            release_workspace()
            raise

    @cached_property
    def _fingerprint(self) -> str:
        """What ranks must agree on. Labels need not print alike, and operands may lie in different places."""

        def work(program: Program, only: str | None) -> list[Any]:
            steps = [
                (step, program.types[value])
                for value, step in program.assignments()
                if only in (None, step.op)
            ]
            return [
                (s.op, s.equation.inputs, s.equation.output, s.equation.extents, s.precision, k.dtype)
                for s, k in steps
            ]

        shared = [step.loop for step in self.program.steps if step.op == FOR_BLOCKS and step.loop.shared]
        dtypes = [kind.dtype for kind in self.source.types]
        return repr(
            (
                work(self.source, None),
                dtypes,
                [(loop.domain, loop.shared, work(loop.body, CONTRACT)) for loop in shared],
            )
        )


def compile_program(source: Program, context: Context) -> Executable:
    """Compile within the context's limit, or raise MemoryLimitError with one that would do."""
    limit = context.limit_bytes
    if limit is None or not is_pipeline(source):
        return Executable(source, context)
    if (found := _fused_within(source, context, limit)) is not None:
        return found
    enough = max(2 * limit, 2**10)
    while _fused_within(source, context, enough) is None:
        enough *= 2
    raise shortfall(limit, enough, "a memory_limit")


def _fused_within(source: Program, context: Context, limit: int) -> Executable | None:
    for share in _KEPT_SHARES:
        try:
            found = Executable(source, replace(context, limit_bytes=limit, kept_bytes=limit // share))
        except MemoryLimitError as error:
            if error.least_bytes is None or _has_own_limit(source, error.least_bytes):
                raise
            continue
        tiled = [
            step.loop for step in found.program.steps if step.op == FOR_BLOCKS and step.loop.level == "tile"
        ]
        if any(
            loop.domain.count > _FREE_TILES
            and max(prod(step.equation.extents) for step in loop.body.steps) < _MIN_TILE_POINTS
            for loop in tiled
        ):
            return None
        if found.peak_bytes <= limit - limit // 16:
            return found
    return None


def _has_own_limit(source: Program, least_bytes: int) -> bool:
    """Whether an einsum's own limit, which no other can raise, may be what falls short."""
    limits = (
        step.constants[0].plan.request.limit_bytes
        for step in source.steps
        if step.op == CONTRACT and step.constants
    )
    return any(limit is not None and limit < least_bytes for limit in limits)


def compiled(key: Hashable, plan: Plan | None, build: Callable[[], Program], context: Context) -> Executable:
    """The cached executable of the program that `key` stands for."""
    found = executables.get((key, context))
    return keep((key, context), plan, compile_program(build(), context)) if found is None else found[1]


def fitted(
    compile_in: Callable[[Context], Executable], context: Context, streams: bool = False
) -> Executable:
    """Compile under a limit that the machine sets, if it must. Work that `streams` always has one."""
    found, assumed = compile_in(context), host()
    peak, result, limit = found.peak_bytes, found.result_bytes, context.limit_bytes
    is_streamed = streams and limit is None and found.host_bytes > assumed.stream_bytes * 2 // 3
    if peak + result <= assumed.unchecked_bytes and not is_streamed:
        return found
    room = free_bytes(found.program, peak + result)
    if result > room:
        raise MemoryLimitError(
            f"the result alone takes {format_bytes(result)}, and only {format_bytes(room)} of memory is "
            "free. Pass a numpy.memmap or an h5py dataset as out=."
        )
    # Ranks must agree, and free memory differs among them. A power of two also lets the executable be reused.
    share = (room - result) * 3 // 4 // context.ranks
    most = min(1 << max(0, share.bit_length() - 1), limit or share + 1)
    if is_streamed and assumed.stream_bytes < most:
        try:
            return compile_in(replace(context, limit_bytes=assumed.stream_bytes))
        except MemoryLimitError:  # it was no promise, and the free memory may do
            pass
    if not is_streamed and (
        peak + 8 * assumed.unchecked_bytes <= share or (limit is not None and limit <= share)
    ):
        return found
    try:
        return compile_in(replace(context, limit_bytes=most))
    except MemoryLimitError as error:
        if is_pipeline(found.source) and peak + result <= room:
            return found
        error.args = (f"{error}; {format_bytes(room)} of memory is free",)
        error.free_bytes = room
        raise


def free_bytes(program: Program, wanted_bytes: int) -> int:
    """The memory left where a program's values lie."""
    device = next((kind.device for kind in program.types if kind.device and kind.device.type != "cpu"), None)
    if device is None or device.type in ("xla", "neuron"):
        return available_bytes(wanted_bytes)
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return 2**200  # meta takes none, and others raise for themselves
