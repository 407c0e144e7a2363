"""Runs a user's policy or rule in a process of its own, so that nothing it learns there reaches a later replay.

A fresh instance is not enough: a class attribute, a closure or an imported module would still remember the trace.
Nor is compiling, since compiled code can write to an array that its instances share.
"""

import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import TypeVar

from kvsim.errors import KvsimError, PolicyError, without_causes
from kvsim.policy.loader import PolicyFactory

Result = TypeVar("Result")

_PARENT_CHECK_SECONDS = 0.5


def run_isolated(factories: Iterable[PolicyFactory], work: Callable[[], Result]) -> Result:
    """Return `work()`, computed in a forked process that then ends. Its result must be picklable.

    `factories` are the policies and rules that `work` runs. If none can remember anything, there is no fork.
    """
    names = [factory.name for factory in factories if factory.may_remember]
    if not names:
        return work()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work_in_child, args=(work, sender, os.getpid()))
    with warnings.catch_warnings():
        # Python warns of forking beside any thread, such as numpy's idle ones.
        warnings.simplefilter("ignore", DeprecationWarning)
        child.start()
    sender.close()
    try:
        outcome: Result | Exception = receiver.recv()
    except EOFError:
        raise PolicyError(f"the process that ran {' and '.join(names)} died, perhaps out of memory") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _work_in_child(work: Callable[[], object], sender: Connection, parent: int) -> None:
    """Send the parent what `work()` returns, or the exception that it raises."""

    def exit_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(1)

    # Ctrl-C reaches the whole process group. The parent handles it, and ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # If the parent is killed outright, nothing else would end this process.
    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)
    try:
        outcome = work()
    except Exception as error:
        if not isinstance(error, KvsimError):
            error.add_note(traceback.format_exc())
        outcome = without_causes(error)
    sys.stderr.flush()
    sender.send(outcome)
