"""Progress bars for long runs: shown on a terminal, silent elsewhere."""

from tqdm import tqdm

_DELAY_SECONDS = 1.0


def progress(description: str, total: int, unit: str, *, show: bool = True) -> tqdm:
    """Return a bar, for use in a `with` block, that appears on stderr once the work has lasted a second."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        leave=False,
        delay=_DELAY_SECONDS,
        disable=None if show else True,
    )
