"""When requests come: at recorded times, in a closed loop, or from a steady number of agents."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from kvsim.trace.trace import SECOND

DEFAULT_MAX_GAP = 300.0
_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class Load:
    """With `agents`, measures cover `duration` seconds after `warmup`.

    Agents that are kept waiting get through few sessions. So both times may be doubled until `least_requests`
    arrive in the measured time, which gives just what the doubled times would have given from the start.
    """

    closed: bool = False
    speedup: float = 1.0
    max_gap: float | None = None
    agents: int | None = None
    duration: float = 0.0
    warmup: float = 0.0
    least_requests: int = 0
    warmup_grows: bool = True
    arrivals: np.ndarray | None = field(default=None, compare=False)
    """In place of the trace's, for the requests of a closed loop that wait for no other. None comes from `NEVER` on."""
    repeats_sessions: bool = True
    """Whether agents draw sessions with replacement. If not, a seat stays empty once every session has been taken."""

    NEVER: ClassVar[int] = 2**62

    @property
    def measured_us(self) -> tuple[int, int]:
        return round(self.warmup * SECOND), round((self.warmup + self.duration) * SECOND)

    def ending_at(self, end_us: int) -> "Load":
        """Return this load with its warm-up and its measured time scaled alike, so that it ends at `end_us`."""
        scale = end_us / self.measured_us[1]
        return replace(self, duration=self.duration * scale, warmup=self.warmup * scale, least_requests=0)

    def attempts(self) -> list["Load"]:
        factors = [2**doubling for doubling in range(_MOST_DOUBLINGS + 1 if self.least_requests else 1)]
        return [
            replace(self, duration=self.duration * factor, warmup=self.warmup * (factor if self.warmup_grows else 1))
            for factor in factors
        ]
