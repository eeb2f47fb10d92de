"""Reading an einsum call: its two forms, its operands and its options."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Complex, Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.errors import CastingError, EinsumError
from trntensor.ir.equation import Shape
from trntensor.ir.ops import PRECISIONS
from trntensor.plan.cache import Request
from trntensor.plan.cuts import Unroll, read_unroll
from trntensor.plan.limits import parse_bytes
from trntensor.plan.parse import Derived, Subscripts, Term, Terms, parse
from trntensor.plan.paths import Optimize, read_optimize
from trntensor.plan.tolerance import read_tolerance
from trntensor.runtime.operands import shape_of
from trntensor.runtime.ranks import find_ranks


@dataclass(frozen=True)
class Options:
    """The options that decide how a contraction is computed, checked."""

    precision: str = "fast"
    optimize: Optimize = "auto"
    limit_bytes: int | None = None
    unroll: Unroll = ()
    checkpoint: bool = False
    distributed: Any = False
    tolerance: float | None = None

    @staticmethod
    def read(
        precision: Any = "fast",
        optimize: Any = "auto",
        memory_limit: Any = None,
        unroll: Any = None,
        checkpoint: Any = False,
        distributed: Any = False,
        tolerance: Any = None,
        **others: Any,
    ) -> "Options":
        if others:
            raise CastingError(
                f"{', '.join(others)} cannot be given here: alpha, beta and out belong to one call of einsum "
                "or of a plan, and the options are dtype, precision, tolerance, optimize, memory_limit, "
                "unroll, checkpoint and distributed"
            )
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise EinsumError(f'precision must be "fast", "kahan" or "dd", not {precision!r}')
        limit_bytes = None if memory_limit is None else parse_bytes(memory_limit)
        return Options(
            precision,
            read_optimize(optimize),
            limit_bytes,
            read_unroll(unroll),
            bool(checkpoint),
            distributed,
            read_tolerance(tolerance, precision),
        )

    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that `read` would make these options from."""
        unroll = {
            label: cuts if isinstance(cuts, int) else [slice(*bounds) for bounds in cuts]
            for label, cuts in self.unroll
        }
        return {
            "precision": self.precision,
            "tolerance": self.tolerance,
            "optimize": self.optimize,
            "memory_limit": self.limit_bytes,
            "unroll": unroll or None,
            "checkpoint": self.checkpoint,
            "distributed": self.distributed,
        }

    def request(self, subscripts: Subscripts, shapes: tuple[Shape, ...]) -> Request:
        ranks = find_ranks(self.distributed).size
        return Request(
            subscripts,
            shapes,
            self.precision,
            self.optimize,
            self.limit_bytes,
            self.unroll,
            ranks,
            self.tolerance,
        )


def split_arguments(args: Sequence[Any]) -> tuple[Subscripts, tuple[Any, ...]]:
    """Return the subscripts and the operands of a call in either form."""
    if not args:
        raise EinsumError("einsum needs subscripts and at least one operand")
    first, *rest = args
    if isinstance(first, bytes):
        first = first.decode("ascii", "backslashreplace")
    if isinstance(first, Terms):
        return first, tuple(rest)
    if isinstance(first, str):
        if len(rest) == 1 and isinstance(rest[0], list | tuple) and rest[0]:
            several = "," in first and all(map(_has_axes, rest[0]))
            if several or all(isinstance(item, Tensor) for item in rest[0]):
                rest = list(rest[0])
        return str(first), tuple(rest)
    if not rest:
        raise EinsumError(
            f"einsum takes a string of subscripts, or operands that are each followed by a list of labels; "
            f"it was given one {type(first).__name__}"
        )
    pairs = len(args) // 2
    inputs = tuple(_labels(args[2 * number + 1], f"operand {number}") for number in range(pairs))
    output = _labels(args[-1], "the output") if len(args) % 2 else None
    return Terms(inputs, output), tuple(args[0 : 2 * pairs : 2])


def _has_axes(item: object) -> bool:
    return hasattr(item, "shape") or hasattr(item, "as_network")


def _labels(sublist: Any, owner: str) -> Term:
    labels = sublist.tolist() if isinstance(sublist, np.ndarray | Tensor) else sublist
    try:
        term = tuple(label.item() if isinstance(label, np.generic | Tensor) else label for label in labels)
        hash(term)
    except TypeError:
        raise CastingError(
            f"einsum's first argument is not a string, so the labels of {owner} must follow as a list of "
            f"hashable values, not {sublist!r}"
        ) from None
    return term


def is_scalar_like(operand: object) -> bool:
    """Whether an operand is a number or a nested list, which beside tensors does not widen the dtype."""
    return isinstance(operand, int | float | complex | np.generic | list | tuple)


def expand_networks(subscripts: Subscripts, operands: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """Replace each decomposition among the operands by its factors."""
    networks = {
        n: operand.as_network() for n, operand in enumerate(operands) if hasattr(operand, "as_network")
    }
    if not networks:
        return subscripts, operands
    shapes = []
    for number, operand in enumerate(operands):
        if number in networks:
            tensors, terms, output = networks[number]
            inner = parse(Terms(tuple(terms), tuple(output)), tuple(map(shape_of, tensors)))
            shapes.append(inner.shape(inner.output))
        else:
            shapes.append(shape_of(operand))
    equation = parse(subscripts, tuple(shapes))
    inputs: list[Term] = []
    expanded = []
    for number, (operand, term) in enumerate(zip(operands, equation.inputs, strict=True)):
        tensors, terms, output = networks.get(number, ((operand,), (range(len(term)),), range(len(term))))
        outer = {own: equation.labels[index] for own, index in zip(output, term, strict=True)}
        inputs += [tuple(outer.get(own, Derived(f"r{number}.{own}")) for own in each) for each in terms]
        expanded += tensors
    return Terms(tuple(inputs), tuple(equation.labels[index] for index in equation.output)), expanded


def read_factor(name: str, value: Any) -> complex:
    """Return `alpha` or `beta` as the plainest Python number of that value."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise EinsumError(f"{name} requires a gradient: pass it as an operand with an empty term instead")
        value = value.item()
    if isinstance(value, Integral):
        return int(value)
    if not isinstance(value, Complex):
        raise CastingError(f"{name} must be a number, not {type(value).__name__}")
    value = complex(value)
    if value.imag:
        return value
    return int(value.real) if value.real.is_integer() and abs(value.real) <= 2**53 else value.real
