"""The options that the subcommands share."""

import argparse
from contextlib import AbstractContextManager

from trntensor.errors import EinsumError, TrntensorError
from trntensor.ir.ops import PRECISIONS
from trntensor.nki.backend import BACKENDS, KERNEL_BACKENDS, get_backend, use_backend
from trntensor.plan.limits import parse_bytes

_DTYPE_NAMES = {"f64": "float64", "f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_DTYPE_NAMES |= {"fp64": "float64", "fp32": "float32", "fp16": "float16"}


class CommandError(Exception):
    """Input that the command refuses. The message is shown as one line, with no traceback."""


def error_text(error: BaseException | str) -> str:
    """What went wrong, in one line."""
    text = " ".join(line.strip() for line in str(error).splitlines())
    if isinstance(error, MemoryError) and not isinstance(error, TrntensorError):
        return f"out of memory: {text}" if text else "out of memory"
    return text


def add_execution_options(parser: argparse.ArgumentParser, dtypes: tuple[str, ...], dtype_help: str) -> None:
    group = parser.add_argument_group("execution")
    group.add_argument(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        help="emulator runs the Trainium kernels on the CPU (default: $TRNTENSOR_BACKEND, or auto)",
    )
    group.add_argument("--dtype", type=_dtype_name, choices=dtypes, help=dtype_help)
    group.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="fast",
        help="fast computes in the dtype, kahan in float64 on the host, dd in double words (default: fast)",
    )
    group.add_argument(
        "--tolerance",
        type=float,
        metavar="ERROR",
        help="with --precision dd, the relative error allowed in each product, as in 1e-10",
    )
    group.add_argument(
        "--memory-limit",
        type=_memory_limit,
        metavar="SIZE",
        help="bound the working memory, as in 2GiB or 500MB",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def backend_of(options: argparse.Namespace) -> AbstractContextManager[None]:
    """The block in which the backend asked for is in force. Entering it refuses one that cannot run here."""
    return use_backend(options.backend or get_backend())


def refuse_wide(dtype: str, precision: str) -> None:
    """Say, in the command's own terms, what the library would say later."""
    backend = get_backend()
    if backend in KERNEL_BACKENDS and precision == "fast" and dtype in ("float64", "complex128"):
        narrow = "float32" if dtype == "float64" else "complex64"
        raise CommandError(
            f"Trainium (backend {backend}) has no {dtype} arithmetic: add --precision dd "
            f"to keep the accuracy, or use --dtype {narrow} to round"
        )


def _dtype_name(text: str) -> str:
    return _DTYPE_NAMES.get(text.lower(), text.lower())


def _memory_limit(text: str) -> int:
    try:
        return parse_bytes(text)
    except EinsumError:
        raise argparse.ArgumentTypeError(f"expected a size such as 2GiB or 500MB, not {text!r}") from None
