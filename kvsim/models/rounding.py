"""Rounds whole numbers up, as sizes in blocks, tiles and heads need."""


def divide_up(dividend: int, divisor: int) -> int:
    """Return the quotient of two whole numbers, rounded up."""
    return -(-dividend // divisor)


def round_up(number: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `number`."""
    return divide_up(number, step) * step
