"""A recording bound for replay: its regions and remaining steps as a flat list of closures."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.fusion import device_region
from trntensor.fusion.calls import Write
from trntensor.fusion.graph import CALL, Recording
from trntensor.fusion.host import HostRegion
from trntensor.fusion.host_tiling import HostTiler
from trntensor.fusion.operations import bind, is_fusable, run_unfused
from trntensor.fusion.regions import Dependencies, partition
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.nki.device import current_device
from trntensor.nki.launch import KERNEL_DTYPES, Device
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.plan.records import CONTRACT, Step
from trntensor.runtime.choice import choose
from trntensor.runtime.host import is_small
from trntensor.runtime.precision.guards import float32_is_narrowed, true_float32

_RELEASED_BYTES = 2**15  # if no value is larger, freeing them one by one would cost more than it saves

Slots = list[Any]
Fused = HostRegion | device_region.DeviceRegion


@dataclass(frozen=True)
class Action:
    """One call of a replay.

    Slot v holds value v where eager torch would have it. Slot v + the number of values is a resident copy.
    """

    function: Callable[..., Any]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    executor: str
    region: Fused | None = None


class Schedule:
    """Holds no tensors and changes no more once it is made, so any number of threads may run it."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.actions: list[Action] = []
        self.cuts: dict[int, str] = {}
        self._count = len(recording.facts)
        self._filled = set(range(len(recording.program.input_shapes)))
        self._readers = Counter(
            [*recording.program.results, *(o for s in recording.program.steps for o in s.operands)]
        )
        regions = self._fuse()
        region_of = {root: region for region in regions for root in region.tiling.roots}
        for value in _in_order(Dependencies(recording, [region.tiling for region in regions])):
            if value in region_of:
                self._add_region(region_of[value])
            else:
                self._add_step(value)
        self._results = [self._slot(value, False) for value in recording.program.results]
        self._dispatch = (
            torch._C._AutoDispatchBelowADInplaceOrView if self._needs_no_autograd() else nullcontext
        )
        self._calls = list(self._closures())
        self._spare = [None] * (max(self._filled, default=-1) + 1 - len(recording.program.input_shapes))

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if float32_is_narrowed():
            with true_float32():
                return self._run(inputs)
        return self._run(inputs)

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots: Slots = [*inputs, *self._spare]
        with self._dispatch():
            for call in self._calls:
                call(slots)
        return [slots[slot] for slot in self._results]

    def _needs_no_autograd(self) -> bool:
        """Whether autograd has nothing to note: no gradient, no write, and no view that outlives the call.

        Its layers of torch's dispatcher are a fifth of the time of a small step.
        """
        recording = self.recording
        bases = [recording.base(value) for value in recording.program.results]
        return (
            all(action.executor in ("torch", "view") for action in self.actions)
            and all(step.op != CALL for step in recording.program.steps)
            and not any(facts.requires_grad or facts.resident for facts in recording.facts)
            and not any(base not in recording.computed or recording.facts[base].aliases for base in bases)
            and len(set(bases)) == len(bases)
        )

    def last_uses(self) -> list[list[int]]:
        """For each action, the slots that nothing after it reads."""
        last = {
            slot: at for at, action in enumerate(self.actions) for slot in (*action.writes, *action.reads)
        }
        ended: list[list[int]] = [[] for _ in self.actions]
        for slot in last.keys() - set(self._results):
            ended[last[slot]].append(slot)
        return ended

    def _fuse(self) -> list[Fused]:
        recording = self.recording
        fusable = [
            value
            for value in recording.computed
            if is_fusable(recording.step(value), recording.facts[value].dtype)
            and not recording.facts[value].requires_grad
        ]
        on_chip, self.cuts = device_region.plan(recording, fusable)
        facts = recording.facts
        on_host = {
            value
            for value in fusable
            if facts[value].device.type == "cpu"
            and not facts[value].resident
            and not self._needs_kernel(value)
        }
        found = partition(recording, on_host, HostTiler(recording), [region.tiling for region in on_chip])
        self.cuts |= found.cuts
        return [*on_chip, *(HostRegion(recording, tiling) for tiling in found.tilings)]

    def _needs_kernel(self, value: int) -> bool:
        step = self.recording.step(value)
        return get_backend() in KERNEL_BACKENDS and step.op == CONTRACT and len(step.operands) == 2

    def _add(
        self,
        function: Callable[..., Any],
        reads: Sequence[int],
        writes: Sequence[int],
        executor: str,
        region: Fused | None = None,
    ) -> None:
        self.actions.append(Action(function, tuple(reads), tuple(writes), executor, region))
        self._filled.update(writes)

    def _slot(self, value: int, on_device: bool) -> int:
        """The slot of a value or of its copy on the device, after any view or transfer that it takes."""
        recording = self.recording
        copy = value + self._count
        slot = copy if on_device and not recording.facts[value].resident else value
        if slot in self._filled:
            return slot
        if recording.is_view(value):
            step = recording.step(value)
            self._add(
                bind(step, recording.facts[value].dtype),
                [self._slot(step.operands[0], on_device)],
                [slot],
                "view",
            )
        else:
            device = current_device()
            assert device is not None
            if on_device:
                self._add(device.upload, [value], [copy], "upload")
            else:
                self._add(partial(_download, device), [copy], [value], "download")
        return slot

    def _made(self, value: int, on_device: bool) -> int:
        return value + self._count if on_device and not self.recording.facts[value].resident else value

    def _add_region(self, region: Fused) -> None:
        on_device = isinstance(region, device_region.DeviceRegion)
        reads = [self._slot(value, on_device) for value in region.tiling.nodes.inputs]
        writes = [self._made(value, on_device) for value in region.tiling.roots]
        self._add(
            partial(_run_region, self.recording, region),
            reads,
            writes,
            "nki" if on_device else "host",
            region,
        )

    def _add_step(self, value: int) -> None:
        recording = self.recording
        step, facts = recording.step(value), recording.facts[value]
        function: Callable[..., Any] | None = None
        executor, on_device = "torch", False
        if step.op == CONTRACT and len(step.operands) == 2 and facts.device.type != "cuda":
            resident = tuple(recording.facts[operand].resident for operand in step.operands)
            place = choose(step, facts.dtype, resident).executor
            if place != "host" or facts.resident or not is_small(step):
                # A result in a GEMM's own order costs nothing to make contiguous, as `a @ b` promises it is.
                is_natural = step.equation.output == sum(
                    (step.roles[role] for role in ("batch", "m", "n")), ()
                )
                order = "C" if is_natural and place == "host" and not facts.resident else None
                function, executor = partial(_contract, step, order), f"einsum ({place})"
            fits = (
                max(map(recording.size_bytes, (value, *map(recording.base, step.operands))))
                < MAX_TENSOR_BYTES
            )
            on_device = place == "nki" and fits and facts.dtype in KERNEL_DTYPES
        reads = [self._slot(operand, on_device) for operand in step.operands]
        function = function or bind(self._reusing(step), facts.dtype)
        self._add(function, reads, [self._made(value, on_device)], executor)

    def _reusing(self, step: Step) -> Step:
        """Let each write of a run but the first go in place, so that filling a tensor copies it once."""
        if not _is_write(step) or step.operands[0] not in self.recording.computed:
            return step
        base, write = step.operands[0], step.constants[0]
        assert isinstance(write, Write)
        reuses = _is_write(self.recording.step(base)) and self._readers[base] == 1
        return replace(step, constants=(replace(write, reuses=reuses),))

    def _closures(self) -> Iterator[Callable[[Slots], None]]:
        releases = max(map(self.recording.size_bytes, self.recording.computed), default=0) > _RELEASED_BYTES
        for action, ended in zip(self.actions, self.last_uses(), strict=True):
            yield _closure(action)
            if releases and ended:
                yield partial(_release, ended)


