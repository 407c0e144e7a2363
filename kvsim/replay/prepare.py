"""Makes a policy ready for replays, by compiling it if that is asked for or pays."""

from functools import cache

import numpy as np

from kvsim.policy.loader import PolicyFactory
from kvsim.policy.prepare import compiled_if_it_pays, pressing_capacity
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule


def prepare(factory: PolicyFactory, schedule: Schedule, requests: int, compile: bool | None = None) -> PolicyFactory:
    """Return the factory to use for replays of `requests` requests in all. See `compiled_if_it_pays`."""

    @cache
    def first_requests(count: int) -> Schedule:
        return Schedule(schedule.trace.head(count), schedule.rules)

    def departures(candidate: PolicyFactory, count: int) -> np.ndarray:
        head = first_requests(count)
        records = replay(head, candidate, pressing_capacity(head.chains), record=True).departures
        return np.column_stack([records[column] for column in ("request", "last_user", "start", "stop")])

    # A policy ranks each hybrid block of a checkpoint on its own, so compiling pays sooner with a hybrid model.
    leaves_per_request = 1
    if schedule.rules.layout:
        leaves_per_request += schedule.rules.layout.checkpoint_blocks
    return compiled_if_it_pays(factory, requests * leaves_per_request, compile, departures)
