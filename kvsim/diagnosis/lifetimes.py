"""Replays in which idle blocks expire, after one TTL or after the lifetime that the log gives each request."""

import math
from typing import Final, Literal

import numpy as np

from kvsim.policy.loader import PolicyFactory
from kvsim.policy.views import Request
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import Replay, replay
from kvsim.replay.schedule import Schedule
from kvsim.trace.trace import SECOND, Trace

LOGGED: Final = "logged"
# A number of seconds, which may be infinite, or LOGGED for each request's own lifetime.
Ttl = float | Literal["logged"]


def lifetimes_in_use(trace: Trace, ttl: Ttl) -> list[float]:
    """Return the distinct lifetimes in seconds, from the shortest to the longest."""
    return np.unique(trace.lifetime[trace.lifetime > 0]).tolist() if ttl == LOGGED else [ttl]


def idle_seconds(trace: Trace, ttl: Ttl) -> np.ndarray:
    """Return how long each request's blocks stay cached after the request ends."""
    if ttl != LOGGED:
        return np.full(len(trace), ttl, float)
    # A provider counts a lifetime from the request's arrival.
    remaining = np.maximum(trace.lifetime - (trace.end - trace.arrival) / SECOND, 0)
    return np.where(trace.lifetime > 0, remaining, math.inf)


def replay_expiring(
    schedule: Schedule, factory: PolicyFactory, capacity: int, ttl: Ttl, seed: int = 0, record: bool = False
) -> Replay:
    """Replay a policy in a cache whose idle blocks expire. The policy must not set lifetimes of its own."""
    if ttl != LOGGED:
        return replay(schedule, factory, capacity, seed=seed, ttl=ttl, record=record)

    class Expiring(type(factory.make())):  # type: ignore[misc]
        """The given policy, with the lifetimes of the log."""

        def lifetime(self, request: Request) -> float:
            return self.logged_seconds[request.index]

    policy = Expiring(**factory.settings)
    policy.logged_seconds = idle_seconds(schedule.trace, ttl)
    expiring = prepare(PolicyFactory(factory.name, policy), schedule, len(schedule.trace))
    return replay(schedule, expiring, capacity, seed=seed, record=record)
