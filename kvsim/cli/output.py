"""Hands an answer to the user: first on the terminal, and then in the files that were asked for."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from kvsim.api.answer import Answer
from kvsim.report import terminal


def show(answer: Answer[Any], as_json: bool, print_report: Callable[[], None]) -> None:
    """Print an answer as JSON or as a report, print its warnings, and write its files.

    One failure loses nothing else: a full disk leaves the printed answer, and `| head` leaves the files.
    """
    with ExitStack() as afterwards:
        # An ExitStack calls its callbacks last first, and calls all of them whatever fails.
        for write in reversed(answer.writers):
            afterwards.callback(write)
        if as_json:
            terminal.print_json(answer.document)
        else:
            print_report()
        terminal.warn(answer.warnings)
        sys.stdout.flush()
