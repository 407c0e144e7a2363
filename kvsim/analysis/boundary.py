"""A search for the point at which an expensive test stops passing, using few calls of the test."""

from collections.abc import Callable

# The first step away from the guess is the guess divided by this.
_FIRST_STEP_DIVISOR = 16


def boundary(holds: Callable[[int], bool], most: int, guess: int = 1, *, exact: bool = False) -> tuple[int, int]:
    """Return a count for which `holds` is true, and a count 1 or 1% higher for which it is false.

    `holds` is assumed to be true up to some count and false above it. Only counts from 1 to `most` are tested: the
    first result is 0 if none passed, and the second is `most + 1` if none failed.

    The search moves away from `guess` in doubling steps until it has seen a pass and a failure, and then bisects.
    With `exact`, which suits a good guess, the first step is 1 and the two results are always 1 apart.
    """
    passing = 0
    failing = most + 1
    count = min(max(guess, 1), most)
    step = 1 if exact else max(guess // _FIRST_STEP_DIVISOR, 1)

    def is_precise_enough() -> bool:
        tolerance = passing // 100 if failing <= most and not exact else 0
        return failing - passing <= 1 + tolerance

    while not is_precise_enough():
        if holds(count):
            passing = count
        else:
            failing = count

        if failing > most:
            count = min(passing + step, most)
        elif passing == 0:
            count = max(failing - step, 1)
        else:
            count = (passing + failing) // 2
        step *= 2
    return passing, failing
