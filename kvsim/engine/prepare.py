"""Decides whether a policy runs compiled, and checks the compiled code against Python first."""

from dataclasses import replace

import numpy as np

from kvsim.engine.loader import Recipe, overridden_hooks
from kvsim.engine.plan import Schedule
from kvsim.engine.replay import replay
from kvsim.errors import PolicyError

CROSS_CHECK_REQUESTS = 1000
AUTOMATIC_CROSS_CHECK_REQUESTS = 250


def prepare(recipe: Recipe, schedule: Schedule, requests: int, compile: bool | None = None) -> Recipe:
    """The recipe to use for a job that replays `requests` in all. `compile=None` leaves it to the policy."""
    policy = recipe.make()
    if compile is False:
        return replace(recipe, compiled=None) if recipe.compiled else recipe
    if recipe.compiled or not overridden_hooks(policy) or not (compile or requests > policy.compile_above):
        return recipe
    from kvsim.engine.compiler import compile_policy

    try:
        compiled = replace(recipe, compiled=compile_policy(policy))
    except PolicyError as error:
        if not compile:
            return recipe
        # A plain bug deserves Python's message, not numba's.
        replay(schedule, recipe, _pressing_capacity(schedule, CROSS_CHECK_REQUESTS), requests=CROSS_CHECK_REQUESTS)
        raise PolicyError(f"policy {recipe.name} cannot be compiled, so run it without --compile: {error}") from None
    _cross_check(schedule, recipe, compiled, CROSS_CHECK_REQUESTS if compile else AUTOMATIC_CROSS_CHECK_REQUESTS)
    return compiled


def _pressing_capacity(schedule: Schedule, requests: int) -> int:
    """A size at which even the start of the trace evicts; at the job's own, the check might test nothing."""
    chains = schedule.chains.take(slice(requests))
    return max(int((chains.length - chains.reuse.seen_blocks).sum()) // 3, 1)


def _cross_check(schedule: Schedule, plain: Recipe, compiled: Recipe, requests: int) -> None:
    start = Schedule(schedule.trace.head(requests), schedule.rules)
    capacity = _pressing_capacity(start, requests)
    expected, found = (replay(start, recipe, capacity, record=True).departures for recipe in (plain, compiled))
    count = min(len(expected), len(found))
    differs = np.zeros(count, bool)
    for column in ("request", "last_user", "start", "stop"):
        differs |= expected[column][:count] != found[column][:count]
    if differs.any():
        raise PolicyError(
            f"policy {plain.name} evicts other blocks compiled than in Python, first at request "
            f"{expected['request'][np.argmax(differs)]} with {capacity:,} blocks. Integers that pass 64 bits are "
            "the usual cause. Run it without --compile"
        )
