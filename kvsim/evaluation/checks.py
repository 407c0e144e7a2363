"""The checks that a candidate must pass to get a verdict: that it is repeatable, and does not see the future."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from kvsim.errors import PolicyError
from kvsim.evaluation.training import Training
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import EVICTION, PolicyFactory
from kvsim.trace.trace import Trace

_opened: ContextVar[list[str] | None] = ContextVar("opened", default=None)


@dataclass(frozen=True, kw_only=True)
class PolicyCheck:
    """The result of one check on one candidate. `passed` is None if the check does not apply, or cannot tell."""

    check: str
    passed: bool | None
    detail: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class Rerun:
    """What came of playing the trace once more, to compare with the first time."""

    whole: bool
    """True if the whole trace was played, and False if its end was cut off."""
    change: str | None
    """A description of the first thing that came out differently, or None."""
    side_files: list[str] = field(default_factory=list)

    @classmethod
    def watched(cls, parts: Sequence[PolicyFactory], first_change: Callable[[], str | None]) -> "Rerun":
        """Play the whole trace again, and note the files that the candidate, `parts[0]`, reads as it loads and runs.

        A candidate that may remember is played twice in one process, to expose state that outlives its instance.
        """

        def rerun() -> Rerun:
            _watch_opened_files()
            opened: list[str] = []
            token = _opened.set(opened)
            try:
                # A compiled policy was loaded before we began to watch, so its Python class is loaded again.
                replace(parts[0], compiled=None).make()
                change = first_change()
                if not change and parts[0].may_remember:
                    change = first_change()
            finally:
                _opened.reset(token)
            data_files = [path for path in dict.fromkeys(opened) if _holds_data(path)]
            return cls(whole=True, change=change, side_files=data_files)

        return run_isolated(parts, rerun)


@cache
def _watch_opened_files() -> None:
    """Install the audit hook that notes opened files. Python cannot remove one, so it stays, idle between reruns."""

    def note(event: str, details: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect") and (opened := _opened.get()) is not None:
            only_writes = event == "open" and details[2] & (os.O_WRONLY | os.O_TRUNC)
            if isinstance(details[0], str | bytes | os.PathLike) and not only_writes:
                opened.append(os.fsdecode(details[0]))

    sys.addaudithook(note)


def _holds_data(path: str) -> bool:
    """Return whether an opened file may be the user's data, and not code or something that a library looks up."""
    whole = Path(path).absolute()
    of_libraries = whole.is_relative_to(sysconfig.get_path("stdlib")) or "site-packages" in whole.parts
    of_system = any(whole.is_relative_to(folder) for folder in ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib"))
    return whole.is_file() and not (of_libraries or of_system or path.endswith(tuple(all_suffixes())))


def side_files(reruns: Iterable[Rerun]) -> list[str]:
    """Return the data files that the candidate read in any of these reruns, each once."""
    return list(dict.fromkeys(path for rerun in reruns for path in rerun.side_files))


def checks_of(
    factory: PolicyFactory, reruns: Sequence[Rerun], training: Training | None, driver: str, outcome: str
) -> list[PolicyCheck]:
    """Return the checks that a candidate is repeatable and does not peek, given its reruns.

    If it declares its `training`, there is also a check that none of those sessions is among the ones judged.
    `driver` and `outcome` are words for the messages, such as "replay" and "hit".
    """
    change_on_repeat = next((rerun.change for rerun in reruns if rerun.change and rerun.whole), None)
    change_on_cut = next((rerun.change for rerun in reruns if rerun.change and not rerun.whole), None)

    sees_only_the_past = None
    detail = f"with the end of the trace cut off, {change_on_cut or f'no earlier {outcome} changed'}"
    if factory.contract == EVICTION and factory.offline:
        detail = "it declares itself offline, so it is a bound that no engine can run"
    elif change_on_repeat:
        detail = f"cannot be told of a {factory.contract.noun} that does not repeat"
    elif change_on_cut:
        sees_only_the_past = False
    elif files := side_files(reruns):
        more = f" and {len(files) - 3} more files" if len(files) > 3 else ""
        reads = f"it reads {', '.join(files[:3])}{more}"
        if training:
            sees_only_the_past = True
            detail += f"; {reads}, which is taken on trust to come from its training trace alone"
        else:
            detail = (
                f"{reads}. If that was made from this trace, it has seen the future. "
                "If it was made from another, name that one in the class's trained_on"
            )
    else:
        sees_only_the_past = True
    repeat_detail = f"on a second {driver} with the same seed, {change_on_repeat or f'every {outcome} was the same'}"
    checks = [
        PolicyCheck(check="repeatable", passed=not change_on_repeat, detail=repeat_detail, candidate=factory.name),
        PolicyCheck(check="does not peek", passed=sees_only_the_past, detail=detail, candidate=factory.name),
    ]
    if training:
        checks.append(_held_out_check(factory, training))
    return checks


def _held_out_check(factory: PolicyFactory, training: Training) -> PolicyCheck:
    """Return the check that a candidate is not judged on sessions that it was trained on."""
    num_shared = training.num_shared_sessions
    overlap = f"at least {num_shared:,} of them" if num_shared else "none of them"
    detail = f"it was trained on {training.num_sessions:,} sessions of {training.label}, and this trace has {overlap}"
    if num_shared:
        detail += ". Train on one part of trace.split(), and judge on the other"
    return PolicyCheck(check="held out", passed=not num_shared, detail=detail, candidate=factory.name)


def own_columns(trace: Trace) -> list[str]:
    """Return the names of the hints and columns that the user added to the trace, which may hold the future."""
    columns = [f"column {name}" for name in trace.extra_columns]
    if trace.has_hints and not trace.origin.oracle_hints:
        return ["hints", *columns]
    return columns


def unchecked(trace: Trace) -> str:
    """Return a sentence that says where the future could hide from the checks."""
    columns = own_columns(trace)
    carriers = f", or that the trace carries in its {', '.join(columns)}" if columns else ""
    return f"No check can see a future that is already in the code or in memory{carriers}."


@contextmanager
def on_other_traffic(files: Sequence[str]) -> Iterator[None]:
    """Add to a candidate's error that it arose on a redrawn trace, for which its data files may have no entries."""
    try:
        yield
    except PolicyError as error:
        cause = f" It may be that {files[0]} fits only this trace, as its future would." if files else ""
        raise PolicyError(f"{error}\nThat was on a trace redrawn for the intervals.{cause}") from error
