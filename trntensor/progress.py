"""Progress bars for long runs: shown on a terminal, silent elsewhere."""

import shutil

from tqdm import tqdm

_DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # no thread, which would stand in the way of a fork


def progress(description: str, total: int | None, unit: str, *, show: bool = True) -> tqdm:
    """Return a bar, for use in a `with` block, that appears on stderr once the work has lasted a second."""
    size = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that gives its size as 0
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        leave=False,
        delay=_DELAY_SECONDS,
        disable=None if show else True,
        ncols=size.columns - 1,
        nrows=size.lines,
        miniters=1,
    )
