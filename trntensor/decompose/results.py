"""Factored tensors: what the decompositions return, and what `einsum` takes in place of the full tensor."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from string import ascii_letters
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.errors import EinsumError
from trntensor.runtime.operands import adopt
from trntensor.saved import VERSION, Saved, restore

Array: TypeAlias = Any  # a tensor or a NumPy array


class Network(NamedTuple):
    """A contraction in integer labels: one term for each tensor, and one output label for each axis."""

    tensors: tuple[Array, ...]
    terms: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]

    def contract(self, **options: Any) -> Array:
        if subscripts := _in_letters(self.terms, self.output):  # einsum's quickest way to a cached plan
            return einsum(subscripts, *self.tensors, **options)
        pairs = zip(self.tensors, self.terms, strict=True)
        return einsum(*chain.from_iterable(pairs), self.output, **options)


@lru_cache(maxsize=256)
def _in_letters(terms: tuple[tuple[int, ...], ...], output: tuple[int, ...]) -> str | None:
    if max(chain(*terms)) >= len(ascii_letters):
        return None
    *inputs, result = ("".join(ascii_letters[label] for label in term) for term in (*terms, output))
    return f"{','.join(inputs)}->{result}"


class Factored(Saved, Sequence[Any]):
    """A tensor held as factors. It unpacks into them, as a tuple would."""

    relative_error: float | None

    @abstractmethod
    def _parts(self) -> Sequence[Any]:
        """What the result unpacks into."""

    @abstractmethod
    def as_network(self) -> Network:
        """The contraction of the factors that gives the full tensor."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the full tensor."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self._arrays()[-1].dtype

    @property
    def stored_elements(self) -> int:
        """How many numbers the factors hold."""
        return sum(math.prod(tensor.shape) for tensor in self._arrays())

    def _arrays(self) -> Sequence[Array]:
        return self.as_network().tensors

    def reconstruct(self) -> Array:
        """Build the full tensor."""
        return self.as_network().contract(order="C")

    def __len__(self) -> int:
        return len(self._parts())

    def __getitem__(self, position: Any) -> Any:
        return self._parts()[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts())

    def _saved(self) -> dict[str, Any]:
        self.as_network()  # what could not be loaded is not saved
        return {
            name: each.item() if isinstance(each, np.generic) else each for name, each in vars(self).items()
        }

    @classmethod
    def _restored(cls, **fields: Any) -> Self:
        kinds = {"relative_error": (float, int, type(None)), "iterations": (int,), "converged": (bool,)}
        for name in kinds.keys() & fields.keys():
            if not isinstance(fields[name], kinds[name]):
                raise EinsumError(f"its {name} is a {type(fields[name]).__name__}")
        result = cls(**fields)
        for number, tensor in enumerate(result.as_network().tensors):
            adopt(f"its part {number}", tensor)
        return result

    def __setstate__(self, state: Any) -> None:
        """Earlier releases pickled the fields themselves, as a user's subclass still does."""
        if type(self) in (CPResult, TuckerResult, TTResult):
            state = vars(restore(type(self).__name__, VERSION, state))
        vars(self).update(state)

    def _describe(self, **details: object) -> str:
        error = {} if self.relative_error is None else {"relative_error": f"{self.relative_error:.3g}"}
        fields = {"shape": self.shape, "dtype": self.dtype, **details, **error}
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in fields.items())})"


