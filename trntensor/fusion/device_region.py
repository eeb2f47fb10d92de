"""Running a region as generated NKI kernels, and choosing the regions that do."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from trntensor.fusion.device_tiling import DeviceTiler, Launches
from trntensor.fusion.generator.arithmetic import has_instructions
from trntensor.fusion.generator.kernel import Argument, Result
from trntensor.fusion.graph import VIEW, Facts, Recording
from trntensor.fusion.operations import ELEMENTWISE, run_unfused
from trntensor.fusion.regions import partition
from trntensor.fusion.tiles import Labels, Node, Region, Root, Tiling
from trntensor.nki import sdk, targets
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.nki.device import current_device
from trntensor.nki.launch import KERNEL_DTYPES, Device, dtype_name, inverse, untracked
from trntensor.nki.tiling import pieces
from trntensor.plan.limits import format_bytes
from trntensor.plan.records import CONTRACT, Equation, Program, Step
from trntensor.runtime.choice import Work, choose_fused
from trntensor.runtime.guard import Probe, run_kernel

Corner = Sequence[tuple[int, int]]  # the start and length of one launch along each loop


class DeviceRegion:
    """Takes resident tensors and gives resident tensors."""

    def __init__(self, recording: Recording, launches: Launches, device: Device) -> None:
        self.tiling, self._recording, self._launches, self._device = (
            launches.tiling,
            recording,
            launches,
            device,
        )
        self._kernels = {spans: draft.kernel() for spans, draft in launches.drafts.items()}
        self.kernels = tuple(self._kernels.values())
        self._corners = list(product(*map(pieces, self.tiling.region.extents, launches.spans)))
        drafts = launches.drafts.values()
        self._repacked = {pair for draft in drafts for pair in draft.repacked}
        self.scratch_bytes = sum(recording.size_bytes(value) for value, _ in self._repacked)
        self._probe = _probe(recording.facts[self.tiling.nodes.inputs[0]].dtype)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return run_kernel(
            self._device,
            self._probe,
            partial(self.launch, inputs),
            partial(run_unfused, self._recording, self.tiling, inputs),
        )

    def describe(self) -> str:
        drafts = self._launches.drafts.values()
        instructions = max(draft.instructions(draft.trips) for draft in drafts)
        sbuf_bytes = max(draft.writer.sbuf_bytes() for draft in drafts)
        passes = "".join(f", a layout pass over v{value}" for value, _ in sorted(self._repacked))
        names = " and ".join(kernel.name for kernel in self.kernels)
        return (
            f"{len(self._corners)} launch(es) of kernel {names}, at most {instructions:,} instructions "
            f"a core and {format_bytes(sbuf_bytes)} of SBUF a partition{passes}"
        )

    def launch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device, nodes = self._device, self.tiling.nodes
        tensors = dict(zip(nodes.inputs, inputs, strict=True))
        laid_out = cache(lambda value, order: device.permute(untracked(tensors[value]), order).contiguous())

        def part_of(argument: Argument, corner: Corner) -> Tensor:
            whole = laid_out(argument.value, argument.order)
            part = _cut(whole, [argument.axes[axis] for axis in argument.order], corner)
            return part if part.ndim >= 2 else part.reshape(-1, 1)  # trn1 takes no 1-D input

        roots = [nodes.all[number] for number in nodes.outputs]
        parts: list[dict[tuple[int, ...], Tensor]] = [{} for _ in roots]
        for corner in self._corners:
            spans = tuple(length for _, length in corner)
            draft = self._launches.drafts[spans]
            outputs = device.launch(
                self._kernels[spans], *(part_of(each, corner) for each in draft.arguments)
            )
            outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
            for node, result, output, found in zip(roots, draft.results, outputs, parts, strict=True):
                where = tuple(0 if loop is None else corner[loop][0] for loop in node.axes)
                part = self._unpack(node, result, output, corner)
                found[where] = found[where] + part if where in found else part
        return [self._finish(node, _joined(found)) for node, found in zip(roots, parts, strict=True)]

    def _unpack(self, node: Node, result: Result, output: Tensor, corner: Corner) -> Tensor:
        whole = zip(node.axes, node.step.shape, strict=True)
        shape = [extent if loop is None else corner[loop][1] for loop, extent in whole]
        stored = [shape[axis] for axis in result.order]
        part = output.reshape(stored) if result.partials == 1 else output.reshape(-1, *stored).sum(0)
        return self._device.permute(part, inverse(result.order))

    def _finish(self, node: Node, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._recording.facts[node.value].dtype)
        return tensor.contiguous() if node.step.op == "contiguous" else tensor


def _cut(tensor: Tensor, axes: Sequence[int | None] | Labels, corner: Corner) -> Tensor:
    for axis, loop in enumerate(axes):
        if loop is not None:
            tensor = tensor.narrow(axis, *corner[loop])
    return tensor


def _joined(parts: dict[tuple[int, ...], Tensor], axis: int = 0) -> Tensor:
    """The tensor that has each of `parts` at its corner."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    starts = sorted({corner[axis] for corner in parts})
    rows = [
        _joined({at: part for at, part in parts.items() if at[axis] == start}, axis + 1) for start in starts
    ]
    return rows[0] if len(rows) == 1 else torch.cat(rows, axis)


