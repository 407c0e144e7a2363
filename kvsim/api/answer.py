"""What a command's work produces, before it is printed or returned to Python."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvsim.errors import KvsimError
from kvsim.trace.trace import SYNTHETIC

Result = TypeVar("Result")

# A warning points at the user's own line: past `deliver`, the public function, and its wrapper in `keywords.py`.
_USERS_STACK_LEVEL = 4


@dataclass(frozen=True, kw_only=True)
class Answer(Generic[Result]):
    """A finished result, with everything that the command line or Python still has to hand over."""

    result: Result
    document: object
    """What `--json` prints."""
    warnings: Sequence[str]
    writers: Sequence[Callable[[], object]] = ()
    """Functions that write the files that were asked for. They are called last, so that a full disk loses no result."""


def deliver(answer: Answer[Result], more_warnings: Sequence[str] = ()) -> Result:
    """Issue an answer's warnings as Python warnings, write its files, and return its result.

    A write that fails also becomes a warning, since an exception would take the finished result with it.
    """
    for warning in [*answer.warnings, *more_warnings]:
        # Synthetic data is labelled in the result, and is nothing for the user to mend.
        if warning != SYNTHETIC:
            warnings.warn(warning, stacklevel=_USERS_STACK_LEVEL)
    for write in answer.writers:
        try:
            write()
        except (KvsimError, OSError) as error:
            warnings.warn(f"A file was not written, but the result is returned: {error}", stacklevel=_USERS_STACK_LEVEL)
    return answer.result
