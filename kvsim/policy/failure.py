"""Builds the message that says which line of a policy or a rule failed, and on which request."""

import inspect
import linecache
import sys
from collections.abc import Callable
from types import FrameType

from kvsim.policy.loader import PolicyFactory, describe, user_frame


class HookFailure(Exception):
    """A hook raised `error`, or gave an answer that the contract forbids, while `request` was being served."""

    def __init__(self, error: BaseException, factory: PolicyFactory, policy: object, hook: str, request: int) -> None:
        self.error = error
        self.hook = hook
        self.request = request
        self.subject = f"{factory.contract.noun} {factory.name}"
        self.compiled = bool(factory.compiled)
        self.code = getattr(inspect.unwrap(getattr(policy, hook)), "__code__", None)

    def located(self, rerun_in_python: Callable[[], object]) -> str:
        """Return the message for the user, with the file and line at fault.

        Compiled code leaves no traceback, and neither does a bad answer. In those cases the simulation is repeated
        with `rerun_in_python`, to find the line.
        """
        if not self.compiled and user_frame(self.error):
            return self._message(describe(self.error))
        repeated, return_line = self._repeat(rerun_in_python)
        if repeated is not None:
            if user_frame(repeated.error):
                return repeated._message(describe(repeated.error))
            return repeated._message(describe(repeated.error) + self._source_line(return_line))
        if self.compiled:
            cause = "it fails only when compiled, where integers wrap at 64 bits; run it without --compile"
        else:
            cause = describe(self.error)
        return self._message(cause + self._source_line(None))

    def _repeat(self, rerun_in_python: Callable[[], object]) -> tuple["HookFailure | None", int | None]:
        """Repeat the simulation. Return its failure, if any, and the line from which the hook last returned."""
        return_line = None

        # A profile function is Python's documented way to learn which `return` statement a call ended on.
        def note_return(frame: FrameType, event: str, value: object) -> None:
            nonlocal return_line
            if event == "return" and frame.f_code == self.code:
                return_line = frame.f_lineno

        previous_profiler = sys.getprofile()
        sys.setprofile(note_return)
        try:
            rerun_in_python()
        except HookFailure as failure:
            return failure, return_line
        finally:
            sys.setprofile(previous_profiler)
        return None, None

    def _source_line(self, line: int | None) -> str:
        """Return a line of the hook's source, by default its first, as the last line of a message."""
        if not self.code:
            return ""
        file = self.code.co_filename
        line = line or self.code.co_firstlineno
        return f"\n  {file}, line {line}: {linecache.getline(file, line).strip()}"

    def _message(self, cause: str) -> str:
        return f"{self.subject} failed in {self.hook}() at request {self.request}: {cause}"
