"""What a replay will do, as text."""

from collections.abc import Iterator, Mapping
from string import ascii_letters
from typing import Any

from trntensor.fusion.device_region import DeviceRegion
from trntensor.fusion.graph import CALL, PICK, Recording
from trntensor.fusion.operations import ELEMENTWISE
from trntensor.fusion.schedule import Action, Schedule
from trntensor.nki.launch import dtype_name
from trntensor.nki.tiling import ceil_div
from trntensor.plan.limits import format_bytes


class Explanation(str):
    """The text that `explain` prints, with its main facts as attributes."""

    regions: tuple[str, ...] = ()  # the executor of each fused region: "host" or "nki"
    peak_bytes: int = (
        0  # beyond the inputs, with results and scratch; what an unfused step takes inside itself apart
    )
    cuts: tuple[str, ...] = ()  # why each cut was made
    sources: Mapping[str, str] = {}  # of the generated kernels, by name

    def __repr__(self) -> str:
        return f"<explanation: {self.splitlines()[0]}>"  # it has been printed already


def explain_schedule(name: str, schedule: Schedule, show_source: bool) -> Explanation:
    recording, count = schedule.recording, len(schedule.recording.facts)
    fused = [action for action in schedule.actions if action.region is not None]
    sources = {
        kernel.name: kernel.source or ""
        for action in fused
        if isinstance(action.region, DeviceRegion)
        for kernel in action.region.kernels
    }
    peak_bytes = _peak_bytes(schedule)
    steps = sum(not recording.is_view(value) for value in recording.computed)
    peak = f"peak {format_bytes(peak_bytes)} ({peak_bytes:,} bytes)"
    lines = [f"{name}: {_many(steps, 'step')}, {_many(len(fused), 'fused region')}, {peak}"]
    lines += [f"input v{value}: {_kind(recording, value)}" for value in range(recording.computed.start)]
    for action in schedule.actions:
        value = action.writes[0] % count
        if action.region is not None:
            lines += _describe_region(recording, action, fused.index(action) + 1)
        elif action.executor in ("upload", "download"):
            lines.append(f"{action.executor} v{value}: {format_bytes(recording.size_bytes(value))}")
        elif action.executor != "view":
            why = ", as it needs gradients" if recording.facts[value].requires_grad else ""
            lines.append(f"unfused, executor {action.executor}{why}: {_describe_step(recording, value)}")
    cuts = [
        f"cut at v{value} ({_kind(recording, value)} at {recording.facts[value].line}): {reason}"
        for value, reason in sorted(schedule.cuts.items())
    ]
    lines += [
        *cuts,
        f"results: {', '.join(_name(recording, value) for value in recording.program.results) or 'none'}",
    ]
    if show_source:
        lines += [f"\n{source}" for source in sources.values()]
    explanation = Explanation("\n".join(lines))
    explanation.regions = tuple(action.executor for action in fused)
    explanation.peak_bytes, explanation.cuts, explanation.sources = peak_bytes, tuple(cuts), sources
    return explanation


def _describe_region(recording: Recording, action: Action, number: int) -> Iterator[str]:
    region = action.region
    assert region is not None
    tiling = region.tiling
    tiles = 1
    for extent, size in zip(tiling.region.extents, tiling.sizes, strict=True):
        tiles *= ceil_div(extent, size)
    how = (
        region.describe()
        if isinstance(region, DeviceRegion)
        else f"scratch {format_bytes(region.scratch_bytes)}"
    )
    yield f"region {number}, executor {action.executor}: {_many(tiles, 'tile')}, {how}"
    for value in sorted(tiling.region.members):
        shapes = [_shape(node.tile(tiling.sizes).shape) for node in tiling.nodes.all if node.value == value]
        held = "kept whole" if value in tiling.roots else f"in tiles of {' and '.join(shapes)}"
        yield f"    {_describe_step(recording, value)}, {held}"


def _describe_step(recording: Recording, value: int) -> str:
    step, equation = recording.step(value), recording.step(value).equation
    operands = [_name(recording, operand) for operand in step.operands]
    constant: Any = step.constants[0] if step.constants else None
    if step.op in ELEMENTWISE:
        op, operands = step.op, [operands.pop(0) if each is None else repr(each) for each in step.constants]
    elif step.op in (CALL, PICK):
        op = constant.name if step.op == CALL else f"item {constant} of "
    else:
        terms = [
            "".join(ascii_letters[index % len(ascii_letters)] for index in term)
            for term in (*equation.inputs, equation.output)
        ]
        op, operands = "contract", [f"{','.join(terms[:-1])}->{terms[-1]}", *operands]
    return (
        f"v{value} = {op}({', '.join(operands)}): {_kind(recording, value)} at {recording.facts[value].line}"
    )


def _name(recording: Recording, value: int) -> str:
    return f"v{recording.base(value)}{'.view' * recording.is_view(value)}"


def _kind(recording: Recording, value: int) -> str:
    return f"{dtype_name(recording.facts[value].dtype)} {_shape(recording.program.shape(value))}"


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _peak_bytes(schedule: Schedule) -> int:
    """Follow the slots through a replay. A view holds its base, and autograd may hold whatever needs it."""
    recording, count = schedule.recording, len(schedule.recording.facts)
    base_of: dict[int, int] = {}
    holders: dict[int, set[int]] = {}
    peak = 0
    for action, ended in zip(schedule.actions, schedule.last_uses(), strict=True):
        for slot in action.writes:
            shares = action.executor == "view" or (
                recording.facts[slot % count].aliases
                and action.executor == "torch"
                and recording.step(slot % count).op != PICK
            )
            base_of[slot] = base_of.get(action.reads[0], -1) if shares else slot
            holders.setdefault(base_of[slot], set()).add(slot)
        held = sum(
            recording.size_bytes(base % count) for base, slots in holders.items() if slots and base >= 0
        )
        peak = max(peak, held + (action.region.scratch_bytes if action.region else 0))
        for slot in ended:
            if slot in base_of and not recording.facts[slot % count].requires_grad:
                holders[base_of[slot]].discard(slot)
                if not holders[base_of[slot]]:
                    del holders[base_of[slot]]
    return peak
