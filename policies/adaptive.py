"""Learn when blocks come back, and evict those that promise the fewest hits for the time that they would be held.

Source: kvsim's own. The ranking is a Gittins index (Gittins, 1979) on a learned hazard of reuse. docs/study.md has
the results.

What it learns. A released request's blocks form two parts: those that earlier requests had used, and those that were
new, unless there are few of these. Both parts count as abandoned once the agent's next request arrives without them.
For each of these three states, and each bin of idle age, `_hazard_model.py` predicts the probability of reuse from the
request's hint and from the features in `_signals.py`. Each time that a part outlives an age bin, the model is taught
what share of the part was reused in that bin, whether or not it was still cached. So blocks that never come back teach
it too. At ages where almost nothing comes back, only a sample of the requests is learned from and ranked again.

How it ranks. A leaf's priority is its expected hits divided by its expected seconds held, for the best age at which to
give up on it. The priority is worked out again as the leaf ages. Before anything has been learned it falls with age,
which is LRU. Hints start out untrusted, so they may be biased, missing, zero or infinite.

In an engine. A request waits in the queue before the cache sees it. That wait says nothing about the agent, so the
model learns the time until a request *joins* the queue, and the usual wait is added to the seconds held. A leaf that a
waiting request needs is sure of its hit, after a time that follows from that request's place. Time in the queue is
divided by `leaf.cost`: the longer the queue, the more it matters what a miss costs. In a replay nothing waits.

Parameters:
- `memory` is the number of recent requests that are remembered. The leaves of older requests are evicted first. The
  policy's own memory is fixed, at about 19 MB by default.
- `without=stop+hints` switches signals off. They are `stop` (stop reason, request type and tool calls), `gaps` (the
  agent's recent gaps), `abandoned`, `output` (length and duration), `size` (of the prompt and of its new part), `seen`
  (how often the blocks were used before), `tools`, `hints` and `queue`.

To use this policy, an engine needs each request's stop reason, output length, end time and agent. It needs the block
hashes of recent requests, even evicted ones, at 8 bytes a block. And it needs a heap of leaves, in which each leaf is
ranked again three times for each fourfold increase in its age. It does without the queue where it is shown none.
"""

import numpy as np

from kvsim import Leaf, Policy, Request
from kvsim.policies._hazard_model import (
    ABANDONED,
    BIN_EDGES,
    BINS_PER_KNOT,
    NEW,
    NO_HINT,
    NUM_BINS,
    SEEN,
    Case,
    HazardModel,
    hint_step,
)
from kvsim.policies._records import record_type
from kvsim.policies._signals import Features, Signals

# The priority of a leaf whose request is no longer remembered. It is below every other.
FORGOTTEN = -1.0
# New blocks form a part of their own only if they are at least this share of the request's blocks.
MIN_NEW_SHARE = 0.25
# One agent's habits are remembered for every so many remembered requests.
REQUESTS_PER_AGENT = 8
# The most agents that have weights of their own in the model at one time.
MAX_SEATS = 512
# Most requests are never continued, and following each of them through every age bin would be most of the work. So in
# a bin whose rate of reuse is no higher than this, only one request in QUIET_SAMPLING is followed.
QUIET_REUSE_RATE = 0.001
QUIET_SAMPLING = 16
# The search for the best age at which to give up ends at a bin so wide that the best rate would give this many hits in
# it. Only a near-certain hit in the next bin could then raise the rate, and only by a little.
ENOUGH_HITS_PER_BIN = 0.8
# The weight of the newest wait in the usual one. Leaves are ranked at different times, so it must change slowly.
WAIT_SMOOTHING = 0.02
# A waiting request is taken to need its blocks no sooner than this.
MIN_WAIT_SECONDS = 0.1

# What is remembered of a request. All counts of blocks start from the beginning of its prompt.
RECORD = record_type(
    [
        ("priority", float, 2),  # of its SEEN and NEW parts, or 0 until that is worked out
        ("needed_since", float),  # when a waiting request was first seen to need its blocks, or 0
        ("num_seen", np.int32),  # the blocks that earlier requests had used
        ("new_from", np.int32),  # the block at which its NEW part begins
        ("num_kept", np.int32),  # the blocks that it left in the cache
        ("num_reused", np.int32),  # the blocks that later requests have used
        ("num_reused_before_bin", np.int32),  # `num_reused` when its current age bin began
        ("times_seen", np.int32),  # how many earlier requests used the deepest of its seen blocks
        ("age_bin", np.int32),
        ("leaf_id", np.int32),  # the leaf that was last ranked as this request's, or 0
        ("first_checkpoint", np.int64),  # where its checkpoints begin in the ring `checkpoint_leaf_ids`
        ("num_checkpoints", np.int32),
        ("hint", np.int16),  # as a `hint_step`
        ("num_levels", np.int16),  # how many entries of `levels` are filled
        ("levels", np.uint16, len(Features._fields)),
        ("abandoned", np.bool_),  # whether its agent has sent another request
        ("abandoned_before_bin", np.bool_),  # `abandoned` when its current age bin began
    ]
)


