"""Runs a user's policy or rule in a process of its own, so that nothing that it learns there reaches a later run.

A fresh instance is not enough: a class attribute, a closure or an imported module would still remember the trace.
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

from kvsim.errors import KvsimError, PolicyError
from kvsim.policy.loader import PolicyFactory

Result = TypeVar("Result")


def run_isolated(factories: Iterable[PolicyFactory], work: Callable[[], Result]) -> Result:
    """Return `work()`, computed in a forked process that then ends. Its result must be picklable.

    `factories` are the policies and rules that `work` runs. If all are built in, there is no fork, since those keep
    their whole state on the instance.
    """
    names = [factory.name for factory in factories if not factory.is_builtin]
    if not names:
        return work()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(work, sender, os.getpid()))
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


def _answer(work: Callable[[], object], sender: Connection, parent: int) -> None:
    # Ctrl-C reaches the whole process group. The parent answers it, and ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # If the parent is killed outright, nobody else would end it.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    try:
        outcome = work()
    except Exception as error:
        if not isinstance(error, KvsimError):
            error.add_note(traceback.format_exc())
        outcome = error
    sys.stderr.flush()
    sender.send(outcome)