def plan(recording: Recording, fusable: Collection[int]) -> tuple[list[DeviceRegion], dict[int, str]]:
    """The regions that run as kernels under the backend in force, and why each cut was made."""
    backend = get_backend()
    if backend in KERNEL_BACKENDS:
        device = current_device()
        assert device is not None
        target, lnc = device.target, device.lnc
    elif backend == "auto" and not sdk.missing():
        target, lnc = targets.resolve(sdk.target_name() or "trn2", sdk.lnc())  # the runtime stays unstarted
    else:
        return [], {}
    obstacles = {value: _obstacle(recording, value) for value in fusable}
    suited = {value for value, obstacle in obstacles.items() if obstacle is None}
    cuts = {
        operand: f"it is read by v{value}, {obstacle}"
        for value, obstacle in obstacles.items()
        for operand in map(recording.base, recording.operands(value))
        if obstacle is not None and operand in suited
    }
    tiler = DeviceTiler(recording, target, lnc)
    found = partition(recording, suited, tiler)
    regions = []
    for tiling in found.tilings:
        if _is_chosen(recording, tiling) and (device := current_device()) is not None:
            regions.append(DeviceRegion(recording, tiler.launches[tiling.region], device))
    return regions, cuts | found.cuts


def _obstacle(recording: Recording, value: int) -> str | None:
    """Why no kernel can hold a step."""
    step = recording.step(value)
    for each in (value, *step.operands):
        facts = recording.facts[each]
        if facts.dtype not in KERNEL_DTYPES:
            return f"and generated kernels have no {dtype_name(facts.dtype)} arithmetic"
        if not (facts.resident or facts.device.type in ("cpu", "meta")):
            return f"which lies on {facts.device}"
    if step.op in ELEMENTWISE and not has_instructions(step):
        return f"and the chip has no instruction for this `{step.op}`"
    return None


def _is_chosen(recording: Recording, tiling: Tiling) -> bool:
    facts, size_bytes, inputs = recording.facts, recording.size_bytes, tiling.nodes.inputs
    inner = tiling.region.members - set(tiling.roots)
    products = [step for step in map(recording.step, tiling.region.members) if step.op == CONTRACT]
    work = Work(
        sum(step.flops for step in products),
        sum(map(size_bytes, inputs)),
        sum(map(size_bytes, tiling.roots)),
        upload_bytes=sum(size_bytes(value) for value in inputs if not facts[value].resident),
        download_bytes=sum(size_bytes(value) for value in tiling.roots if not facts[value].resident),
        resident=any(facts[value].resident for value in inputs),
        torch_bytes=2 * sum(map(size_bytes, inner)),
        torch_ops=len(tiling.region.members),
        largest_bytes=max(map(size_bytes, tiling.region.members)),
    )
    dtype = facts[inputs[0]].dtype
    choice = choose_fused(work, dtype, lambda target, lnc: sum(tiling.seconds), name=_probe(dtype).name)
    return choice.executor == "nki"


@cache
def _probe(dtype: torch.dtype) -> Probe:
    """A generated kernel that uses every engine, power and an activation among them, on ragged tiles."""
    extents = (3, 130, 130, 70)  # i, a, b, k

    def step(op: str, inputs: Sequence[Sequence[int]], output: Sequence[int], *operands: int) -> Step:
        constants = (None,) * len(operands) if op in ELEMENTWISE else ()
        return Step(Equation.numbered(inputs, output, extents), operands, op, constants)

    full = (0, 1, 2)
    steps = (
        step(CONTRACT, [(0, 1, 3), (2, 3)], full, 0, 1),
        step(VIEW, [full], (0, 2, 1), 3),
        step("div", [full, (2,)], full, 4, 2),
        step("mul", [full, full], full, 3, 5),
        step("sqrt", [full], full, 6),
        step("sigmoid", [(2,)], (2,), 2),
        step("mul", [full, (2,)], full, 7, 8),
        step(CONTRACT, [full], (1,), 9),  # about 20,000, which float16 must hold
    )
    shapes = ((3, 130, 70), (130, 70), (130,))
    recording = Recording(Program(shapes, steps, (10,)), (Facts(dtype, torch.device("cpu")),) * 11)

    def run(device: Device) -> tuple[Tensor, Tensor]:
        tiler = DeviceTiler(recording, device.target, device.lnc)
        whole = Region((Root(10, full),), frozenset({3, *range(5, 11)}), extents[:3])
        tiler.tile(whole)
        region = DeviceRegion(recording, tiler.launches[whole], device)
        generator = torch.Generator().manual_seed(0)
        inputs = [
            torch.rand(shapes[value], generator=generator).add(0.5).to(dtype)
            for value in region.tiling.nodes.inputs
        ]
        return region.launch([*map(device.upload, inputs)])[0], run_unfused(
            recording, region.tiling, [each.double() for each in inputs]
        )[0]

    return Probe(f"generated regions in {dtype_name(dtype)}", run, max(1e-4, 2 * torch.finfo(dtype).eps))
