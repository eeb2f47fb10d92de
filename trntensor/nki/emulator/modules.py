"""The emulator dressed as AWS's packages `nki`, `nki.isa` and `nki.language`."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trntensor.nki import profiling, targets
from trntensor.nki.compiling import Compilation
from trntensor.nki.emulator import (
    control,
    dtypes,
    enums,
    execution,
    isa_dma,
    isa_elementwise,
    isa_matmul,
    isa_patterns,
    isa_reduce,
    isa_search,
    language,
    shorthand,
    subset,
)
from trntensor.nki.emulator.boundary import signature
from trntensor.nki.emulator.core import running
from trntensor.nki.emulator.errors import KernelError, MissingNameError, NotModelledError
from trntensor.nki.emulator.language import Installation, installations
from trntensor.nki.emulator.tensor import NkiTensor
from trntensor.nki.emulator.values import Register


class Kernel:
    """What `nki.jit` returns. `kernel(...)` runs on one core, and `kernel[2](...)` on two."""

    def __init__(self, func: Callable[..., Any]) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func, self.lnc = func, 1
        self._constants: dict[str, str] = {}  # as at the first launch; shared with kernel[2]
        # A kernel may be called after the block in which its module was imported.
        self._made_in = installations[-1] if installations else Installation(targets.TARGETS["trn2"])

    def __getitem__(self, lnc: int) -> "Kernel":
        kernel = copy.copy(self)
        kernel.lnc = lnc
        return kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.get() is not None:
            raise KernelError(
                f"{self.func.__name__} is called from a kernel: leave sub-functions undecorated"
            )
        report = profiling.active()
        target, lint, spill, strict = installations[-1] if installations else self._made_in
        target, lnc = targets.resolve(report.target if report else target, self.lnc)
        if lint:
            self._lint()
        timed = report is not None
        results, launch = execution.run_once(self.func, args, kwargs, target, lnc, timed, spill, strict)
        if report is not None and launch is not None:
            report.record_launch(launch)
            variant = self.func, target.name, lnc, signature((args, tuple(kwargs.items())))
            report.record_compilation(Compilation(launch.kernel, variant, sum(launch.core_instructions)))
        return results

    def _lint(self) -> None:
        subset.require(self.func)
        for name, value in subset.constants(self.func).items():
            if (first := self._constants.setdefault(name, value)) != value:
                raise KernelError(
                    f"the global {name} has changed from {first} to {value}, and the compiler's cache would "
                    "reuse the old trace: pass it as an argument"
                )


def jit(fn: Any = None, **kwargs: Any) -> Any:
    unknown = [f"{name}={value!r}" for name, value in kwargs.items() if not _changes_no_result(name, value)]
    if unknown:
        raise NotModelledError(f"the emulator does not model nki.jit's {', '.join(unknown)}")
    return jit if fn is None else simulate(fn)


def _changes_no_result(option: str, value: Any) -> bool:
    if option == "mode":
        return value in ("auto", "trace")
    return option in ("debug_kernel", "show_compiler_tb", "experimental_flags")


def simulate(kernel: Any) -> Kernel:
    return kernel if isinstance(kernel, Kernel) else Kernel(kernel)


def _module(name: str, exports: dict[ModuleType, str], **others: Any) -> ModuleType:
    def missing(attribute: str) -> Any:
        raise MissingNameError(f"the emulator does not model {name}.{attribute}")

    module = ModuleType(name, "Emulated by trntensor.")
    module.__spec__ = ModuleSpec(name, None)
    for source, names in exports.items():
        vars(module).update({each: getattr(source, each) for each in names.split()})
    vars(module).update(others, __getattr__=missing)
    return module


_ENUMS = "engine reduce_cmd dge_mode dma_engine oob_mode matmul_perf_mode nc_version"
_constants = _module("nki.isa.constants", {enums: _ENUMS})
_isa = _module(
    "nki.isa",
    {
        enums: _ENUMS,
        isa_dma: "dma_copy dma_transpose dma_compute",
        isa_matmul: "nc_matmul nc_transpose",
        isa_elementwise: "tensor_copy memset tensor_tensor tensor_scalar scalar_tensor_tensor reciprocal "
        "tensor_copy_predicated",
        isa_reduce: "activation activation_reduce tensor_scalar_reduce tensor_reduce tensor_partition_reduce "
        "tensor_tensor_scan bn_stats bn_aggr",
        isa_search: "max8 nc_find_index8 nc_match_replace8 range_select nc_n_gather nonzero_with_count",
        isa_patterns: "iota affine_select nc_stream_shuffle",
        control: "register_alloc register_move register_load register_store core_barrier sendrecv",
        language: "get_nc_version",
    },
    **{f"{name}_engine": enums.engine[name] for name in ("tensor", "vector", "scalar", "gpsimd", "unknown")},
    constants=_constants,
    __path__=[],
    VirtualRegister=Register,
    NkiValidationError=KernelError,
)
_language = _module(
    "nki.language",
    {
        enums: "MemoryRegion NKIObject",
        language: "ndarray ds affine_range sequential_range static_range no_reorder program_id "
        "num_programs program_ndim is_sbuf is_psum is_on_chip is_hbm device_print shared_constant",
        shorthand: "full zeros ones empty_like zeros_like load store load_transpose2d transpose matmul "
        "expand_dims broadcast_to where shared_identity_matrix mean negative",
        control: "fori_loop while_loop dynamic_range",
    },
    **shorthand.OPERATORS,
    **{"bool_" if name == "bool" else name: name for name in (*dtypes.ITEMSIZE, *dtypes.UNMODELLED)},
    **enums.MemoryRegion.__members__,
    hbm=enums.PRIVATE_HBM,
    tile_size=language.TileSize(),
    NkiTensor=NkiTensor,
    tensor=NkiTensor,
    DType=str,
    dtype=str,
)
# Old kernels annotate their arguments with these, as in `tensor[128, 512]`.
_typing = _module("nki.typing", {}, tensor=tuple, mutable_tensor=tuple)
_nki = _module(
    "nki",
    {},
    jit=jit,
    simulate=simulate,
    dtype=str,
    isa=_isa,
    language=_language,
    typing=_typing,
    __path__=[],
    __version__="0.6.0",
)
MODULES = {module.__name__: module for module in (_nki, _isa, _constants, _language, _typing)}


@contextmanager
def installed(
    target: str | targets.Target = "trn2", *, lint: bool = True, spill: bool = False, strict: bool = False
) -> Iterator[ModuleType]:
    """Make `import nki` give the emulator, for the whole process, until the block ends.

    Kernels then run on NumPy arrays and torch tensors under the rules of `target`, or inside a `profile`
    block of its target. With `lint=False` they may use Python that the compiler's parser refuses. With
    `spill=True` too many live SBUF tiles are no error, and cost the time of moving some through HBM.
    With `strict=True` every KernelWarning is a KernelError, as for trntensor's own kernels.
    """
    installations.append(Installation(targets.resolve(target)[0], lint, spill, strict))
    loaded = list(sys.modules) if "nki" in sys.modules else MODULES.keys() & sys.modules.keys()
    displaced = {name: sys.modules.pop(name) for name in loaded if name.split(".")[0] == "nki"}
    sys.modules.update(MODULES)
    try:
        yield _nki
    finally:
        for name in MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)
        installations.pop()
