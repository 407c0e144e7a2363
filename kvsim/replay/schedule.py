"""Works out, once for all policies, everything about a replay that no policy can change."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.cache._cache import Cache, Hooks
from kvsim.models.layout import CacheLayout
from kvsim.replay import _schedule
from kvsim.replay._drive import Driver
from kvsim.replay._hybrid import ReplayCheckpoints
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.sizes import UNLIMITED
from kvsim.trace._chains import grouped
from kvsim.trace.answers import chains_with_answers, repeated_answer_ends
from kvsim.trace.chains import Chains
from kvsim.trace.trace import Trace


@dataclass(frozen=True)
class Rules:
    """The options of docs/replay.md that change what is hit, or what a miss costs."""

    hold: str = "trace"
    """How long a request pins its blocks: "trace" for its recorded duration, or "none"."""
    partial_block: str = "drop"
    """Whether to "drop" or "keep" a prompt's last, part-filled block."""
    output_reuse: bool = False
    """Whether each answer is cached too, so that its agent's next prompt can hit it."""
    attention_length: float = DEFAULT_ATTENTION_LENGTH
    """The position at which a token costs twice as much to compute as the first."""
    layout: CacheLayout | None = None
    """The layout of a hybrid model, which can resume only at checkpoints (docs/hybrid.md). None for other models."""
    retention_interval: int = 0
    """A hybrid model also keeps a checkpoint every so many tokens, unless this is 0."""

    @property
    def checkpoint_slots(self) -> int:
        """Return the slots that one checkpoint takes, or 0 if the model needs none."""
        return self.layout.checkpoint_slots if self.layout else 0

    @property
    def belady_is_a_bound(self) -> bool:
        """Return whether no policy can hit more than Belady's.

        With a hybrid model one can: a block is of use only with a checkpoint, and which checkpoints are made depends
        on what was evicted.
        """
        return self.layout is None


class Growth(NamedTuple):
    """How the radix tree grows. Nodes are numbered as they are created, so no number reveals a later request.

    It grows at each *step*: an arrival, or the caching of an answer.
    """

    origin: np.ndarray
    """By node: its parent, if it is a new child. If negative, the node is split off the upper end of node `-origin`."""
    end: np.ndarray
    """By node: the depth at which it ends."""
    nodes_after: np.ndarray
    """By step: how many nodes there are after it."""
    kept_node: np.ndarray
    """By step: the last node of the blocks that its request then keeps."""


class AnswerOrder(NamedTuple):
    """When answers are cached: at their request's release, or just before a prompt that holds them, if that is sooner.

    Until then, nothing shows how long an answer is.
    """

    awaited: np.ndarray
    """By request: the earlier one whose answer its prompt holds, or -1."""
    steps: np.ndarray
    """The arrivals and the answers in order. Of n requests, r stands for the arrival of r, and n + r for its answer."""


class Future(NamedTuple):
    """Who next uses each request's blocks, for offline policies.

    Request r has the entries `offsets[r]:offsets[r + 1]`. Entry i says that `request[i]` is the next to use its
    blocks from where the previous entry stops down to depth `stop[i]`.
    """

    offsets: np.ndarray
    request: np.ndarray
    stop: np.ndarray


class Fit(NamedTuple):
    """How each request fits in a cache beside the requests that are in flight when it arrives."""

    kept_blocks: np.ndarray
    """How many of its leading blocks there is room to pin, those of a cached answer included."""
    pinned_slots: np.ndarray
    """The slots that all requests in flight pin once it is admitted."""
    has_checkpoint_room: np.ndarray
    """Whether there is room for its checkpoint, under a hybrid model."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplayScript:
    """What each request keeps at some capacity, and how the tree therefore grows. No policy can change either."""

    chains: Chains
    """The requests' prompts."""
    kept: Chains
    """The prefix of each prompt that fits in the cache, and then of its answer if answers are cached."""
    answer_order: AnswerOrder | None
    """None unless answers are cached."""
    has_checkpoint_room: np.ndarray
    """By request: whether there is room for its checkpoint, under a hybrid model."""

    @cached_property
    def growth(self) -> Growth:
        """Return the nodes that each step adds to the tree."""
        chains = self.chains
        kept = self.kept
        if self.answer_order:
            kept_prompts = kept.cut(np.minimum(kept.length, chains.length))
            chains = chains.followed_by(kept).take(self.answer_order.steps)
            kept = kept_prompts.followed_by(kept).take(self.answer_order.steps)
        count = len(chains.lane)
        # The tree needs a node to end wherever a prompt does, and wherever a kept prefix does.
        all_chains = chains if kept is chains else chains.followed_by(kept)
        nodes = all_chains.nodes()
        chain_end = nodes.of_chain[:count]
        kept_end = nodes.of_chain[-count:]
        return Growth(*_schedule.growth_order(nodes.parent, nodes.depth, chain_end, kept_end))

    @cached_property
    def future(self) -> Future:
        """Return the next uses of each request's kept blocks."""
        reuse = self.kept.reuse
        by_earlier, offsets = grouped(reuse.earlier, len(self.kept.lane))
        return Future(offsets=offsets, request=reuse.request[by_earlier], stop=reuse.stop[by_earlier])

    @property
    def overflow(self) -> np.ndarray:
        """Return, by request, how many of its prompt's blocks do not fit beside the requests in flight."""
        overflow: np.ndarray = np.maximum(self.chains.length - self.kept.length, 0)
        return overflow


