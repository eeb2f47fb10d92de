"""The exceptions that trntensor raises."""


class EinsumError(ValueError, RuntimeError):
    """Bad subscripts, shapes or options. NumPy raises ValueError for these and torch RuntimeError."""


class CastingError(EinsumError, TypeError):
    """A dtype that would lose information, or has no arithmetic. NumPy raises TypeError for these."""


class MemoryLimitError(EinsumError, MemoryError):
    """No slicing of the work fits the memory allowed."""


class BackendError(RuntimeError, ValueError):
    """The selected backend is missing, or cannot do the work without narrowing it."""
