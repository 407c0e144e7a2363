"""Progress bars on standard error, shown only on a terminal and only once work has taken a while."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_QUIET_SECONDS = 0.4
_REFRESH_SECONDS = 0.1
_outermost: Callable[[float], None] | None = None


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. Only the outermost bar of the main process is drawn."""
    global _outermost
    if not sys.stderr.isatty() or multiprocessing.parent_process():
        yield lambda amount: None
        return
    if outer := _outermost:
        # Inner work adds nothing to the bar, but keeps its clock moving.
        yield lambda amount: outer(0)
        return
    bar: Any = None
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


def _start(label: str, total: float | None) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # No refresh thread: worker processes are forked while a bar is up.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task("".join(filter(str.isprintable, label)), total=total)
    bar.start()
    return bar
