"""Runs independent pieces of work on this machine's cores, with the same results as doing them one by one.

Each forked worker is handed one item at a time. The standard library's pools will not do: they cannot say which item a
dead worker held, and they give up all other items with it.
"""

import os
import signal
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from textwrap import shorten
from typing import TYPE_CHECKING, TypeVar

from kvsim.errors import KvsimError, without_causes
from kvsim.progress import in_worker, progress

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")
_LONGEST_ITEM_NAME = 200
_PROGRESS_SECONDS = 0.2
_PARENT_CHECK_SECONDS = 0.5


class WorkerDied(KvsimError):
    """An item ended its worker process twice, the second time with no other item running."""


def _can_fork() -> bool:
    """Return whether this process may start workers. A worker never starts workers of its own."""
    return hasattr(os, "fork") and not in_worker()


def worker_count(jobs: int | None) -> int:
    """Return how many processes to work in: `jobs` if it is given, and otherwise one for each usable core."""
    if not _can_fork():
        return 1
    if jobs:
        return jobs
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None, label: str
) -> list[Result]:
    """Return the function's result for each item, in order. Raise WorkerDied for an item that no worker survives."""
    results = {}
    with closing(as_finished(function, items, jobs, label)) as finished:
        for index, result in finished:
            if isinstance(result, WorkerDied):
                raise WorkerDied(f"{label}, {_name_of(items, index)}: {result}")
            results[index] = result
    return [results[index] for index in range(len(items))]


def _name_of(items: Sequence[object], index: int) -> str:
    return f"item {index + 1} of {len(items)} ({shorten(str(items[index]), _LONGEST_ITEM_NAME)})"


def as_finished(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None, label: str, isolate: bool = False
) -> Generator[tuple[int, Result | WorkerDied], None, None]:
    """Yield each item's index and result as it finishes. `label` names the work in the progress bar.

    Workers are forked, so traces and compiled policies are never copied.

    An item whose worker dies is tried again at the end, alone, since the system kills a worker for the memory that all
    of them use. If that worker dies too, the item's result is a WorkerDied.

    `isolate` uses a worker even for one job, so that a crash cannot take this process with it.
    """

    def work(index: int) -> Result:
        return function(items[index])

    num_workers = min(worker_count(jobs), len(items))
    uses_workers = num_workers > 1 or (num_workers == 1 and isolate and _can_fork())
    with progress(label, len(items)) as advance:
        if not uses_workers:
            for index in range(len(items)):
                yield index, work(index)
                advance(1)
            return

        lost = yield from _run_in_workers(work, range(len(items)), num_workers, advance)
        for index in lost:
            if lost_again := (yield from _run_in_workers(work, [index], 1, advance)):
                yield index, WorkerDied(f"its process died, and again when it ran alone: {lost_again[index]}")
                advance(1)


def _run_in_workers(
    work: Callable[[int], Result], indices: Iterable[int], most_workers: int, advance: Callable[[float], None]
) -> Generator[tuple[int, Result], None, dict[int, str]]:
    """Yield each index and its result as it comes. Return the indices whose worker died, each with the likely cause.

    An exception in `work` is raised here. No worker outlives the generator.
    """
    # Importing multiprocessing takes longer than many a replay.
    from multiprocessing.connection import wait

    waiting = deque(indices)
    lost: dict[int, str] = {}
    started: list[_Worker] = []
    busy: dict[Connection, _Worker] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < most_workers:
                with _ctrl_c_postponed():
                    worker = _Worker(work)
                    started.append(worker)
                worker.begin(waiting.popleft())
                busy[worker.connection] = worker
            ready = wait(busy, _PROGRESS_SECONDS)
            # This keeps the progress bar's clock moving.
            advance(0)
            for worker in [worker for connection, worker in busy.items() if connection in ready]:
                index = worker.index
                try:
                    result, error = worker.connection.recv()
                except (EOFError, OSError):
                    del busy[worker.connection]
                    with _ctrl_c_postponed():
                        lost[index] = _cause_of_death(worker.stop())
                        started.remove(worker)
                    continue
                if error is not None:
                    raise error from RuntimeError(f"in a worker process:\n{result}")
                if waiting:
                    worker.begin(waiting.popleft())
                else:
                    # An idle worker is ended at once, to leave its memory to the busy ones.
                    del busy[worker.connection]
                    worker.process.kill()
                advance(1)
                yield index, result
    finally:
        with _ctrl_c_postponed():
            for worker in started:
                worker.stop()
    return lost


class _Worker:
    """One worker process, as the parent sees it. `index` is the item that it was last given."""

    def __init__(self, work: Callable[[int], object]) -> None:
        from multiprocessing import get_context

        context = get_context("fork")
        self.index = -1
        self.connection, workers_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, workers_end, os.getpid()))
        with workers_end, warnings.catch_warnings():
            # Python warns of forking beside any thread, such as numpy's idle ones.
            warnings.simplefilter("ignore", DeprecationWarning)
            self.process.start()

    def begin(self, index: int) -> None:
        """Hand the worker its next item."""
        self.index = index
        # If the worker has just died, reading its answer will show that.
        with suppress(ConnectionError):
            self.connection.send(index)

    def stop(self) -> int | None:
        """End the process if it is still there, and return its exit code."""
        self.process.kill()
        self.process.join()
        self.connection.close()
        exit_code = self.process.exitcode
        self.process.close()
        return exit_code


def _cause_of_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    if exit_code and exit_code < 0:
        return f"it crashed ({signal.strsignal(-exit_code)})"
    return f"it exited with status {exit_code}"


@contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """Hold back a Ctrl-C until the block ends.

    Python drops a KeyboardInterrupt that is raised in a hook of `fork` or in a finalizer, and a new worker would die of
    one. Blocking the signal is not enough, since another thread may take it.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    postponed_signals = []
    signal.signal(signal.SIGINT, lambda number, frame: postponed_signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if postponed_signals:
            handler(signal.SIGINT, None)


def _serve(work: Callable[[int], object], connection: "Connection", parent_pid: int) -> None:
    """Run in a worker, and answer each index with (result, None), or with (traceback text, exception)."""
    # Ctrl-C reaches the whole process group. The parent answers it, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_if_orphaned(*_: object) -> None:
        # If the parent is killed outright, nobody else would end this worker.
        if os.getppid() != parent_pid:
            os._exit(1)

    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)
    while True:
        index = connection.recv()
        try:
            connection.send((work(index), None))
        except BaseException as error:
            # A traceback does not survive pickling, so it travels as text.
            details = traceback.format_exc()
            try:
                connection.send((details, without_causes(error)))
            except Exception:
                # The exception itself could not be pickled.
                connection.send((details, RuntimeError(repr(error))))
