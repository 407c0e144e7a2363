"""Replays one policy at one capacity."""

import math
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace

import numpy as np

from kvsim.engine._cache import Cache, Hook, Hooks, drive
from kvsim.engine._hooks import PolicyHooks, PythonHooks
from kvsim.engine._window import Window, cache_view
from kvsim.engine.failure import HookFailure
from kvsim.engine.loader import Recipe, overridden_hooks
from kvsim.engine.plan import Schedule
from kvsim.engine.policy import Policy
from kvsim.engine.views import CacheView, Leaf, Request
from kvsim.errors import PolicyError
from kvsim.progress import progress


@dataclass(frozen=True)
class Replay:
    """By request, the blocks hit and those missed because they had expired.

    `departures` has a record for each stretch of blocks that left the cache, if records were asked for.
    """

    hit_blocks: np.ndarray
    expired_blocks: np.ndarray
    seconds: float
    prepare_seconds: float
    references_left: int
    departures: np.ndarray


def replay(
    schedule: Schedule,
    recipe: Recipe,
    capacity: int,
    *,
    seed: int = 0,
    ttl: float = math.inf,
    record: bool = False,
    watch: tuple[int, int] = (-1, 0),
    requests: int | None = None,
) -> Replay:
    """Replay the trace, or its first `requests`.

    `ttl` expires idle blocks under any policy. `watch` names an arrival and a depth whose eviction is to be
    ranked in the records.
    """
    started = time.perf_counter()
    plan = schedule.plan(capacity)

    def attempt(recipe: Recipe) -> Replay:
        with _isolated(seed) if recipe.runs_python else nullcontext():
            policy = recipe.make()
            hooks = _hooks(policy, recipe)
            cache = Cache(schedule, plan, capacity, hooks, bool(policy.offline), seed, ttl)
            if isinstance(hooks, PolicyHooks):
                hooks.window = Window(cache, schedule)
                object.__setattr__(policy, "cache", cache_view(CacheView, hooks.window))
            if record:
                cache.keep_records(*watch)
            order = schedule.release_order, schedule.released_before[:requests]
            prepared = time.perf_counter()
            try:
                with progress(f"replaying {recipe.name}", len(order[1])) as advance:
                    drive(cache, *order, advance)
                seconds = time.perf_counter() - prepared
            except (Exception, SystemExit) as error:
                if not isinstance(hooks, PolicyHooks):
                    raise
                raise HookFailure(error, policy, Hook(hooks.running).name.lower(), cache.current) from None
            finally:
                if isinstance(hooks, PolicyHooks):
                    # The cache and its hooks refer to each other, and may hold hundreds of megabytes.
                    cache.forget_hooks()
        return Replay(
            cache.hit_blocks(),
            cache.expired_blocks(),
            seconds,
            prepared - started,
            cache.references(),
            cache.departures() if record else np.empty(0),
        )

    try:
        return attempt(recipe)
    except HookFailure as failure:
        # Compiled code has no traceback, and a bad answer has none anywhere. A second run finds the line.
        located = failure.located(lambda: attempt(replace(recipe, compiled=None)), bool(recipe.compiled))
        raise PolicyError(f"policy {recipe.name} {located}") from failure.error


def _hooks(policy: Policy, recipe: Recipe) -> Hooks:
    overridden = sum(1 << hook for hook in overridden_hooks(policy))
    if not overridden:
        return Hooks()
    if recipe.compiled:
        native: Hooks = recipe.compiled.bind(policy, overridden)
        return native
    return PythonHooks(overridden, [getattr(policy, hook.name.lower()) for hook in Hook], Leaf, Request)


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Seed the global generators that a policy may use, and keep its prints out of kvsim's own output."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
