"""Decides which single change to recommend for a service. The report and the JSON both show this choice."""

from collections.abc import Sequence

from kvsim.diagnosis.service.gains import WORTHWHILE, LeverGain

# A lever that serves no more requests is still recommended if it brings p90 TTFT under this share of today's.
_WORTHWHILE_TTFT_RATIO = 0.75


def recommend(levers: Sequence[LeverGain], p90_ttft_today: float | None) -> LeverGain | None:
    """Return the lever to recommend, or None if no lever clearly helps. `levers` has the best first.

    It must need no more GPUs, exist in real engines, and make nothing worse. The first such lever that clearly
    serves more requests is chosen; failing that, the one that cuts TTFT most.
    """
    eligible = [lever for lever in levers if not (lever.extra_replicas or lever.kvsim_only or lever.worsens)]
    for lever in eligible:
        if serves_more(lever):
            return lever
    ttft_to_beat = _WORTHWHILE_TTFT_RATIO * (p90_ttft_today or 0)
    quicker = [
        lever
        for lever in eligible
        if lever.p90_ttft_seconds and lever.p90_ttft_seconds < ttft_to_beat and lever.gain > -WORTHWHILE
    ]
    return min(quicker, key=lambda lever: lever.p90_ttft_seconds or 0, default=None)


def serves_more(lever: LeverGain) -> bool:
    """Return whether the gain in throughput is large enough to matter, and too large to be chance."""
    return lever.gain >= WORTHWHILE and lever.gain_low > 0
