"""Progress bars on standard error, shown only on a terminal and only once work has taken a while."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that finishes within this time shows no bar at all.
_QUIET_SECONDS = 0.4
_REFRESH_SECONDS = 0.1
# The `advance` function of the bar that is open, if there is one.
_advance_open_bar: Callable[[float], None] | None = None


def in_worker() -> bool:
    """Return whether this process was started by multiprocessing."""
    # Importing multiprocessing takes longer than many a replay, and a worker has always imported it already.
    return "multiprocessing" in sys.modules and bool(sys.modules["multiprocessing"].parent_process())


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. Only the outermost bar of the main process is drawn."""
    global _advance_open_bar
    if not sys.stderr.isatty() or in_worker():
        yield lambda amount: None
        return
    if advance_outer := _advance_open_bar:
        # Inner work adds nothing to the bar, but keeps its clock moving.
        yield lambda amount: advance_outer(0)
        return
    bar: Progress | None = None
    completed = 0.0
    next_refresh = time.monotonic() + _QUIET_SECONDS

    def advance(amount: float) -> None:
        nonlocal bar, completed, next_refresh
        completed += amount
        if time.monotonic() >= next_refresh:
            bar = bar or _start_bar(label, total)
            bar.update(bar.task_ids[0], completed=completed, refresh=True)
            next_refresh = time.monotonic() + _REFRESH_SECONDS

    _advance_open_bar = advance
    try:
        yield advance
    finally:
        _advance_open_bar = None
        if bar:
            bar.stop()


def _start_bar(label: str, total: float | None) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # rich's refresh thread stays off, since it is unsafe to fork workers while another thread runs.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task("".join(filter(str.isprintable, label)), total=total)
    bar.start()
    return bar
