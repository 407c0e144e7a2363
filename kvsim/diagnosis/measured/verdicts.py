"""Decides whether the measurements contradict a verdict.

A gap does not always do so. If the simulated cache loses hits and the real one loses more, it is still the limit.
"""

from collections.abc import Sequence
from typing import Final

from kvsim.diagnosis.measured.figures import Figure, first_with_gap
from kvsim.diagnosis.service.limit import Limit

# What stands in the place of a verdict that the measurements contradict.
UNEXPLAINED: Final = "unexplained"
# A longer time than simulated shows that something else limits the service only if a user could notice the difference.
NOTICEABLE_SECONDS = 0.5


def contradicts_limit(figures: Sequence[Figure], limit: Limit) -> bool:
    """Return whether the figures speak against what the simulations found to limit a service."""
    computes_more = first_with_gap(figures, "computed_tokens", "higher")
    computes_less = first_with_gap(figures, "computed_tokens", "lower")
    is_faster = first_with_gap(figures, "seconds", "lower") and not first_with_gap(figures, "seconds", "higher")
    if limit in ("cache", "routing"):
        # These verdicts are about lost hits, so measured hits settle them, whatever the times are.
        has_hits = any(figure.name == "computed_tokens" for figure in figures)
        return bool(computes_less if has_hits else is_faster)
    if computes_more or first_with_gap(figures, "preemptions", "higher"):
        return True
    if limit == "prefill":
        return bool(computes_less or is_faster)
    if limit == "decode":
        return bool(is_faster) or _is_noticeably_slower(figures, "ttft")
    return _is_noticeably_slower(figures, "seconds")


def _is_noticeably_slower(figures: Sequence[Figure], quantity: str) -> bool:
    return any(
        quantity in figure.name and figure.gap == "higher" and figure.measured - figure.simulated > NOTICEABLE_SECONDS
        for figure in figures
    )


def contradicts_regime(figures: Sequence[Figure], parts: Sequence[str]) -> bool:
    """Return whether the figures speak against a verdict on a cache, which names the limits in `parts`."""
    if first_with_gap(figures, "computed_tokens", "higher"):
        # Broken prefixes cost a replay what they cost a server, so they cannot be why the server computes more.
        return not set(parts) - {"prefix-bound"}
    return bool(parts and first_with_gap(figures, "computed_tokens", "lower"))
