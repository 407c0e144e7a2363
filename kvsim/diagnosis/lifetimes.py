"""How long an idle block may stay: one TTL for all, or the lifetime that the log gives each request."""

import math
from typing import Final, Literal

import numpy as np

from kvsim.policy.loader import PolicyFactory
from kvsim.policy.views import Request
from kvsim.replay.plan import Schedule
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import Replay, replay
from kvsim.trace.trace import SECOND, Trace

LOGGED: Final = "logged"
Ttl = float | Literal["logged"]


def lifetimes_in_use(trace: Trace, ttl: Ttl) -> list[float]:
    """In rising order."""
    return np.unique(trace.lifetime[trace.lifetime > 0]).tolist() if ttl == LOGGED else [ttl]


def idle_seconds(trace: Trace, ttl: Ttl) -> np.ndarray:
    """How long each request's blocks outlast its end. A provider's clock starts at the arrival."""
    if ttl != LOGGED:
        return np.full(len(trace), ttl, float)
    left = np.maximum(trace.lifetime - (trace.end - trace.arrival) / SECOND, 0)
    return np.where(trace.lifetime > 0, left, math.inf)


def replay_expiring(
    schedule: Schedule, factory: PolicyFactory, capacity: int, ttl: Ttl, seed: int = 0, record: bool = False
) -> Replay:
    """Any policy that has no lifetimes of its own, with these."""
    if ttl != LOGGED:
        return replay(schedule, factory, capacity, seed=seed, ttl=ttl, record=record)

    class Expiring(type(factory.make())):  # type: ignore[misc]
        def lifetime(self, request: Request) -> float:
            return self.logged_seconds[request.index]

    policy = Expiring(**factory.settings)
    policy.logged_seconds = idle_seconds(schedule.trace, ttl)
    expiring = prepare(PolicyFactory(factory.name, policy), schedule, len(schedule.trace))
    return replay(schedule, expiring, capacity, seed=seed, record=record)
