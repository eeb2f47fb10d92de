"""The pass that turns regions of a pipeline into epilogues, loops over tiles, or generated kernels."""

from collections import Counter
from collections.abc import Sequence

from trntensor.backends.strided import FusedProduct
from trntensor.compiler.context import Context
from trntensor.compiler.epilogues import fold
from trntensor.compiler.partition import Dependencies, in_order, partition
from trntensor.compiler.simplify import is_pipeline
from trntensor.compiler.tiles import HostTiler
from trntensor.ir.domain import Domain
from trntensor.ir.equation import Indices, identity, shaped
from trntensor.ir.graph import Graph, renumbered
from trntensor.ir.ops import CALL, CONTRACT, ELEMENTWISE, TRANSFER, VIEW
from trntensor.ir.printer import show_type
from trntensor.ir.program import CARRY, BlockLoop, Buffer, Program, Step
from trntensor.ir.regions import LOAD, DoesNotFit, Node, Tiling, expand
from trntensor.ir.types import Place, TensorType
from trntensor.nki.ops.region import match
from trntensor.nki.ops.region.driver import GeneratedKernels
from trntensor.nki.ops.region.tiler import DeviceTiler
from trntensor.runtime.dtypes import compute_dtype, is_inexact

_IN_ARENA = 0  # any offset asks for a place in the arena, which `plan_buffers` then chooses


def fuse(program: Program, context: Context) -> Program:
    if not is_pipeline(program):
        return program
    fusable = {value for value in program.computed if _is_fusable(program, value)}
    kernels, cuts = _kernel_regions(program, fusable, context)
    tilings = [each.tiling for each, _ in kernels.values()]
    in_cache = {value for value in fusable if _suits_the_cache(program, value, context)}
    if in_cache:
        found = partition(program, in_cache, HostTiler(program, context.kept_bytes, True), tilings)
        tilings += _without_large_seams(program, found.tilings, fusable - in_cache, context.kept_bytes)
        cuts |= found.cuts
    if context.kept_bytes is not None:  # what is left runs in blocks too, each step wherever it is placed
        found = partition(program, fusable, HostTiler(program, context.kept_bytes, False), tilings)
        tilings += found.tilings
        cuts |= found.cuts
    for value, reason in sorted(cuts.items()):
        where = f"{show_type(program.types[value])} at {program.step(value).line}"
        context.remarks.cuts.append(f"cut at {program.step(value).op} ({where}): {reason}")
    if not tilings:
        return program

    graph = Graph(program.types[: program.inputs.stop])
    values = {value: value for value in program.inputs}

    def new(value: int) -> int:
        if value not in values:  # a view, which is made for its first reader
            values[value] = graph.append(renumbered(program.step(value), new), program.types[value])
        return values[value]

    dependencies = Dependencies(program, tilings)
    for value in in_order(dependencies):
        tiling = dependencies.tiling_of.get(value)
        if tiling is None:
            new(value)
        elif tiling.roots in kernels:
            call = _kernel_call(program, *kernels[tiling.roots], tuple(map(new, tiling.nodes.inputs)), graph)
            for root, item in zip(tiling.roots, call, strict=True):
                values[root] = graph.transfer(item, place=program.types[root].place)
        elif tiling.region.members <= in_cache and (fused := _fused_product(program, tiling, context)):
            call_step = Step(
                shaped(()), tuple(map(new, tiling.nodes.inputs)), CALL, (fused,), executor="host"
            )
            kinds = [program.types[root].but(order=None) for root in tiling.roots]
            made = graph.unpack(call_step.but(scratch_bytes=fused.scratch_bytes), kinds)
            values |= zip(tiling.roots, made, strict=True)
        else:
            loop, operands = _tile_loop(program, tiling, context, tiling.region.members <= in_cache)
            values |= zip(tiling.roots, graph.loop(loop, list(map(new, operands))), strict=True)
    return graph.finish(list(map(new, program.results)))


def _is_fusable(program: Program, value: int) -> bool:
    """Whether a step can be computed a tile at a time."""
    step, kind = program.step(value), program.types[value]
    if any(program.types[program.base(operand)].format == "parts" for operand in step.operands):
        return False  # a region takes its inputs whole
    if step.op == CONTRACT:
        has_diagonal = any(len(set(term)) < len(term) for term in step.equation.inputs)
        return not (kind.tracked or step.constants or has_diagonal)
    return step.op in ELEMENTWISE and not kind.tracked and is_inexact(kind.dtype)


