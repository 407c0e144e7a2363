"""Progress bars on standard error, shown only on a terminal and only once work has taken a while."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.4
_REFRESH_SECONDS = 0.1
_outermost: Callable[[float], None] | None = None


def in_worker() -> bool:
    # Importing multiprocessing takes longer than many a replay, and any worker has done so already.
    return "multiprocessing" in sys.modules and bool(sys.modules["multiprocessing"].parent_process())


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. Only the outermost bar of the main process is drawn."""
    global _outermost
    if not sys.stderr.isatty() or in_worker():
        yield lambda amount: None
        return
    if outer := _outermost:
        # Inner work adds nothing to the bar, but keeps its clock moving.
        yield lambda amount: outer(0)
        return
    bar: Progress | None = None
    done, due = 0.0, time.monotonic() + _QUIET_SECONDS

    def advance(amount: float) -> None:
        nonlocal bar, done, due
        done += amount
        if time.monotonic() >= due:
            bar = bar or _start(label, total)
            bar.update(bar.task_ids[0], completed=done, refresh=True)
            due = time.monotonic() + _REFRESH_SECONDS

    _outermost = advance
    try:
        yield advance
    finally:
        _outermost = None
        if bar:
            bar.stop()


def _start(label: str, total: float | None) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # No refresh thread: worker processes are forked while a bar is up.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task("".join(filter(str.isprintable, label)), total=total)
    bar.start()
    return bar