def _is_write(step: Step) -> bool:
    return step.op == CALL and isinstance(step.constants[0], Write)


def _in_order(graph: Dependencies) -> Iterator[int]:
    """The needed steps, and one root of each region, in the recorded order as far as regions allow."""

    def unit(value: int) -> int:
        return max(graph.tiling_of[value].roots) if value in graph.tiling_of else value

    computed = graph.recording.computed
    units = {unit(value) for value in graph.needed(graph.goals) if value in computed}
    waits = {value: {unit(other) for other in graph.before(value) if other in computed} for value in units}
    unblocks: dict[int, list[int]] = {value: [] for value in units}
    for value, others in waits.items():
        for other in others:
            unblocks[other].append(value)
    ready = sorted(value for value in units if not waits[value])
    while ready:
        yield (value := heapq.heappop(ready))
        for other in unblocks[value]:
            waits[other].remove(value)
            if not waits[other]:
                heapq.heappush(ready, other)


def _run_region(recording: Recording, region: Fused, *inputs: Tensor) -> list[Tensor]:
    # An unfused call may bring in a gradient that the recording could not see, as a decomposition's is.
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return run_unfused(recording, region.tiling, inputs)
    return region(*inputs)


def _contract(step: Step, order: str | None, a: Tensor, b: Tensor) -> Tensor:
    left, right = step.equation.inputs
    return einsum(a, left, b, right, step.equation.output, order=order)


def _download(device: Device, tensor: Tensor) -> Tensor:
    return device.download(tensor).contiguous()


def _release(ended: Sequence[int], slots: Slots) -> None:
    for slot in ended:
        slots[slot] = None


def _closure(action: Action) -> Callable[[Slots], None]:
    function, reads, writes = action.function, action.reads, action.writes
    out, a, b = writes[0], *(*reads, 0, 0)[:2]

    def unary(slots: Slots) -> None:
        slots[out] = function(slots[a])

    def binary(slots: Slots) -> None:
        slots[out] = function(slots[a], slots[b])

    def any_step(slots: Slots) -> None:
        slots[out] = function(*[slots[slot] for slot in reads])

    def region(slots: Slots) -> None:
        for slot, tensor in zip(writes, function(*[slots[slot] for slot in reads]), strict=True):
            slots[slot] = tensor

    return region if action.region is not None else {1: unary, 2: binary}.get(len(reads), any_step)