def _suits_the_cache(program: Program, value: int, context: Context) -> bool:
    step = program.step(value)
    needs_kernel = context.forces_kernels and step.op == CONTRACT and len(step.operands) == 2
    return program.types[value].is_cpu and step.precision == "fast" and not needs_kernel


def _without_large_seams(
    program: Program, tilings: Sequence[Tiling], others: set[int], kept_bytes: int | None
) -> list[Tiling]:
    """The tilings that pass no value beyond a limit to or from `others`. The rest must join those steps."""
    seams = others | {program.base(operand) for value in others for operand in program.operands(value)}
    large = {
        value
        for value in seams
        if kept_bytes is not None and value in program.computed and program.size_bytes(value) > kept_bytes
    }
    return [tiling for tiling in tilings if large.isdisjoint((*tiling.roots, *tiling.nodes.inputs))]


def _kernel_regions(
    program: Program, fusable: set[int], context: Context
) -> tuple[dict[tuple[int, ...], tuple[GeneratedKernels, str]], dict[int, str]]:
    """The regions that run as kernels, by their roots and with the reason; and why each cut was made."""
    if context.chip is None:
        return {}, {}
    obstacles = {value: match.obstacle(program, value) for value in fusable}
    suited = {value for value, obstacle in obstacles.items() if obstacle is None}
    cuts = {
        operand: f"it is read by a `{program.step(value).op}`, {obstacle}"
        for value, obstacle in obstacles.items()
        for operand in map(program.base, program.operands(value))
        if obstacle is not None and operand in suited
    }
    tiler = DeviceTiler(program, *context.chip, context.ranks, context.kept_bytes)
    found = partition(program, suited, tiler)
    regions = {}
    cuts |= found.cuts
    for planned in sorted(found.tilings, key=lambda tiling: min(tiling.roots)):
        # Joining or dropping an earlier region may have changed the layouts that this one reads.
        try:
            launches = tiler.launches(planned.region)
        except DoesNotFit as unfit:
            cuts |= dict.fromkeys(planned.region.members - set(planned.roots), str(unfit))
        else:
            tiling, types = launches.tiling, program.types
            choice = match.choose(program, tiling, context.home)
            # A kernel takes its inputs whole, and the copy of a large one would break a limit.
            uploads = sum(
                program.size_bytes(value) for value in tiling.nodes.inputs if not types[value].resident
            )
            if choice.executor == "nki" and (context.kept_bytes is None or uploads <= context.kept_bytes):
                regions[tiling.roots] = GeneratedKernels(program, launches), choice.reason
        for root in planned.roots:
            tiler.adopt(root, launches.tiling if planned.roots in regions else None)
    if context.kept_bytes is None:
        _share_layout_passes([kernels for kernels, _ in regions.values()])
    return regions, cuts


def _share_layout_passes(regions: Sequence[GeneratedKernels]) -> None:
    """A layout that one region makes and another reads becomes a step of its own."""
    made = {pair for kernels in regions for pair in kernels.passes}
    readers = Counter(pair for kernels in regions for pair in kernels.layouts & made)
    for kernels in regions:
        kernels.shared = sorted(pair for pair in kernels.layouts if readers[pair] > 1)


def _region_program(
    program: Program, tiling: Tiling, place: Place, unread: Sequence[TensorType] = ()
) -> Program:
    """A region's steps on whole tensors. It takes inputs of the `unread` types after its own."""
    nodes = expand(program, tiling.region, ())
    body = Graph([*(program.types[value].but(place=place) for value in tiling.nodes.inputs), *unread])
    values: list[int] = []
    for node in nodes.all:
        if node.step.op == LOAD:
            values.append(tiling.nodes.inputs.index(node.value))
        else:
            kind = program.types[node.value].but(place=place)
            values.append(body.append(renumbered(node.step, values.__getitem__), kind))
    return body.finish([values[number] for number in nodes.outputs])


def _fused_product(program: Program, tiling: Tiling, context: Context) -> FusedProduct | None:
    """Ranks share out a loop's tiles, and cannot share one call."""
    if context.ranks > 1 or not all(program.types[value].is_cpu for value in tiling.nodes.inputs):
        return None
    return fold(_region_program(program, tiling, "host"), context.kept_bytes)