@dataclass(frozen=True, eq=False)
class Schedule:
    """A trace under one set of rules: its prompts as chains of blocks, and the order of arrivals and releases."""

    trace: Trace
    rules: Rules = Rules()
    _latest_script: dict[int, ReplayScript] = field(default_factory=dict, init=False, repr=False)
    """The script last asked for, by its capacity. Scripts are large, so only one is kept."""

    @cached_property
    def chains(self) -> Chains:
        """Return the prompts, with or without their part-filled blocks as the rules say."""
        if self.rules.output_reuse:
            return self.with_answers.cut(self.trace.whole_chains.length)
        return self.trace.chains if self.rules.partial_block == "keep" else self.trace.whole_chains

    @cached_property
    def with_answers(self) -> Chains:
        """Return all that each request puts in the cache: its prompt, and its answer if the rules say so."""
        return chains_with_answers(self.trace, self._repeated_answer_end) if self.rules.output_reuse else self.chains

    @cached_property
    def end(self) -> np.ndarray:
        """Return when each request is released, in microseconds."""
        return self.trace.end if self.rules.hold == "trace" else self.trace.arrival

    @cached_property
    def release_order(self) -> np.ndarray:
        """Return the requests in the order of their release."""
        return np.argsort(self.end, kind="stable").astype(np.int32)

    @cached_property
    def released_before(self) -> np.ndarray:
        """Return how many requests have been released before each arrival."""
        return _schedule.count_releases(self.trace.arrival, self.end, self.release_order)

    @cached_property
    def answer_order(self) -> AnswerOrder | None:
        """Return when each answer is cached, or None if answers are not."""
        if not self.rules.output_reuse:
            return None
        count = len(self.trace)
        requests = np.arange(count)
        awaited = np.where(self._repeated_answer_end > 0, self.trace.turns[0], -1).astype(np.int32)
        # Each answer comes before some arrival, and has a place among the others that do.
        place = np.argsort(self.release_order)
        next_arrival = np.searchsorted(self.released_before, place, side="right")
        overtakes = (awaited >= 0) & (requests < next_arrival[awaited])
        next_arrival[awaited[overtakes]] = requests[overtakes]
        place[awaited[overtakes]] = count
        steps = np.lexsort((np.append(np.full(count, count + 1), place), np.append(requests, next_arrival)))
        return AnswerOrder(awaited=awaited, steps=steps)

    def script(self, capacity: int) -> ReplayScript:
        """Return what each request keeps in a cache of this capacity."""
        if capacity >= self._most_pinned_bound:
            return self._script_without_overflow
        if capacity not in self._latest_script:
            fit = self._fit(capacity)
            self._latest_script.clear()
            if np.array_equal(fit.kept_blocks, self.with_answers.length) and fit.has_checkpoint_room.all():
                script = self._script_without_overflow
            else:
                script = self._script_of(self.with_answers.cut(fit.kept_blocks), fit.has_checkpoint_room)
            self._latest_script[capacity] = script
        return self._latest_script[capacity]

    def pinned_blocks(self, capacity: int = UNLIMITED) -> np.ndarray:
        """Return how many blocks the requests in flight pin just after each arrival."""
        return self._fit(capacity).pinned_slots

    @property
    def ceiling_blocks(self) -> np.ndarray:
        """Return how many blocks each request hits in an unlimited cache that never expires."""
        if not self.rules.layout:
            return self.with_answers.reuse.seen_blocks
        resumed_blocks, _ = self._unlimited_checkpoints
        return resumed_blocks

    @cached_property
    def distinct_blocks(self) -> int:
        """Return how many slots an unlimited cache holds at the end of the trace, checkpoints included."""
        blocks = int((self.with_answers.length - self.with_answers.reuse.seen_blocks).sum(dtype=np.int64))
        if not self.rules.layout:
            return blocks
        _, checkpoint_slots = self._unlimited_checkpoints
        return blocks + checkpoint_slots

    def _fit(self, capacity: int) -> Fit:
        """Return how each request fits in a cache of this capacity."""
        return Fit(*_schedule.Fitter(self, capacity).fit_requests())

    def _script_of(self, kept: Chains, has_checkpoint_room: np.ndarray) -> ReplayScript:
        return ReplayScript(
            chains=self.chains, kept=kept, answer_order=self.answer_order, has_checkpoint_room=has_checkpoint_room
        )

    @cached_property
    def _repeated_answer_end(self) -> np.ndarray:
        return repeated_answer_ends(self.trace, self.trace.whole_chains)

    @cached_property
    def _unlimited_checkpoints(self) -> tuple[np.ndarray, int]:
        """Return where each request resumes in an unlimited cache, and the slots that all its checkpoints take."""
        script = self._script_without_overflow
        cache = Cache(UNLIMITED, Hooks(), seed=0, ttl=math.inf, lanes=None)
        checkpoints = ReplayCheckpoints(cache, self, script, ideal_resume=None)
        Driver(cache, self, script, offline=False).run(len(self.trace), advance=lambda count: None)
        cache.forget_hooks()
        return checkpoints.resumed_blocks(), int(checkpoints.resident_slots()[-1])

    @cached_property
    def _most_pinned_bound(self) -> int:
        """Return a bound on the slots pinned at once. It ignores sharing, and spares most replays the exact count."""
        slots = self.with_answers.length.astype(np.int64) + self.rules.checkpoint_slots
        released_slots = np.concatenate([[0], np.cumsum(slots[self.release_order])])
        return int((np.cumsum(slots) - released_slots[self.released_before]).max())

    @cached_property
    def _script_without_overflow(self) -> ReplayScript:
        """Return the script that all capacities share at which every request fits whole."""
        return self._script_of(self.with_answers, has_checkpoint_room=np.ones(len(self.trace), np.uint8))
