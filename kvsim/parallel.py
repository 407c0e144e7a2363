"""Runs independent pieces of work on this machine's cores, with the results of a serial run."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from kvsim.errors import KvsimError
from kvsim.progress import in_worker, progress

Item = TypeVar("Item")
Result = TypeVar("Result")
_work: Callable[[int], object]


class WorkerDied(KvsimError):
    """A worker process ended without an answer."""


def _can_fork() -> bool:
    return hasattr(os, "fork") and not in_worker()


def worker_count(jobs: int | None) -> int:
    if not _can_fork():
        return 1
    return jobs or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None, label: str
) -> list[Result]:
    results = dict(as_finished(function, items, jobs, label))
    return [results[index] for index in range(len(items))]


def as_finished(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None, label: str, isolate: bool = False
) -> Iterator[tuple[int, Result]]:
    """Each item's index and result. Workers are forked, so traces and compiled policies are never copied.

    `isolate` uses a worker even for one job, so that a crash cannot take this process with it.
    """
    workers = min(worker_count(jobs), len(items))
    with progress(label, len(items)) as advance:
        if workers > 1 or (workers and isolate and _can_fork()):
            yield from _forked(lambda index: function(items[index]), len(items), workers, advance)
            return
        for index, item in enumerate(items):
            yield index, function(item)
            advance(1)


def _forked(
    work: Callable[[int], Result], count: int, workers: int, advance: Callable[[float], None]
) -> Iterator[tuple[int, Result]]:
    import multiprocessing
    from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
    from concurrent.futures.process import BrokenProcessPool

    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    others = set(multiprocessing.active_children())
    try:
        with warnings.catch_warnings():
            # Python warns of forking beside any thread, such as numpy's idle ones.
            warnings.simplefilter("ignore", DeprecationWarning)
            index_of = {pool.submit(_do, index): index for index in range(count)}
        while index_of:
            done, _ = wait(index_of, timeout=0.2, return_when=FIRST_COMPLETED)
            advance(len(done))
            for future in sorted(done, key=lambda each: (each.exception() is not None, index_of[each])):
                yield index_of.pop(future), future.result()
    except BrokenProcessPool:
        raise WorkerDied("a worker process died, perhaps out of memory; --jobs 1 needs the least") from None
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[int], object], parent: int) -> None:
    global _work
    _work = work
    # Ctrl-C reaches the whole process group. The parent answers it, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # If the parent is killed outright, nobody else would end them.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)


def _do(index: int) -> Any:
    return _work(index)