class Adaptive(Policy):
    compile_above = 5_000

    def __init__(self, memory: int = 1 << 17, without: str = "") -> None:
        if memory < 1:
            raise ValueError("memory must be above 0")
        self.memory = int(memory)
        unused_signals = set(str(without).split("+")) - {""}
        self.sees_abandonment = "abandoned" not in unused_signals
        self.sees_hints = "hints" not in unused_signals
        self.sees_queue = "queue" not in unused_signals
        num_agents = self.memory // REQUESTS_PER_AGENT + 1
        self.signals = Signals(num_agents, min(num_agents, MAX_SEATS), unused_signals)
        self.model = HazardModel(self.signals.prior_variances())

        # The ring buffers have a power of two as their length, so that an index wraps with a mask. Taking a remainder
        # would be the slowest step of the whole policy.
        ring_length = 1 << (self.memory - 1).bit_length()
        self.ring_mask = ring_length - 1
        # A ring of records, by request index.
        self.records = np.empty(ring_length, RECORD)
        self.blank_record = np.zeros(1, RECORD)
        self.newest_request = -1
        # Rings of request indices and of times, in the order of release.
        self.released_requests = np.empty(ring_length, np.int64)
        self.release_times = np.empty(ring_length)
        self.num_releases = 0
        # A ring of a hybrid model's checkpoint leaves, in the order of release.
        self.checkpoint_leaf_ids = np.empty(ring_length, np.int64)
        self.num_checkpoints = 0

        # By age bin: the next release that will outlive it, how many have, and how many of those were reused in it.
        self.next_to_outlive = np.zeros(NUM_BINS, np.int64)
        self.num_outlived = np.zeros(NUM_BINS)
        self.num_came_back = np.ones(NUM_BINS)

        # The engine has reached the requests that joined its queue at this time. Later reuses are not known yet.
        self.served_through = 0.0
        self.usual_wait = 0.0
        # Decoding evicts a leaf a block at a time. It is checked against the queue only once between two arrivals.
        self.last_victim_id = 0
        # By age bin: the next release that will grow older than it. That is ahead of `next_to_outlive` by the wait.
        self.next_to_age = np.zeros(NUM_BINS, np.int64)

    # Ranking

    def priority(self, leaf: Leaf) -> float:
        request_index = leaf.last.index
        if not self.remembers(request_index):
            return FORGOTTEN
        record = self.records[request_index & self.ring_mask]
        record.leaf_id = leaf.id
        depth = leaf.depth
        part = NEW if depth > record.new_from else SEEN
        if record.priority[part] == 0:
            # The next turn has pinned the checkpoint that it wanted, so any evictable one has been passed over.
            is_abandoned = record.abandoned and (depth > record.num_reused or leaf.is_checkpoint)
            state = ABANDONED if is_abandoned else part
            record.priority[part] = self.best_hit_rate(self.case(record, state), record.age_bin)
        hit_rate = record.priority[part]
        if self.usual_wait == 0:
            return hit_rate
        # Each hit holds the leaf for one wait longer.
        return hit_rate / (1 + hit_rate * self.usual_wait / leaf.cost)

    def choose(self) -> Leaf:
        """Return the leaf with the lowest priority, once that takes the waiting requests into account."""
        cache = self.cache
        leaf = cache.first(0)
        if not (self.sees_queue and cache.waiting) or leaf.id == self.last_victim_id:
            return leaf
        # No hook reports a change in the engine's queue, so a leaf is checked only when it is next to be evicted.
        while 2 * leaf.needed_blocks >= leaf.size:
            leaf.place(0, leaf.cost / self.seconds_until_needed(leaf))
            if cache.first(0).id == leaf.id:
                break
            leaf = cache.first(0)
        self.last_victim_id = leaf.id
        return leaf

    def seconds_until_needed(self, leaf: Leaf) -> float:
        """Return about how long the first waiting request that needs the leaf will still wait."""
        seconds = self.usual_wait * (1 + leaf.needed_after) / self.cache.waiting
        if self.remembers(leaf.last.index):
            record = self.records[leaf.last.index & self.ring_mask]
            if record.needed_since == 0:
                record.needed_since = self.cache.now
            # If an admission rule lets later requests overtake it, expect that to go on for as long again.
            seconds = max(seconds, self.served_through - record.needed_since)
        return max(seconds, MIN_WAIT_SECONDS)

    def best_hit_rate(self, case: Case, current_bin: int) -> float:
        """Return the most hits a second that holding a block can yield, over all the ages at which to give it up."""
        best_rate = 0.0
        expected_hits = 0.0
        expected_seconds = 0.0
        still_idle = 1.0  # the probability that the block has not been reused yet
        lower_effect = 0.0
        upper_effect = self.model.effect(case, current_bin // BINS_PER_KNOT)
        for age_bin in range(current_bin, NUM_BINS):
            if age_bin == current_bin or age_bin % BINS_PER_KNOT == 0:
                lower_effect = upper_effect
                upper_effect = self.model.effect(case, age_bin // BINS_PER_KNOT + 1)
            hazard = self.model.hazard(case, age_bin, lower_effect, upper_effect)
            bin_seconds = BIN_EDGES[age_bin + 1] - BIN_EDGES[age_bin]
            expected_hits += still_idle * hazard
            # A block that is reused within the bin is held for half of it, on average.
            expected_seconds += still_idle * (1 - hazard / 2) * bin_seconds
            still_idle *= 1 - hazard
            best_rate = max(best_rate, expected_hits / expected_seconds)
            if best_rate * bin_seconds > ENOUGH_HITS_PER_BIN:
                break
        return best_rate

    def rerank(self, request_index: int) -> None:
        """Work out the priorities of a request's leaves afresh."""
        record = self.records[request_index & self.ring_mask]
        record.priority[SEEN] = 0
        record.priority[NEW] = 0
        leaf_id = record.leaf_id
        record.leaf_id = 0
        for position in range(record.first_checkpoint, record.first_checkpoint + record.num_checkpoints):
            self.rerank_leaf(self.checkpoint_leaf_ids[position & self.ring_mask], request_index)
        if leaf_id:
            self.rerank_leaf(leaf_id, request_index)

    def rerank_leaf(self, leaf_id: int, request_index: int) -> None:
        """Give a leaf its current priority, unless it has been evicted or used by another request."""
        leaf = self.cache.leaf(leaf_id)
        if leaf.evictable and leaf.last.index == request_index:
            leaf.place(0, self.priority(leaf))

    # Keeping the records

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        record = self.record_of_arrival(request.index)
        record.num_seen = stop
        record.times_seen = 1
        if self.remembers(earlier.index):
            earlier_record = self.records[earlier.index & self.ring_mask]
            earlier_record.num_reused = stop
            if stop <= earlier_record.num_seen:
                record.times_seen += earlier_record.times_seen

    def on_arrival(self, request: Request) -> None:
        record = self.record_of_arrival(request.index)
        agent_has_returned = self.signals.note_arrival(request, self.served_through, record.num_seen, self.model)
        if agent_has_returned and self.sees_abandonment:
            previous_index = request.previous.index
            if self.remembers(previous_index):
                self.records[previous_index & self.ring_mask].abandoned = True
                self.rerank(previous_index)

    def on_release(self, request: Request) -> None:
        if not self.remembers(request.index):
            return
        record = self.records[request.index & self.ring_mask]
        num_kept = request.kept_blocks
        record.num_kept = num_kept
        few_are_new = num_kept - record.num_seen < MIN_NEW_SHARE * num_kept
        record.new_from = num_kept if few_are_new else record.num_seen
        record.num_reused_before_bin = record.num_reused
        record.abandoned_before_bin = record.abandoned
        num_seen_tokens = self.cache.block_size * int(record.num_seen)
        record.num_levels = self.signals.write_levels(request, num_seen_tokens, record.times_seen, record.levels)
        record.hint = hint_step(request.hint) if self.sees_hints else NO_HINT

        slot = self.num_releases & self.ring_mask
        self.released_requests[slot] = request.index
        self.release_times[slot] = request.end
        self.num_releases += 1

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        """Note each checkpoint leaf that a hybrid model's request releases, so that it can age with the request."""
        if blocks <= 0 or not leaf.is_checkpoint or not self.remembers(leaf.last.index):
            return
        slot = self.num_checkpoints & self.ring_mask
        overwritten_position = self.num_checkpoints - self.ring_mask - 1
        if overwritten_position >= 0:
            # A leaf that drops out of the ring could never be ranked again. Its id may since have gone to a newer
            # leaf, so each leaf's `tag` holds its position.
            oldest = self.cache.leaf(self.checkpoint_leaf_ids[slot])
            if oldest.evictable and oldest.tag == overwritten_position:
                oldest.place(0, FORGOTTEN)
        record = self.records[leaf.last.index & self.ring_mask]
        if not record.num_checkpoints:
            record.first_checkpoint = self.num_checkpoints
        record.num_checkpoints += 1
        self.checkpoint_leaf_ids[slot] = leaf.id
        leaf.tag = self.num_checkpoints
        self.num_checkpoints += 1

    def remembers(self, request_index: int) -> bool:
        """Return whether the request is recent enough to have a record."""
        return request_index > self.newest_request - self.memory

    def record_of_arrival(self, request_index: int) -> np.record:
        """Return an arriving request's record. On the first call for it, also age the others and forget the oldest."""
        if request_index > self.newest_request:
            self.follow_queue()
            self.advance_ages()
            self.newest_request = request_index
            if request_index >= self.memory:
                self.rerank(request_index - self.memory)
            self.records[request_index & self.ring_mask] = self.blank_record[0]
        return self.records[request_index & self.ring_mask]

    def follow_queue(self) -> None:
        """Note how far the engine has got in its queue, and how long requests wait there."""
        self.last_victim_id = 0
        now = self.cache.now
        last_wait = self.cache.last_wait if self.sees_queue else 0.0
        self.served_through = max(self.served_through, now - last_wait)
        self.usual_wait += WAIT_SMOOTHING * (now - self.served_through - self.usual_wait)

    # Teaching the model

    def case(self, record: np.record, state: int) -> Case:
        """Return what the model is told about a request's blocks in this state."""
        if state == ABANDONED:
            num_levels = self.signals.num_abandoned_features
            hint = NO_HINT
        else:
            num_levels = int(record.num_levels)
            hint = int(record.hint)
        return Case(state, record.levels[:num_levels], hint)

    def advance_ages(self) -> None:
        """Close each age bin for the requests that have now outlived it. They do so in the order of their release."""
        known_until = self.served_through
        mask = self.ring_mask
        num_releases = self.num_releases
        release_times = self.release_times
        for age_bin in range(NUM_BINS):
            position = max(self.next_to_outlive[age_bin], num_releases - self.memory)
            while position < num_releases and release_times[position & mask] + BIN_EDGES[age_bin + 1] <= known_until:
                request_index = self.released_requests[position & mask]
                record = self.records[request_index & mask]
                still_matters = record.num_reused_before_bin < record.num_kept or record.leaf_id != 0
                if still_matters and self.remembers(request_index):
                    self.close_bin(request_index, record, age_bin)
                position += 1
            self.next_to_outlive[age_bin] = position
            if known_until < self.cache.now:
                self.age_ahead_of_queue(age_bin)

    def age_ahead_of_queue(self, age_bin: int) -> None:
        """Rank again the requests that have outlived a bin, but whose next turn may still be in the queue."""
        position = max(self.next_to_age[age_bin], self.next_to_outlive[age_bin])
        released_by = self.cache.now - BIN_EDGES[age_bin + 1]
        while position < self.num_releases and self.release_times[position & self.ring_mask] <= released_by:
            request_index = self.released_requests[position & self.ring_mask]
            record = self.records[request_index & self.ring_mask]
            if record.leaf_id != 0 and self.remembers(request_index):
                record.age_bin = min(age_bin + 1, NUM_BINS - 1)
                self.rerank(request_index)
            position += 1
        self.next_to_age[age_bin] = position

    def close_bin(self, request_index: int, record: np.record, age_bin: int) -> None:
        """Teach the model what became of a request's blocks during an age bin, and move the request to the next bin."""
        reused_before = record.num_reused_before_bin
        reused_now = record.num_reused
        bin_is_busy = self.num_came_back[age_bin] > QUIET_REUSE_RATE * self.num_outlived[age_bin]
        is_followed = bin_is_busy or (request_index + age_bin) % QUIET_SAMPLING == 0
        self.num_outlived[age_bin] += 1
        if reused_now > reused_before:
            self.num_came_back[age_bin] += 1

        if is_followed and record.abandoned_before_bin:
            self.teach(record, ABANDONED, age_bin, reused_before, record.num_kept)
        elif is_followed:
            self.teach(record, SEEN, age_bin, reused_before, record.new_from)
            self.teach(record, NEW, age_bin, max(reused_before, record.new_from), record.num_kept)

        record.num_reused_before_bin = reused_now
        record.abandoned_before_bin = record.abandoned
        record.age_bin = max(record.age_bin, min(age_bin + 1, NUM_BINS - 1))
        if is_followed:
            self.rerank(request_index)

    def teach(self, record: np.record, state: int, age_bin: int, start: int, stop: int) -> None:
        """Teach the model how many of blocks `start:stop`, which were idle when the bin began, were reused in it."""
        if start < stop:
            num_reused = max(min(record.num_reused, stop) - start, 0)
            self.model.learn(self.case(record, state), age_bin, num_reused / (stop - start))