@dataclass(frozen=True, eq=False, repr=False)
class CPResult(Factored):
    """The sum over r of `weights[r]` times the outer product of column r of each factor."""

    factors: list[Array]
    weights: Array
    relative_error: float | None = None
    iterations: int = 0
    converged: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", _checked(self.factors, 2, "CP factor"))
        _checked([self.weights], 1, "CP weights", numbered=False)
        for mode, factor in enumerate(self.factors):
            if factor.shape[1] != self.rank:
                raise EinsumError(
                    f"CP factor {mode} has shape {tuple(factor.shape)}, but needs a column for each of the "
                    f"{self.rank} weights"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    @property
    def rank(self) -> int:
        return self.weights.shape[0]

    def as_network(self) -> Network:
        modes, rank = tuple(range(self.ndim)), self.ndim
        return Network((self.weights, *self.factors), ((rank,), *((mode, rank) for mode in modes)), modes)

    def conj(self) -> Self:
        return replace(self, factors=[factor.conj() for factor in self.factors], weights=self.weights.conj())

    def to_tensorly(self) -> Any:
        """A copy as TensorLy's `CPTensor`, which has the weights first, in TensorLy's current backend."""
        from tensorly.cp_tensor import CPTensor

        return CPTensor((_for_tensorly(self.weights), [_for_tensorly(factor) for factor in self.factors]))

    @classmethod
    def from_tensorly(cls, cp: Any) -> Self:
        weights, factors = cp
        return cls(factors, _ones_for(factors) if weights is None else weights)

    def _parts(self) -> Sequence[Any]:
        return self.factors, self.weights

    def __repr__(self) -> str:
        return self._describe(rank=self.rank, iterations=self.iterations, converged=self.converged)


@dataclass(frozen=True, eq=False, repr=False)
class TuckerResult(Factored):
    """`core`, with each of its axes multiplied by a factor of shape (extent, rank)."""

    core: Array
    factors: list[Array]
    relative_error: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", _checked(self.factors, 2, "Tucker factor"))
        _checked([self.core], len(self.factors), "Tucker core", numbered=False)
        for mode, (factor, rank) in enumerate(zip(self.factors, self.ranks, strict=True)):
            if factor.shape[1] != rank:
                raise EinsumError(
                    f"Tucker factor {mode} has shape {tuple(factor.shape)}, but the core of shape "
                    f"{self.ranks} needs {rank} columns"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self.core.shape)

    def as_network(self) -> Network:
        modes, ranks = tuple(range(self.ndim)), tuple(range(self.ndim, 2 * self.ndim))
        return Network((self.core, *self.factors), (ranks, *zip(modes, ranks, strict=True)), modes)

    def conj(self) -> Self:
        return replace(self, core=self.core.conj(), factors=[factor.conj() for factor in self.factors])

    def to_tensorly(self) -> Any:
        """A copy as TensorLy's `TuckerTensor`, in TensorLy's current backend."""
        from tensorly.tucker_tensor import TuckerTensor

        return TuckerTensor((_for_tensorly(self.core), [_for_tensorly(factor) for factor in self.factors]))

    @classmethod
    def from_tensorly(cls, tucker: Any) -> Self:
        core, factors = tucker
        return cls(core, factors)

    def _parts(self) -> Sequence[Any]:
        return self.core, self.factors

    def __repr__(self) -> str:
        return self._describe(ranks=self.ranks)


@dataclass(frozen=True, eq=False, repr=False)
class TTResult(Factored):
    """A chain of cores of shape (left bond, extent, right bond), whose outer two bonds are 1.

    A core, or a slice of them, can be replaced as in a list. That sets `relative_error` to None.
    """

    cores: list[Array]
    relative_error: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "cores", _checked(self.cores, 3, "TT core"))
        self._check_bonds()

    def __setitem__(self, position: Any, value: Any) -> None:
        """A sweep changes a bond one core at a time, so bonds are checked when the train is next used."""
        cores = list(self.cores)
        cores[position] = value
        self.cores[:] = _checked(cores, 3, "TT core")
        object.__setattr__(self, "relative_error", None)

    def _check_bonds(self) -> None:
        bond = 1
        for site, core in enumerate(self.cores):
            if core.shape[0] != bond:
                raise EinsumError(
                    f"TT core {site} has shape {tuple(core.shape)}, but its left bond must be {bond}"
                )
            bond = core.shape[2]
        if bond != 1:
            raise EinsumError(f"the last TT core has shape {tuple(core.shape)}, but its right bond must be 1")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(core.shape[1] for core in self.cores)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The extent of each bond between two cores."""
        return tuple(core.shape[2] for core in self.cores[:-1])

    def as_network(self) -> Network:
        self._check_bonds()
        sites = tuple(range(self.ndim))
        tensors = list(self.cores)
        terms: list[tuple[int, ...]] = [(self.ndim + site, site, self.ndim + site + 1) for site in sites]
        tensors[0], terms[0] = tensors[0][0], terms[0][1:]
        tensors[-1], terms[-1] = tensors[-1][..., 0], terms[-1][:-1]
        return Network(tuple(tensors), tuple(terms), sites)

    def conj(self) -> Self:
        return replace(self, cores=[core.conj() for core in self.cores])

    def to_tensorly(self) -> Any:
        """A copy as TensorLy's `TTTensor`, in TensorLy's current backend."""
        from tensorly.tt_tensor import TTTensor

        return TTTensor([_for_tensorly(core) for core in self.cores])

    @classmethod
    def from_tensorly(cls, tt: Any) -> Self:
        return cls(list(tt))

    def _parts(self) -> Sequence[Any]:
        return self.cores

    _arrays = _parts

    def __repr__(self) -> str:
        return self._describe(ranks=self.ranks)


def cp_reconstruct(factors: Sequence[Array], weights: Array | None = None) -> Array:
    """Build the full tensor from CP factors and weights (ones by default), or from a whole result."""
    if hasattr(factors, "factors") and hasattr(factors, "weights"):  # ours, or TensorLy's
        return cp_reconstruct(factors.factors, factors.weights if weights is None else weights)
    return CPResult.from_tensorly((weights, factors)).reconstruct()


def tucker_reconstruct(core: Array, factors: Sequence[Array] | None = None) -> Array:
    """Build the full tensor from a core and its factors, or from a whole result."""
    if hasattr(core, "core") and hasattr(core, "factors"):  # ours, or TensorLy's
        core, factors = core.core, core.factors if factors is None else factors
    return TuckerResult(core, _checked(factors, 2, "Tucker factor")).reconstruct()


def tt_reconstruct(cores: Sequence[Array]) -> Array:
    """Build the full tensor from the cores of a tensor train."""
    return TTResult(list(cores)).reconstruct()


def _checked(arrays: Any, ndim: int, name: str, numbered: bool = True) -> list[Array]:
    if not isinstance(arrays, Sequence) or not arrays:
        found = "none" if isinstance(arrays, Sequence) else type(arrays).__name__
        raise EinsumError(f"expected a list of {name}s, one for each mode, and got {found}")
    for position, array in enumerate(arrays):
        which = f"{name} {position}" if numbered else f"the {name}"
        if not isinstance(array, Tensor | np.ndarray):
            raise TypeError(f"{which} must be a tensor or a NumPy array, not {type(array).__name__}")
        if array.ndim != ndim:
            raise EinsumError(f"{which} must be {ndim}-dimensional, not of shape {tuple(array.shape)}")
    return list(arrays)


def _ones_for(factors: Sequence[Array]) -> Array:
    first = _checked(factors, 2, "CP factor")[0]
    return (
        first.new_ones(first.shape[1]) if isinstance(first, Tensor) else np.ones(first.shape[1], first.dtype)
    )


def _for_tensorly(array: Array) -> Any:
    import tensorly

    host = array.detach().cpu().numpy(force=True) if isinstance(array, Tensor) else array
    return tensorly.tensor(host, dtype=getattr(tensorly, host.dtype.name))
