"""The values and library code that are known to hold no state which a replay could miss.

Whatever is missing from these lists makes a function slower to call, and never wrong.
"""

import builtins
import cmath
import collections
import functools
import itertools
import math
import operator
import sys
import types
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from trntensor.structure.leg import Leg
from trntensor.structure.tensor import Structure
from trntensor.torch_internals import JIT_MODULE, OPERATOR_TABLES, TENSOR_MODULE, TensorBase

NUMBERS = frozenset(
    {bool, int, float, complex, str, bytes, types.NoneType, np.bool_}
    | {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number)}
)
_CONSTANTS = NUMBERS | {
    *(object, range, Fraction, types.EllipsisType, types.NotImplementedType),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(Leg, Structure),
    torch.Generator,  # a replay draws from the generator itself
    type(collections.namedtuple("Pair", "field").field),  # type: ignore[attr-defined]
}

# Each is a function of its arguments and of the settings in a recording's key, and reads its arguments
# only through special methods or the attributes in `DUCK_TYPED`. `print` is documented as not replayed.
_FUNCTIONS_BY_MODULE = {
    builtins: "abs all any bin bool bytes callable chr complex dict divmod enumerate filter float format "
    "frozenset int isinstance issubclass iter len list map max min next object ord pow print range repr "
    "reversed round set slice sorted str sum super tuple type zip",
    collections: "OrderedDict deque",
    functools: "partial reduce",
    operator: "add eq floordiv ge getitem gt index itemgetter le lt matmul mod mul ne neg pow sub truediv",
    np: "arange array asarray ascontiguousarray dtype empty eye finfo full identity iinfo indices linspace "
    "ndarray ndindex ones tri tril_indices triu_indices zeros",
    torch: "Size Tensor device dtype enable_grad finfo get_default_dtype iinfo inference_mode "
    "is_grad_enabled is_tensor no_grad set_grad_enabled",
    torch.nn: "Parameter",
}
_FUNCTIONS = {
    id(value): value
    for value in (
        *(getattr(module, name) for module, names in _FUNCTIONS_BY_MODULE.items() for name in names.split()),
        *(
            value
            for module in (math, cmath, itertools)
            for name, value in vars(module).items()
            if name[0] != "_"
        ),
        *(value for value in vars(np).values() if type(value) is np.ufunc),
        *(kind for kind in vars(builtins).values() if type(kind) is type and issubclass(kind, BaseException)),
        *NUMBERS,
        Fraction,
    )
}
_OURS = {
    *("einsum", "multi_einsum", "estimate_flops", "get_backend", "use_backend"),
    *("tensordot", "matmul", "transpose", "einsum_path"),
    *("to_xla", "from_xla", "to_device", "from_device"),
    *("ao_to_mo_transform", "df_jk", "mp2_energy", "mp2_pair_energies"),
    *("cp_reconstruct", "tucker_reconstruct", "tt_reconstruct"),
}
DUCK_TYPED = frozenset({"as_network", "device", "dtype", "keys", "ndim", "shape", "size"})

# Torch's operations are recorded, so a replay calls them again.
_OPERATOR_MODULES = (TENSOR_MODULE, "torch.functional", "torch.nn.functional")

# Code here reads nothing but the attributes of the objects that it is given, and torch's global hooks.
_TRUSTED = (
    "torch.nn.modules.",
    "trntensor.cc.",
    "trntensor.decompose.results.",
    "trntensor.saved.",
    "trntensor.contract.blocks.tensor.",
    "collections.abc.",
    "abc.",
    "enum.",
    "typing.",
)


def is_stateless(value: Any) -> bool:
    """Whether a value is a constant, or a library function whose result depends on its arguments alone."""
    kind = type(value)
    if kind in _CONSTANTS or id(value) in _FUNCTIONS or issubclass(kind, np.dtype):
        return True
    if kind is type(np.sum):
        return True  # NumPy's functions of arrays, which do not include its readers of files
    if kind is types.BuiltinFunctionType:
        return any(getattr(table, value.__name__, None) is value for table in OPERATOR_TABLES)
    if kind is types.MethodDescriptorType:
        return value.__objclass__ is TensorBase
    if kind is not types.FunctionType:
        return False
    module, name = str(value.__module__), value.__name__
    if module.startswith("trntensor.") and name in _OURS:
        return getattr(sys.modules.get(module), name, None) is value
    # A user's wrapper may have copied `__module__`, so the code's own home is checked too.
    return module in _OPERATOR_MODULES and home_of(value) in (*_OPERATOR_MODULES, JIT_MODULE)


def is_trusted(module: object) -> bool:
    return f"{module}.".startswith(_TRUSTED)


def home_of(function: types.FunctionType) -> str:
    """The module in which a function's code runs."""
    return str(function.__globals__.get("__name__"))
