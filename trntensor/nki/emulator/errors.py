"""What the emulator raises, and warns of."""

from trntensor.errors import BackendError


class KernelError(BackendError):
    """A kernel breaks a rule of the compiler or the chip."""


class NotModelledError(KernelError, NotImplementedError):
    """A kernel uses an instruction or argument that the emulator cannot vouch for."""


class MissingNameError(NotModelledError, AttributeError):
    """A name that the emulated `nki` lacks. As an AttributeError it leaves `hasattr` working."""


class KernelWarning(UserWarning):
    """A kernel is legal, but does something that has lost accuracy or time on hardware."""
