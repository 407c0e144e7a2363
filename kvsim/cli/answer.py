"""The order in which a command hands over its answer: first on the terminal, and then in files."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def then_writing(*writers: Callable[[], object]) -> Iterator[None]:
    """Run the block, which prints, and then each writer.

    A failure of one loses none of the others: a full disk leaves the printed answer, and `| head` leaves the files.
    """
    with ExitStack() as afterwards:
        for write in reversed(writers):
            afterwards.callback(write)
        yield
        sys.stdout.flush()
