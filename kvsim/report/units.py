"""Formats the times and prices that several reports show."""

from kvsim import text


def latency(seconds: float | None) -> text.Numeral:
    """Return a latency to three figures, in milliseconds if it is under a second: "806 ms", "3.51 s"."""
    # Anything longer would be rounded up to 1,000 ms.
    if seconds is not None and seconds < 0.9995:
        return text.Numeral(f"{1000 * seconds:.3g} ms")
    return text.duration(seconds)


def rough_seconds(seconds: float | None) -> text.Numeral:
    """Return a time in seconds, rounded for use in a sentence: "0.81 s", "3.5 s", "138 s"."""
    if seconds is None:
        return text.NULL
    if seconds >= 9.95:
        return text.Numeral(f"{seconds:,.0f} s")
    return text.Numeral(f"{seconds:.2g} s")


def dollars(amount: float | None) -> text.Numeral:
    """Return a price with as many decimals as its size calls for: "$1,460", "$2.50", "$0.0125"."""
    if amount is None:
        return text.NULL
    if amount >= 100 or amount == round(amount):
        return text.Numeral(f"${amount:,.0f}")
    if amount >= 0.1:
        return text.Numeral(f"${amount:,.2f}")
    return text.Numeral(f"${amount:,.4f}")


def value_range(low: str, high: str) -> text.Numeral:
    """Return "low to high" for two formatted values, or just one of them if they read the same."""
    return text.Numeral(low if low == high else f"{low} to {high}")
