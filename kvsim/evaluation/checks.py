"""What must hold of a candidate before it gets a verdict, however it is run."""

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
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import EVICTION, PolicyFactory
from kvsim.trace.trace import Trace

_opened: ContextVar[list[str] | None] = ContextVar("opened", default=None)


@dataclass(frozen=True)
class PolicyCheck:
    """`passed` is None where the check does not apply, or cannot tell."""

    check: str
    passed: bool | None
    detail: str
    candidate: str


@dataclass(frozen=True)
class Rerun:
    """One more run, of the whole trace or of its start. `change` says what first came out differently."""

    whole: bool
    change: str | None
    side_files: list[str] = field(default_factory=list)

    @classmethod
    def watched(cls, parts: Sequence[PolicyFactory], first_change: Callable[[], str | None]) -> "Rerun":
        """Run the whole trace again, and note the files that the candidate, `parts[0]`, reads as it loads and runs.

        It is run twice in one process, to expose state that outlives a run. That can only cost it its verdict.
        """

        def rerun() -> Rerun:
            _listen()
            opened: list[str] = []
            token = _opened.set(opened)
            try:
                # A compiled policy is loaded only once, and that is past.
                replace(parts[0], compiled=None).make()
                change = first_change()
                if not change and not parts[0].is_builtin:
                    change = first_change()
            finally:
                _opened.reset(token)
            return cls(True, change, [path for path in dict.fromkeys(opened) if _holds_data(path)])

        return run_isolated(parts, rerun)


@cache
def _listen() -> None:
    """Python cannot take an audit hook away again, so there is one, which does nothing between reruns."""

    def note(event: str, details: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect") and (opened := _opened.get()) is not None:
            only_writes = event == "open" and details[2] & (os.O_WRONLY | os.O_TRUNC)
            if isinstance(details[0], str | bytes | os.PathLike) and not only_writes:
                opened.append(os.fsdecode(details[0]))

    sys.addaudithook(note)


def _holds_data(path: str) -> bool:
    """Imports open files too: code, and what libraries ship or look up."""
    whole = Path(path).absolute()
    of_libraries = whole.is_relative_to(sysconfig.get_path("stdlib")) or "site-packages" in whole.parts
    of_system = any(whole.is_relative_to(folder) for folder in ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib"))
    return whole.is_file() and not (of_libraries or of_system or path.endswith(tuple(all_suffixes())))


def side_files(reruns: Iterable[Rerun]) -> list[str]:
    return list(dict.fromkeys(path for rerun in reruns for path in rerun.side_files))


def checks_of(factory: PolicyFactory, reruns: Sequence[Rerun], run: str, outcome: str) -> list[PolicyCheck]:
    """`run` and `outcome` are the driver's words, such as "replay" and "hit"."""
    unstable, peeks = (
        next((rerun.change for rerun in reruns if rerun.change and rerun.whole is whole), None)
        for whole in (True, False)
    )
    honest, detail = None, f"with the end of the trace cut off, {peeks or f'no earlier {outcome} changed'}"
    if factory.contract == EVICTION and factory.offline:
        detail = "it declares itself offline, so it is a bound that no engine can run"
    elif unstable:
        detail = f"cannot be told of a {factory.contract.noun} that does not repeat"
    elif peeks:
        honest = False
    elif files := side_files(reruns):
        more = f" and {len(files) - 3} more files" if len(files) > 3 else ""
        detail = f"it reads {', '.join(files[:3])}{more}. If that was made from this trace, it has seen the future"
    else:
        honest = True
    repeats = f"on a second {run} with the same seed, {unstable or f'every {outcome} was the same'}"
    return [
        PolicyCheck("repeatable", not unstable, repeats, factory.name),
        PolicyCheck("does not peek", honest, detail, factory.name),
    ]


def own_columns(trace: Trace) -> list[str]:
    """What the user has added to the trace, from who knows where."""
    hints = ["hints"] * (trace.has_hints and not trace.origin.oracle_hints)
    return hints + [f"column {name}" for name in trace.extra_columns]


def unchecked(trace: Trace) -> str:
    told = own_columns(trace)
    carriers = f", or that the trace carries in its {', '.join(told)}" if told else ""
    return f"No check can see a future that is already in the code or in memory{carriers}."


@contextmanager
def on_other_traffic(files: Sequence[str]) -> Iterator[None]:
    """A side file that is indexed by request often has no entry for one of a redrawn trace."""
    try:
        yield
    except PolicyError as error:
        cause = f" It may be that {files[0]} fits only this trace, as its future would." if files else ""
        raise PolicyError(f"{error}\nThat was on a trace redrawn for the intervals.{cause}") from error
