"""Says which line of a policy or a rule failed, and on which request."""

import inspect
import linecache
import sys
from collections.abc import Callable
from types import FrameType

from kvsim.policy.loader import PolicyFactory, describe


class HookFailure(Exception):
    def __init__(self, error: BaseException, factory: PolicyFactory, policy: object, hook: str, request: int) -> None:
        self.who, self.compiled = f"{factory.contract.noun} {factory.name}", bool(factory.compiled)
        self.error, self.hook, self.request = error, hook, request
        self.code = getattr(inspect.unwrap(getattr(policy, hook)), "__code__", None)

    def located(self, rerun_in_python: Callable[[], object]) -> str:
        if not self.compiled and "\n" in describe(self.error):
            return self._message(describe(self.error))
        returned_at = self.code.co_firstlineno if self.code else 0

        def note_return(frame: FrameType, event: str, value: object) -> None:
            nonlocal returned_at
            if event == "return" and frame.f_code == self.code:
                returned_at = frame.f_lineno

        profiler, failure = sys.getprofile(), None
        sys.setprofile(note_return)
        try:
            rerun_in_python()
        except HookFailure as again:
            failure = again
        finally:
            sys.setprofile(profiler)
        if failure is None:
            returned_at = self.code.co_firstlineno if self.code else 0
        text = describe((failure or self).error)
        if failure is None and self.compiled:
            text = "it fails only when compiled, where integers wrap at 64 bits; run it without --compile"
        if "\n" not in text and self.code:
            file = self.code.co_filename
            text += f"\n  {file}, line {returned_at}: {linecache.getline(file, returned_at).strip()}"
        return (failure or self)._message(text)

    def _message(self, text: str) -> str:
        return f"{self.who} failed in {self.hook}() at request {self.request}: {text}"