def _kernel_call(
    program: Program, kernels: GeneratedKernels, reason: str, operands: Sequence[int], graph: Graph
) -> list[int]:
    tiling = kernels.tiling
    uploaded = tuple(graph.transfer(operand, place="chip") for operand in operands)
    copies = tuple(
        _laid_out(graph, uploaded[tiling.nodes.inputs.index(value)], order) for value, order in kernels.shared
    )
    body = _region_program(program, tiling, "chip", [graph.types[copy] for copy in copies])
    call = Step(
        shaped(()),
        uploaded + copies,
        CALL,
        (match.FusedRegion(kernels, body),),
        executor="nki",
        reason=reason,
        scratch_bytes=kernels.scratch_bytes,
    )
    return graph.unpack(call, [program.types[root].but(place="chip") for root in tiling.roots])


def _laid_out(graph: Graph, value: int, order: Indices) -> int:
    view = graph.permute(value, order)
    kind = graph.types[view]
    return graph.add(Step(identity(kind.shape), (view,), "contiguous", (None,)), kind.like(kind.shape))


def _tile_loop(
    program: Program, tiling: Tiling, context: Context, in_cache: bool
) -> tuple[BlockLoop, list[int]]:
    """A region as a loop, and the values that it reads. 16-bit values are held in float32 until stored."""
    nodes, order = tiling.nodes, tiling.order
    first = nodes.all[nodes.outputs[0]]
    carries = first.step.precision != "fast"
    if carries:
        order = tuple(sorted(order, key=lambda loop: loop in first.summed_loops))
    body = Graph()
    values: list[int] = []
    for number, (node, stored) in enumerate(zip(nodes.all, _memory_orders(program, nodes.all), strict=True)):
        step, whole = node.tile(tiling.sizes), program.types[node.value]
        loops = tuple(None if loop is None else order.index(loop) for loop in node.axes)
        kind = whole.like(
            step.shape, loops, dtype=compute_dtype(whole.dtype) if is_inexact(whole.dtype) else whole.dtype
        )
        is_written = number in nodes.outputs and not node.summed_loops and kind.dtype == whole.dtype
        buffer = Buffer(stored, None if is_written else _IN_ARENA)
        if step.op == LOAD:
            value = body.add_input(kind.but(dtype=whole.dtype))
            widen = Step(identity(step.shape), (value,), TRANSFER, buffer=buffer)
            values.append(value if kind.dtype == whole.dtype else body.append(widen, kind))
            continue
        step = renumbered(step, values.__getitem__).but(
            aliases=step.op == VIEW, executor="host" if in_cache else None
        )
        if carries and number in nodes.outputs:
            step, kind = step.but(update=CARRY), kind.but(format=step.precision)
        elif step.op != VIEW and (in_cache or step.op in ELEMENTWISE):
            step = step.but(buffer=buffer)
        values.append(body.append(step, kind))
    outer = len(set(first.axes) - {None})
    shared = range(len(order)) if not carries else range(outer) if outer else range(len(order))
    loop = BlockLoop(
        Domain.grid([tiling.region.extents[loop] for loop in order], [tiling.sizes[loop] for loop in order]),
        body.finish([values[number] for number in nodes.outputs]),
        tuple(program.types[root].but(order=None) for root in tiling.roots),
        "tile",
        shared=tuple(shared) if context.ranks > 1 else (),
    )
    return loop, [node.value for node in nodes.all if node.step.op == LOAD]


def _memory_orders(program: Program, nodes: Sequence[Node]) -> list[Indices]:
    """Each tile's axes as a GEMM leaves them in memory, or else as its first full operand has them."""
    orders: list[Indices] = []
    for node in nodes:
        step, output = node.step, node.step.equation.output
        strides = program.types[node.value].strides
        if step.op == LOAD:
            order = sorted(output, key=lambda axis: -strides[axis]) if len(strides) == len(output) else output
        else:
            stored = [
                [term[axis] for axis in orders[operand] if term[axis] in output]
                for operand, term in zip(step.operands, step.equation.inputs, strict=True)
            ]
            if step.op == CONTRACT and len(stored) == 2:
                order = list(dict.fromkeys([*step.roles["batch"], *stored[0], *stored[1]]))
            else:
                order = next((each for each in stored if len(each) == len(output)), output)
        orders.append(tuple(map(output.index, order)))
    return orders
