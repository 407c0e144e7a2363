"""Makes a policy ready for replays. Compiled, it must evict what it evicts in Python."""

from functools import cache

import numpy as np

from kvsim.policy.loader import PolicyFactory
from kvsim.policy.prepare import compiled_if_it_pays, pressing_capacity
from kvsim.replay.plan import Schedule
from kvsim.replay.replay import replay


def prepare(factory: PolicyFactory, schedule: Schedule, requests: int, compile: bool | None = None) -> PolicyFactory:
    start = cache(lambda count: Schedule(schedule.trace.head(count), schedule.rules))

    def departures(factory: PolicyFactory, count: int) -> np.ndarray:
        found = replay(start(count), factory, pressing_capacity(start(count).chains), record=True).departures
        return np.column_stack([found[column] for column in ("request", "last_user", "start", "stop")])

    # A policy ranks each side block of a checkpoint on its own.
    leaves = 1 + (schedule.rules.layout.checkpoint_blocks if schedule.rules.layout else 0)
    return compiled_if_it_pays(factory, requests * leaves, compile, departures)
