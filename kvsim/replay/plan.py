"""Everything about a replay that no policy can change, worked out once for all of them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.replay import _plan
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.sizes import UNLIMITED
from kvsim.trace._chains import grouped
from kvsim.trace.chains import Chains
from kvsim.trace.trace import Trace


@dataclass(frozen=True)
class Rules:
    """The options of docs/model.md that change what is hit, or what a miss costs."""

    hold: str = "trace"
    partial_block: str = "drop"
    attention_length: float = DEFAULT_ATTENTION_LENGTH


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
        return _plan.kept_lengths(self.chains, self.release_order, self.released_before, capacity, 0)[1]

    @cached_property
    def distinct_blocks(self) -> int:
        return int((self.chains.length - self.chains.reuse.seen_blocks).sum(dtype=np.int64))

    @cached_property
    def _most_in_flight(self) -> int:
        """An upper bound that ignores sharing, and spares most replays the exact count."""
        length = self.chains.length.astype(np.int64)
        released = np.concatenate([[0], np.cumsum(length[self.release_order])])
        return int((np.cumsum(length) - released[self.released_before]).max())

    @cached_property
    def _roomy_plan(self) -> ReplayPlan:
        return ReplayPlan(self.chains, self.chains)

    def plan(self, capacity: int) -> ReplayPlan:
        if capacity >= self._most_in_flight:
            return self._roomy_plan
        if capacity not in self._recent_plan:
            kept, _, _ = _plan.kept_lengths(self.chains, self.release_order, self.released_before, capacity, 0)
            fits = np.array_equal(kept, self.chains.length)
            self._recent_plan.clear()
            self._recent_plan[capacity] = self._roomy_plan if fits else ReplayPlan(self.chains, self.chains.cut(kept))
        return self._recent_plan[capacity]
