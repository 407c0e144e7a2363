"""Finds where a costly test stops holding, in few tries."""

from collections.abc import Callable


def boundary(holds: Callable[[int], bool], most: int, guess: int = 1) -> tuple[int, int]:
    """A count at which it holds and one at which it does not, 1 or 1% apart. It is taken to hold below the first.

    Both were tried, unless the first is 0 or the second is `most` + 1. Steps away from `guess` double.
    """
    low, high, count, step = 0, most + 1, min(max(guess, 1), most), max(guess // 16, 1)
    while high - low > 1 + (low // 100 if high <= most else 0):
        low, high = (count, high) if holds(count) else (low, count)
        if high > most:
            count = min(low + step, most)
        elif not low:
            count = max(high - step, 1)
        else:
            count = (low + high) // 2
        step *= 2
    return low, high
