"""Other libraries' contractions, run by trntensor. docs/interop.md shows each."""

from trntensor.interop.patches import patch_ebcc, patch_tensorly

__all__ = ["patch_ebcc", "patch_tensorly"]
