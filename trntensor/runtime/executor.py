"""What every executor offers."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from trntensor.plan.records import Step

V = TypeVar("V")


class Executor(Protocol[V]):
    """Runs contraction steps for one call, in one result dtype, on values of its own kind `V`.

    A value may be a tensor, a tensor on the device or a double word. Executors need not support autograd:
    the gradient of a contraction is another contraction, and is taken outside them. Steps of no size
    never reach an executor.
    """

    def load(self, operand: Tensor) -> V:
        """Take in a caller's tensor, of any strides, already of the result dtype. It is never written."""

    def run(
        self, step: Step, operands: Sequence[V], alpha: complex = 1, beta: complex = 0, into: V | None = None
    ) -> V:
        """Return `alpha * step(operands) + beta * into`.

        `into` comes from `load` or `run` and overlaps no operand. It is not read when `beta` is 0. An
        executor may write it in place and return it, or return a new value.
        """

    def store(self, value: V) -> Tensor:
        """Round a value to the result dtype, once, and put it where the call's result belongs."""
