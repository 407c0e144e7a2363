"""Learns when blocks come back, and evicts those that promise the fewest hits for the time they are held.

Source: kvsim's own. The ranking is a Gittins index on a learned hazard of reuse.

Rule: a released request's blocks form two parts, those that were seen before and, unless they are few, those that
were new; both count as abandoned once its agent has moved on without them. For each of these three states and each
log-spaced idle age, `_hazard_model.py` gives the hazard of reuse, from the request's hint and from the features in
`_signals.py`. It is taught each time a part outlives an age bin, on the share of it that was reused there, cached
or not. Blocks that are still idle thus count as censored. A leaf's priority is its best case of expected hits over
expected seconds held, and is renewed as it ages. Before any evidence that falls with age, which is LRU. At ages
where almost nothing comes back, only a sample of the requests is learned from and renewed.

Memory is fixed, at about 18 MB: the model, and a record for each of the last `memory` requests. Older leaves go first.
It learns how far to trust hints, starting from not at all, so they may be biased, missing, zero or infinite.

`without=stop+hints` switches signals off. They are `stop` (stop reason, request type and tool calls), `gaps` (the
agent's recent ones), `abandoned`, `output` (length and duration), `size` (of the prompt and its new part), `seen` (how
often these blocks were), `tools` and `hints`. docs/study.md has results.

To run it, an engine needs each request's stop reason, output length, end and agent; the block hashes of recent
requests, even evicted ones, at 8 bytes a block; and a heap of leaves, each re-ranked three times for each fourfold of
its age.
"""

import numpy as np

from kvsim import Leaf, Policy, Request
from kvsim.policies._hazard_model import (
    ABANDONED,
    BINS,
    BINS_PER_KNOT,
    EDGES,
    NEW,
    NO_HINT,
    SEEN,
    Case,
    HazardModel,
    hint_step,
)
from kvsim.policies._records import record_type
from kvsim.policies._signals import Features, Signals

FORGOTTEN = -1.0
LEAST_NEW_SHARE = 0.25
# The agents that have weights of their own at one time.
SEATS = 512
# Most requests are never continued, and following each of them through every bin would be most of the work.
QUIET_REUSE_RATE, QUIET_SAMPLE = 0.001, 16

# What is remembered of a request. Its blocks are counted from the root.
RECORD = record_type(
    [
        ("worth", float, 2),  # of its SEEN and NEW parts; 0 until that is worked out
        ("seen", np.int32),  # blocks that earlier requests had used
        ("new_from", np.int32),
        ("kept", np.int32),
        ("taken", np.int32),  # blocks that later requests have used
        ("taken_before", np.int32),  # the same, when its present age began
        ("times_seen", np.int32),
        ("age", np.int32),
        ("leaf", np.int32),  # the last one that was ranked as its own
        ("checkpoints_from", np.int64),  # its places in the ring of checkpoints' leaves
        ("checkpoints", np.int32),
        ("hint", np.int16),
        ("features", np.int16),  # how many of `levels` are filled
        ("levels", np.uint16, len(Features._fields)),
        ("left", np.bool_),  # its agent has moved on
        ("left_before", np.bool_),
    ]
)


