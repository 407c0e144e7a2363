"""Describes when requests come: at their recorded times, in a closed loop, or from a steady number of agents."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from kvsim.trace.trace import SECOND

DEFAULT_MAX_GAP = 300.0
_MAX_DOUBLINGS = 5


@dataclass(frozen=True)
class Load:
    """How a workload is sent to the engine. Times are in seconds, unless a name says otherwise."""

    closed: bool = False
    """Whether a request waits for the answers that came before it on record, rather than for its recorded time."""
    speedup: float = 1.0
    """What the recorded times are divided by."""
    max_gap: float | None = None
    """The longest pause before a request, in a closed loop."""
    agents: int | None = None
    """How many sessions are under way at all times. Each has a *seat*, which takes the next session when it ends."""
    duration: float = 0.0
    """With `agents`: how long is measured, after the warm-up."""
    warmup: float = 0.0
    least_requests: int = 0
    """The duration is doubled until this many arrive in it, since agents that are kept waiting send few requests.

    The result is exactly what the doubled duration would have given from the start.
    """
    warmup_grows: bool = True
    """Whether the warm-up is doubled along with the duration."""
    arrivals: np.ndarray | None = field(default=None, compare=False)
    """By request, microseconds that replace the recorded arrivals. A request at `NEVER` or later does not come.

    In a closed loop, they matter only to the requests that wait for no other.
    """
    repeats_sessions: bool = True
    """Whether agents draw sessions with replacement. If not, a seat stays empty once every session has been taken."""

    NEVER: ClassVar[int] = 2**62

    @property
    def measured_us(self) -> tuple[int, int]:
        """Return the start and the end of the measured period."""
        return round(self.warmup * SECOND), round((self.warmup + self.duration) * SECOND)

    def ending_at(self, end_us: int) -> "Load":
        """Return this load with its warm-up and its measured time scaled alike, so that it ends at `end_us`."""
        scale = end_us / self.measured_us[1]
        return replace(self, duration=self.duration * scale, warmup=self.warmup * scale, least_requests=0)

    def attempts(self) -> list["Load"]:
        """Return this load, followed by the ever longer ones to try while too few requests arrive."""
        attempts = [self]
        if self.least_requests:
            for _ in range(_MAX_DOUBLINGS):
                last = attempts[-1]
                warmup = 2 * last.warmup if self.warmup_grows else last.warmup
                attempts.append(replace(last, duration=2 * last.duration, warmup=warmup))
        return attempts
