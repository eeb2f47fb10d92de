"""The exceptions that trntensor raises."""


class TrntensorError(Exception):
    """The base of every error of ours."""


class EinsumError(TrntensorError, ValueError, RuntimeError):
    """Bad subscripts, shapes or options. NumPy raises ValueError for these and torch RuntimeError."""


class CastingError(EinsumError, TypeError):
    """A dtype that would lose information, or has no arithmetic. NumPy raises TypeError for these."""


class MemoryLimitError(EinsumError, MemoryError):
    """No slicing of the work fits the memory allowed."""

    least_bytes: int | None = None  # a limit that would do, if one is known
    free_bytes: int | None = None  # if it was the free memory that fell short, and not the caller's limit


class BackendError(TrntensorError, ValueError, RuntimeError):
    """The selected backend is missing, or cannot do the work without narrowing it."""


class ConvergenceError(TrntensorError, RuntimeError):
    """An iteration that has not converged."""

    residual: float = float("nan")  # the norm of its last step
    energy: float = float("nan")  # its last estimate


class XYZError(TrntensorError, ValueError):
    """An XYZ file that is wrong or ambiguous. The message is one line, with the cause and the line number."""


class LayoutError(EinsumError, BackendError):
    """A tensor that is sparse, nested or quantised, which neither a contraction nor the device takes."""


def prefixed(error: EinsumError, words: str) -> EinsumError:
    """The same error, with `words` to say whose it is."""
    error.args = (f"{words}: {error}",)
    return error
