"""The closed set of operations, and the precisions in which a contraction may run."""

from dataclasses import dataclass
from typing import Any

# Sums, diagonals and products. A front end's may have any number of operands, and a compiled one has two
# at most.
CONTRACT = "contract"
# Permutes, and adds or drops axes along which nothing varies. With a constant, a range for each axis, it is
# a slice.
VIEW = "view"
# A copy to another place, dtype or format. With an update, it writes into that tensor.
TRANSFER = "transfer"
# Opaque. Its constant has a `name` and a `bind`: a user's torch call, or a kernel.
CALL = "call"
# Runs the body of its constant, a `BlockLoop`, on each block of a domain. Its value is a list.
FOR_BLOCKS = "for_blocks"
# One tensor of a list.
PICK = "pick"

# The constants of an elementwise step are its arguments in order: a number, or None for its next operand.
UNARY = ("neg", "square", "sqrt", "rsqrt", "reciprocal", "exp", "log", "abs", "relu", "tanh", "sigmoid")
BINARY = ("add", "sub", "mul", "div", "pow")
COPIES = ("clone", "contiguous", "cast")
ELEMENTWISE = (*UNARY, *BINARY, *COPIES, "conj")

OPS = frozenset((CONTRACT, VIEW, TRANSFER, CALL, FOR_BLOCKS, PICK, *ELEMENTWISE))

PRECISIONS = ("fast", "kahan", "dd")

# The constant of a compiled contraction whose caller gave the path, which no kernel may then change.
FIXED_PATH = "fixed path"


@dataclass(frozen=True)
class PairSums:
    """A call that the compiler expands: the sums behind an MP2 energy, for each pair of occupied orbitals.

    Its operands are B, eps_occ and eps_vir, and then the same three of the other spin, if there is one.
    With T[i, a, j, b] = sum over P of B[i, a, P] B'[j, b, P] and D = eps[i] + eps'[j] - eps[a] - eps'[b],
    direct[i, j] sums |T|^2 / D over a and b, and exchange[i, j] sums conj(T[a, b]) T[b, a] / D. Between two
    spins there is no exchange. The result is the two stacked or, if `total`, the sum of 2 direct - exchange.
    """

    dtype: object  # to which B is rounded
    total: bool
    gaps: tuple[float, float] | None  # powers of two around every eps_vir - eps_occ, if they are known

    name = "pair_sums"


@dataclass(frozen=True)
class BlockSums:
    """A call that the compiler expands into one loop: several sums over a long index of the same operands.

    `body` is a program of pairwise contractions on whole tensors, whose types mark that index as loop 0.
    Its results are the call's, and lack the index. Each block of an operand is read once for them all.
    """

    body: Any
    dtype: object  # to which the operands are rounded
    place: Any  # where the values between its steps belong
    label: str  # of its progress bar

    name = "block_sums"
