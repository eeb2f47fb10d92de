"""Running a job outside autograd: loading operands, visiting slices and writing the result."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from trntensor.contract.dtypes import dtype_of, is_inexact
from trntensor.contract.job import Job, is_direct
from trntensor.nki.backend import use_backend
from trntensor.nki.device import device_for, is_resident
from trntensor.plan.nest import contiguous_strides
from trntensor.plan.records import Equation, Step
from trntensor.progress import progress
from trntensor.runtime.device_executor import DeviceExecutor, Uploads
from trntensor.runtime.distributed import Team, join
from trntensor.runtime.functional import TorchExecutor
from trntensor.runtime.host import HostExecutor
from trntensor.runtime.operands import as_tensor, is_stored, read_block, write_block
from trntensor.runtime.precision import Split, precise_executor, run_precisely
from trntensor.runtime.precision.guards import float32_is_narrowed, true_float32
from trntensor.runtime.sliced import Position, SliceRunner, Where, positions, volume, where
from trntensor.runtime.workspace import Scratch, ceiling, new_result, release_workspace


def executor_for(job: Job, tensors: Sequence[Tensor], uploads: Uploads | None = None) -> Any:
    if job.kind == "precise":
        return precise_executor(job.options.precision, job.dtype, tensors, job.scratch_bytes)
    if job.kind == "device" and (device := device_for(tensors)) is not None:
        return DeviceExecutor(device, job.work, tensors, uploads)
    if job.kind == "host":
        return HostExecutor(job.work, job.scratch_bytes)
    return TorchExecutor(integer=job.device.type != "cpu" and not is_inexact(job.work))


@contextmanager
def exact_dtypes(device: torch.device) -> Iterator[None]:
    """Keep autocast and TF32 from narrowing the dtype that has been settled on."""
    with ExitStack() as stack:
        if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if float32_is_narrowed():
            stack.enter_context(true_float32())
        yield


def cast(job: Job, tensor: Tensor) -> Tensor:
    """Bring an operand, or a slice of one, to where and what the executor works in."""
    if job.kind == "device" and job.work == job.dtype:
        return tensor  # that executor casts, and uploads a shared operand's cast once
    if tensor.dtype != job.work:
        if job.kind == "precise" and is_resident(tensor) and not isinstance(tensor, Split):
            tensor = tensor.cpu()  # the device cannot widen it
        tensor = tensor.to(job.dtype).to(job.work)
    moves = job.kind != "device" and tensor.device != job.device and not is_resident(tensor)
    return tensor.to(job.device) if moves else tensor


def run_job(
    job: Job,
    operands: Sequence[Any],
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    uploads: Uploads | None = None,
    order: str | None = None,
) -> Any:
    """Return a new tensor, or `out` once it has been updated. `out` overlaps no operand.

    A new tensor is written in `order`, "C" or "F", straight away if it is on the host or comes in slices.
    """
    if out is None and order is not None and job.kind == "host":
        shape = job.entry.equation.shape(job.entry.equation.output)
        out = new_result(shape, job.dtype)
        if order == "F":
            out.as_strided_(shape, contiguous_strides(shape[::-1])[::-1])
    if not is_inexact(job.work):
        alpha, beta = (_wrapped(factor, job.work) for factor in (alpha, beta))
    try:
        with exact_dtypes(job.device), ceiling(job.limit_bytes), Scratch() as scratch:
            return _Run(job, operands, alpha, beta, out, uploads, scratch, order).result()
    except KeyboardInterrupt:
        release_workspace()
        raise


def _wrapped(factor: complex, dtype: torch.dtype) -> int:
    info = torch.iinfo(dtype)
    return (int(factor.real) - info.min) % 2**info.bits + info.min


class _Run:
    def __init__(
        self,
        job: Job,
        operands: Sequence[Any],
        alpha: complex,
        beta: complex,
        out: Any,
        uploads: Uploads | None,
        scratch: Scratch,
        order: str | None,
    ) -> None:
        self.order = order
        self.job, self.schedule, self.scratch = job, job.schedule, scratch
        self.alpha, self.beta, self.out = alpha, beta, out
        self.operands = [as_tensor(each) if is_direct(each, job.work) else each for each in operands]
        self.target = as_tensor(out) if is_direct(out, job.work) else out
        tensors = [each for each in (*self.operands, self.target) if isinstance(each, Tensor)]
        self.executor = executor_for(job, tensors, uploads)
        self.on_host = job.kind == "host"
        self.team = Team()
        if self.schedule.ranks > 1:
            plan = self.schedule.equation, self.schedule.tree, self.schedule.cuts
            # Labels need not print alike on every rank.
            equation = plan[0].inputs, plan[0].output, plan[0].extents
            options = job.dtype, job.work, job.options.precision, alpha, beta, self._writes_in_place()
            dtypes = tuple(dtype_of(each) for each in (*operands, out) if each is not None)
            fingerprint = equation, dtypes, job.gradients, options, *plan[1:]
            self.team = join(job.options.distributed, fingerprint)

    def result(self) -> Any:
        schedule = self.schedule
        if not schedule.cuts and (whole := self._at_once()) is not None:
            self._write(None, whole)
        else:
            hooks = (self._allocate, self.scratch.release) if self.on_host else ()
            self.runner: SliceRunner[Any] = SliceRunner(schedule, self.executor, self._load, *hooks)
            try:
                self._in_slices() if schedule.cuts else self._block((), [()], None)
            finally:
                del self.runner  # it refers back here, and the cycle would keep the operands alive
        return self.target if self.out is None else self.out

    def _at_once(self) -> Tensor | None:
        """The result from an executor that has a way of its own through several steps."""
        job, sandwich = self.job, self.job.entry.sandwich
        if job.kind == "precise":
            tensors = [self._read(operand, None) for operand in self.operands]
            old = None if self.beta == 0 else self._read(self.target, None)
            return run_precisely(self.executor, self.schedule.program, tensors, self.alpha, self.beta, old)
        if not (isinstance(self.executor, DeviceExecutor) and sandwich and self.beta == 0):
            return None
        eri, left, right = (
            self.executor.load(self._read(self.operands[number], None).permute(axes))
            for number, axes in zip(sandwich.operands, sandwich.axes, strict=True)
        )
        value: Any = self.executor.sandwich(eri, left, right, sandwich.layout)
        if value is None:
            return None
        order = Equation.numbered([(0, 1, 2)], sandwich.output_axes, tuple(value.shape))
        return self.executor.store(self.executor.run(Step(order, (0,)), [value], self.alpha))

    def _in_slices(self) -> None:
        schedule, team = self.schedule, self.team
        outer, inner = schedule.cuts[: schedule.output_cuts], schedule.cuts[schedule.output_cuts :]
        if self.target is None and self.on_host and outer:
            self.target = new_result(schedule.equation.shape(schedule.equation.output), self.job.dtype)
        terms = list(positions(inner))
        total = schedule.slices // team.size
        with progress("einsum", total, "slice", show=team.rank == 0) as bar:
            if team.size == 1:
                for block in positions(outer):
                    self._block(block, terms, bar)
            elif schedule.deals_blocks:
                blocks = list(positions(outer))
                owners = team.deal([volume(outer, block) for block in blocks])
                for block, owner in zip(blocks, owners, strict=True):
                    if owner == team.rank:
                        self._block(block, terms, bar)
                for block, owner in zip(blocks, owners, strict=True):
                    self._pass_round(block, owner)
            else:
                mine = [terms[at] for at in team.share([volume(inner, term) for term in terms])]
                for block in positions(outer):
                    self._shared_block(block, mine, bar)

    def _block(self, block: Position, terms: Sequence[Position], bar: Any) -> None:
        """Compute one slice of the result."""
        cut = self._where(block)
        if self.target is not None and self._writes_in_place():
            self._sum(block, terms, self.beta, self.target if cut is None else self.target[cut], bar)
            return
        into = None if self.beta == 0 else self.executor.load(self._read(self.target, cut, is_private=True))
        if into is None and self.on_host and self.target is not None:
            into = self._allocate(self._shape(cut))
        value = self._sum(block, terms, self.beta, into, bar)
        self._write(cut, self.executor.store(value))
        if self.on_host and into is not None:
            self.scratch.release(into)

    def _sum(self, block: Position, terms: Sequence[Position], beta: complex, value: Any, bar: Any) -> Any:
        for number, term in enumerate(terms):
            value = self.runner.add(block + term, self.alpha, 1 if number else beta, value)
            if bar is not None:
                bar.update()
        return value

    def _shared_block(self, block: Position, terms: Sequence[Position], bar: Any) -> None:
        """Compute this rank's terms of one slice of the result, and add up all ranks'."""
        job, cut = self.job, self._where(block)
        value = self._sum(block, terms, 0, None, bar)
        old = None if self.beta == 0 else self._read(self.target, cut)
        if job.kind != "precise":
            part = self._blank(cut, job.work) if value is None else self.executor.store(value)
            total = self.team.add_up(part.contiguous())
            self._write(cut, total if old is None else total.add_(old, alpha=self.beta))
            return
        # Every word of every rank's sum is added exactly, and the total is rounded once.
        wide = torch.promote_types(job.dtype, torch.float64)
        words = torch.zeros((2, *self._shape(cut)), dtype=wide, device="cpu")
        for word, held in zip(self.executor.words(value) if terms else (), words, strict=False):
            held.copy_(word.cpu())
        words = self.team.gather(words).flatten(0, 1)
        axes = tuple(range(words.ndim))
        step = Step(Equation.numbered([axes], axes[1:], words.shape), (0,))
        with use_backend("pytorch"):
            adder: Any = precise_executor("dd", wide, [words], job.scratch_bytes)
            into = None if old is None else adder.load(old.cpu().to(wide))
            total = adder.store(adder.run(step, [adder.load(words)], 1, self.beta, into))
        self._write(cut, self._blank(cut, job.dtype).copy_(total.to(job.dtype)))

    def _pass_round(self, block: Position, owner: int) -> None:
        """Give every rank the slice of the result that `owner` computed."""
        cut = self._where(block)
        dtype: Any = self.job.dtype if self.target is None else dtype_of(self.target)
        if owner == self.team.rank:
            self.team.broadcast(read_block(self.target, cut or ()).to(self.job.dtype).contiguous(), owner)
        else:
            self._write(cut, self.team.broadcast(self._blank(cut, self.job.dtype), owner).to(dtype))

    def _writes_in_place(self) -> bool:
        job = self.job
        return self.on_host and job.work == job.dtype and (self.out is None or is_direct(self.out, job.work))

    def _where(self, block: Position) -> Where | None:
        return where(self.schedule, self.schedule.equation.output, block) if block else None

    def _shape(self, cut: Where | None) -> tuple[int, ...]:
        if cut is None:
            return self.schedule.equation.shape(self.schedule.equation.output)
        return tuple(len(range(part.start, part.stop, part.step)) for part in cut)

    def _blank(self, cut: Where | None, dtype: torch.dtype) -> Tensor:
        """Zeros in the shape of a slice of the result, where the result belongs."""
        resident = next(filter(is_resident, (*self.operands, self.target)), None)
        if resident is not None:
            return resident.new_zeros(self._shape(cut), dtype=dtype)
        return torch.zeros(self._shape(cut), dtype=dtype, device=self.job.device)

    def _allocate(self, shape: Sequence[int]) -> Tensor:
        return self.scratch.empty(shape, self.job.work)

    def _load(self, number: int, cut: Where | None) -> Any:
        return self.executor.load(self._read(self.operands[number], cut))

    def _read(self, operand: Any, cut: Where | None, is_private: bool = False) -> Tensor:
        """A slice of an operand for the executor. If `is_private`, the host's executor may write it."""
        job = self.job
        is_plain = isinstance(operand, Tensor) and is_direct(operand, job.work) and not is_private
        if self.on_host and not is_plain and job.dtype in (job.work, dtype_of(operand)):
            shape = operand.shape if cut is None else self._shape(cut)
            return read_block(operand, cut or (), self._allocate(shape))
        if cut is not None or is_stored(operand):
            operand = read_block(operand, cut or ())
        return cast(job, as_tensor(operand))

    def _write(self, cut: Where | None, block: Tensor) -> None:
        is_cast_by_copy = (
            self.on_host and isinstance(self.target, Tensor) and self.target.dtype == self.job.dtype
        )
        if block.dtype != self.job.dtype and not is_cast_by_copy:
            block = block.to(self.job.dtype)
        if self.target is None and cut is None:
            self.target = block
            return
        if self.target is None and self.order == "F" and not is_resident(block):
            shape = self._shape(None)
            self.target = block.new_empty_strided(shape, contiguous_strides(shape[::-1])[::-1])
        elif self.target is None:
            self.target = block.new_empty(self._shape(None))
        write_block(self.target, cut or (), block)
