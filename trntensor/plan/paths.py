"""The values of `optimize`, and the path that each gives."""

import inspect
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from opt_einsum import get_symbol, paths

from trntensor.errors import EinsumError
from trntensor.ir.equation import Equation
from trntensor.plan.greedy import greedy
from trntensor.plan.network import Network, Path
from trntensor.plan.search import best_path, exact, from_positions

IN_ORDER = "left-to-right"
_MAX_OPTIMAL = 13  # operands; the exact search then takes seconds


@dataclass(frozen=True, eq=False)
class Optimiser:
    """A caller's search. It stands in a cache key by its identity, and is kept alive there."""

    search: Any

    def __hash__(self) -> int:
        return id(self.search)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimiser) and other.search is self.search


Optimize = str | tuple[tuple[int, ...], ...] | Optimiser


def read_optimize(value: Any) -> Optimize:
    """Return `optimize` in a form that can be hashed."""
    if getattr(value, "dtype", None) == "bool" and not value.shape:  # NumPy's
        value = bool(value)
    if value is True:
        return "auto"
    if value is False or value is None:
        return IN_ORDER
    if isinstance(value, str):
        if value not in ("auto", "greedy", IN_ORDER):
            _named_search(value)
        return value
    if hasattr(value, "get_path"):  # cotengra's ContractionTree
        value = value.get_path()
    if isinstance(value, Optimiser):
        return value
    if callable(value):
        return Optimiser(value)
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], Real):
            return read_optimize(value[0])  # NumPy's (name, largest intermediate)
        steps = value[1:] if value and isinstance(value[0], str) and value[0] == "einsum_path" else value
        if all(
            isinstance(step, list | tuple) and all(isinstance(n, Integral) for n in step) for step in steps
        ):
            return tuple(tuple(map(int, step)) for step in steps)
    raise EinsumError(
        f"optimize must be a bool, the name of a search, a path such as [(0, 1), (0, 1)] or an optimiser, "
        f"not {value!r}"
    )


def find_path(equation: Equation, optimize: Optimize) -> Path:
    count = len(equation.inputs)
    if isinstance(optimize, tuple):
        return from_positions(Network.of(equation), optimize)
    if optimize == IN_ORDER or count <= 2:
        return tuple((count + step - 1 if step else 0, step + 1) for step in range(count - 1))
    if optimize == "auto":
        return best_path(equation)
    network = Network.of(equation)
    if optimize == "greedy":
        return greedy(network)
    if optimize == "optimal":
        if count > _MAX_OPTIMAL:
            raise EinsumError(
                f'optimize="optimal" takes at most {_MAX_OPTIMAL} operands, not {count}: use "auto"'
            )
        return exact(network)
    search = optimize.search if isinstance(optimize, Optimiser) else _named_search(optimize)
    problem = (
        [set(map(get_symbol, term)) for term in equation.inputs],
        set(map(get_symbol, equation.output)),
        {get_symbol(index): extent for index, extent in enumerate(network.extents)},
    )
    try:
        inspect.signature(search).bind(*problem)
    except TypeError:  # it must be given opt_einsum's fourth argument, which some of cotengra's refuse
        return from_positions(network, search(*problem, None))
    return from_positions(network, search(*problem))


def _named_search(name: str) -> Any:
    try:
        return paths.get_path_fn(name)
    except KeyError:
        raise EinsumError(
            f'optimize={name!r} names no search: use "auto", "greedy", "optimal" or one that '
            'opt_einsum knows, such as "dp" or "random-greedy"'
        ) from None