class Adaptive(Policy):
    compile_above = 5_000

    def __init__(self, memory: int = 1 << 17, without: str = "") -> None:
        if memory < 1:
            raise ValueError("memory must be above 0")
        dropped = set(str(without).split("+")) - {""}
        self.sees_abandonment, self.sees_hints = "abandoned" not in dropped, "hints" not in dropped
        self.memory = int(memory)
        self.signals = Signals(self.memory // 8 + 1, min(self.memory // 8 + 1, SEATS), dropped)
        self.model = HazardModel(self.signals.priors())

        # Rings. Their length is a power of two, since a remainder would be the slowest step of all.
        slots = 1 << (self.memory - 1).bit_length()
        self.mask, self.newest, self.releases = slots - 1, -1, 0
        self.records, self.blank = np.empty(slots, RECORD), np.zeros(1, RECORD)
        self.release_order, self.release_time = np.empty(slots, np.int64), np.empty(slots)
        self.checkpoint_leaves, self.checkpoints_seen = np.empty(slots, np.int64), 0
        self.next_to_age, self.outlived, self.came_back = np.zeros(BINS, np.int64), np.zeros(BINS), np.ones(BINS)

    # Ranking

    def priority(self, leaf: Leaf) -> float:
        request = leaf.last.index
        if not self.remembers(request):
            return FORGOTTEN
        record, depth = self.records[request & self.mask], leaf.depth
        record.leaf, part = leaf.id, NEW if depth > record.new_from else SEEN
        if record.worth[part] == 0:
            # The next turn has pinned the checkpoint that it wanted, so it has passed over any other.
            state = ABANDONED if record.left and (depth > record.taken or leaf.is_checkpoint) else part
            record.worth[part] = self.best_case(self.case(record, state), record.age)
        return record.worth[part]

    def best_case(self, case: Case, first: int) -> float:
        """The most hits a second that holding a block can yield, over all ages at which to give up on it."""
        best, hits, held, waiting = 0.0, 0.0, 0.0, 1.0
        below, above = 0.0, self.model.effect(case, first // BINS_PER_KNOT)
        for age in range(first, BINS):
            if age == first or age % BINS_PER_KNOT == 0:
                below, above = above, self.model.effect(case, age // BINS_PER_KNOT + 1)
            hazard, width = self.model.hazard(case, age, below, above), EDGES[age + 1] - EDGES[age]
            hits += waiting * hazard
            held += waiting * (1 - hazard / 2) * width
            waiting *= 1 - hazard
            best = max(best, hits / held)
            # Later bins are so much wider that only a near-certain hit in the next could raise the rate, by little.
            if best * width > 0.8:
                break
        return best

    def rerank(self, request: int) -> None:
        record = self.records[request & self.mask]
        record.worth[SEEN] = record.worth[NEW] = 0
        last, record.leaf = record.leaf, 0
        for at in range(record.checkpoints_from, record.checkpoints_from + record.checkpoints):
            self.renew(self.checkpoint_leaves[at & self.mask], request)
        if last:
            self.renew(last, request)

    def renew(self, number: int, request: int) -> None:
        leaf = self.cache.leaf(number)
        if leaf.evictable and leaf.last.index == request:
            leaf.place(0, self.priority(leaf))

    # Keeping the records

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        record = self.remember(request.index)
        record.seen, record.times_seen = stop, 1
        if self.remembers(earlier.index):
            other = self.records[earlier.index & self.mask]
            other.taken = stop
            if stop <= other.seen:
                record.times_seen += other.times_seen

    def on_arrival(self, request: Request) -> None:
        returns = self.signals.note_arrival(request, self.remember(request.index).seen, self.model)
        if returns and self.sees_abandonment:
            previous = request.previous.index
            if self.remembers(previous):
                self.records[previous & self.mask].left = True
                self.rerank(previous)

    def on_release(self, request: Request) -> None:
        if not self.remembers(request.index):
            return
        record, kept = self.records[request.index & self.mask], request.kept_blocks
        record.kept, record.new_from = kept, kept if kept - record.seen < LEAST_NEW_SHARE * kept else record.seen
        record.taken_before, record.left_before = record.taken, record.left
        seen_tokens = self.cache.block_size * int(record.seen)
        record.features = self.signals.describe(request, seen_tokens, record.times_seen, record.levels)
        record.hint = hint_step(request.hint) if self.sees_hints else NO_HINT
        slot, self.releases = self.releases & self.mask, self.releases + 1
        self.release_order[slot], self.release_time[slot] = request.index, request.end

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        """A hybrid model's request leaves several leaves, and each must age with it."""
        if blocks > 0 and leaf.is_checkpoint and self.remembers(leaf.last.index):
            record, slot = self.records[leaf.last.index & self.mask], self.checkpoints_seen & self.mask
            if self.checkpoints_seen > self.mask:
                oldest = self.cache.leaf(self.checkpoint_leaves[slot])
                # Its number may be in use again, by one that is newer.
                if oldest.evictable and oldest.tag == self.checkpoints_seen - self.mask - 1:
                    oldest.place(0, FORGOTTEN)
            record.checkpoints_from = record.checkpoints_from if record.checkpoints else self.checkpoints_seen
            record.checkpoints += 1
            self.checkpoint_leaves[slot], leaf.tag = leaf.id, self.checkpoints_seen
            self.checkpoints_seen += 1

    def remembers(self, request: int) -> bool:
        return request > self.newest - self.memory

    def remember(self, request: int) -> np.record:
        if request > self.newest:
            self.grow_older()
            self.newest = request
            if request >= self.memory:
                self.rerank(request - self.memory)
            self.records[request & self.mask] = self.blank[0]
        return self.records[request & self.mask]

    # Teaching the model

    def case(self, record: np.record, state: int) -> Case:
        features = self.signals.abandoned_features if state == ABANDONED else int(record.features)
        return Case(state, record.levels[:features], NO_HINT if state == ABANDONED else int(record.hint))

    def grow_older(self) -> None:
        """Close each age for the releases that have outlived it, which they do in the order of their release."""
        now, mask, releases, times = self.cache.now, self.mask, self.releases, self.release_time
        for age in range(BINS):
            at = max(self.next_to_age[age], releases - self.memory)
            while at < releases and times[at & mask] + EDGES[age + 1] <= now:
                request, at = self.release_order[at & mask], at + 1
                record = self.records[request & mask]
                if (record.taken_before < record.kept or record.leaf) and self.remembers(request):
                    self.outlive(request, record, age)
            self.next_to_age[age] = at

    def outlive(self, request: int, record: np.record, age: int) -> None:
        before, taken = record.taken_before, record.taken
        heeded = self.came_back[age] > QUIET_REUSE_RATE * self.outlived[age] or (request + age) % QUIET_SAMPLE == 0
        self.outlived[age] += 1
        self.came_back[age] += taken > before
        if heeded and record.left_before:
            self.teach(record, ABANDONED, age, before, record.kept)
        elif heeded:
            self.teach(record, SEEN, age, before, record.new_from)
            self.teach(record, NEW, age, max(before, record.new_from), record.kept)
        record.taken_before, record.left_before, record.age = taken, record.left, min(age + 1, BINS - 1)
        if heeded:
            self.rerank(request)

    def teach(self, record: np.record, state: int, age: int, start: int, stop: int) -> None:
        """Blocks `start:stop` were still waiting when the age began."""
        if start < stop:
            self.model.learn(self.case(record, state), age, max(min(record.taken, stop) - start, 0) / (stop - start))
