"""Everything about a replay that no policy can change, worked out once for all of them."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.cache._cache import Cache, Hooks
from kvsim.models.layout import CacheLayout
from kvsim.replay import _plan
from kvsim.replay._drive import Driver
from kvsim.replay._hybrid import ReplayCheckpoints
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.sizes import UNLIMITED
from kvsim.trace._chains import grouped
from kvsim.trace.chains import Chains
from kvsim.trace.trace import Trace


@dataclass(frozen=True)
class Rules:
    """The options of docs/replay.md that change what is hit, or what a miss costs."""

    hold: str = "trace"
    partial_block: str = "drop"
    attention_length: float = DEFAULT_ATTENTION_LENGTH
    layout: CacheLayout | None = None
    """Only of a hybrid model, which resumes at checkpoints: docs/hybrid.md."""
    retention_interval: int = 0

    @property
    def checkpoint_slots(self) -> int:
        return self.layout.checkpoint_slots if self.layout else 0

    @property
    def belady_is_a_bound(self) -> bool:
        """What a hybrid's block is worth depends on a checkpoint, and which are made depends on what was evicted."""
        return self.layout is None


class Growth(NamedTuple):
    """The tree's runs, numbered as arrivals create them, so that none reveals a later request.

    Run n ends at depth `run_end[n]`. It is new content under run `origin[n]`, or, where that is negative,
    the upper part of run `-origin[n]`, which keeps its number.
    """

    origin: np.ndarray
    run_end: np.ndarray
    runs_after: np.ndarray
    kept_run: np.ndarray


class Future(NamedTuple):
    """For request r, `offsets[r]:offsets[r + 1]` lists who next uses its blocks, down to which depth."""

    offsets: np.ndarray
    request: np.ndarray
    stop: np.ndarray


@dataclass(frozen=True, eq=False)
class ReplayPlan:
    """What each request keeps, at one capacity or at any that nothing overflows."""

    chains: Chains
    kept: Chains
    reserves: np.ndarray
    """Whether it has room for a hybrid model's checkpoint."""

    @cached_property
    def growth(self) -> Growth:
        count = len(self.chains.lane)
        nodes = (self.chains if self.kept is self.chains else self.chains.followed_by(self.kept)).nodes()
        return Growth(*_plan.grow(nodes.parent, nodes.depth, nodes.of_chain[:count], nodes.of_chain[-count:]))

    @cached_property
    def future(self) -> Future:
        reuse = self.kept.reuse
        by_earlier, offsets = grouped(reuse.earlier, len(self.kept.lane))
        return Future(offsets, reuse.request[by_earlier], reuse.stop[by_earlier])

    @property
    def overflow(self) -> np.ndarray:
        return self.chains.length - self.kept.length


@dataclass(frozen=True, eq=False)
class Schedule:
    """A trace under one set of rules: its chains, and the order of arrivals and releases."""

    trace: Trace
    rules: Rules = Rules()
    _recent_plan: dict[int, ReplayPlan] = field(default_factory=dict, init=False, repr=False)

    @property
    def chains(self) -> Chains:
        return self.trace.chains if self.rules.partial_block == "keep" else self.trace.whole_chains

    @cached_property
    def end(self) -> np.ndarray:
        return self.trace.end if self.rules.hold == "trace" else self.trace.arrival

    @cached_property
    def release_order(self) -> np.ndarray:
        return np.argsort(self.end, kind="stable").astype(np.int32)

    @cached_property
    def released_before(self) -> np.ndarray:
        return _plan.count_releases(self.trace.arrival, self.end, self.release_order)

    def pinned_blocks(self, capacity: int = UNLIMITED) -> np.ndarray:
        """Blocks that the requests in flight hold just after each arrival."""
        return self._fit(capacity)[1]

    def _fit(self, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        checkpoint = self.rules.checkpoint_slots
        return _plan.kept_lengths(self.chains, self.release_order, self.released_before, capacity, checkpoint)

    @property
    def ceiling_blocks(self) -> np.ndarray:
        """What each request hits in an unlimited cache that never expires."""
        return self._unlimited_checkpoints[0] if self.rules.layout else self.chains.reuse.seen_blocks

    @cached_property
    def distinct_blocks(self) -> int:
        """The room that such a cache comes to take."""
        checkpoints = self._unlimited_checkpoints[1] if self.rules.layout else 0
        return int((self.chains.length - self.chains.reuse.seen_blocks).sum(dtype=np.int64)) + checkpoints

    @cached_property
    def _unlimited_checkpoints(self) -> tuple[np.ndarray, int]:
        """Where each request resumes, and the slots of all checkpoints."""
        cache = Cache(UNLIMITED, Hooks(), 0, math.inf, None)
        checkpoints = ReplayCheckpoints(cache, self, self._roomy_plan, None)
        Driver(cache, self, self._roomy_plan, False).run(len(self.trace), lambda requests: None)
        cache.forget_hooks()
        return checkpoints.resumed_blocks(), int(checkpoints.resident_slots()[-1])

    @cached_property
    def _most_in_flight(self) -> int:
        """An upper bound that ignores sharing, and spares most replays the exact count."""
        length = self.chains.length.astype(np.int64) + self.rules.checkpoint_slots
        released = np.concatenate([[0], np.cumsum(length[self.release_order])])
        return int((np.cumsum(length) - released[self.released_before]).max())

    @cached_property
    def _roomy_plan(self) -> ReplayPlan:
        return ReplayPlan(self.chains, self.chains, np.ones(len(self.trace), np.uint8))

    def plan(self, capacity: int) -> ReplayPlan:
        if capacity >= self._most_in_flight:
            return self._roomy_plan
        if capacity not in self._recent_plan:
            kept, _, reserves = self._fit(capacity)
            fits = np.array_equal(kept, self.chains.length) and reserves.all()
            self._recent_plan.clear()
            plan = self._roomy_plan if fits else ReplayPlan(self.chains, self.chains.cut(kept), reserves)
            self._recent_plan[capacity] = plan
        return self._recent_plan[capacity]
