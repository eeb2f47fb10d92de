"""CP, Tucker and tensor-train decompositions, with every contraction done by `einsum`."""

from trntensor.decompose.cp import cp_decompose
from trntensor.decompose.results import (
    CPResult,
    TTResult,
    TuckerResult,
    cp_reconstruct,
    tt_reconstruct,
    tucker_reconstruct,
)
from trntensor.decompose.tt import tt_decompose
from trntensor.decompose.tucker import tucker_decompose

__all__ = [
    "CPResult",
    "TTResult",
    "TuckerResult",
    "cp_decompose",
    "cp_reconstruct",
    "tt_decompose",
    "tt_reconstruct",
    "tucker_decompose",
    "tucker_reconstruct",
]
