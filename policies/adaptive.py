"""Learns when blocks come back, and evicts those that promise the fewest hits for the time they are held.

Source: kvsim's own. The ranking is a Gittins index on a learned hazard of reuse.

Rule: a released request's blocks form two parts, those that were seen before and those that were new; both
count as abandoned once its agent has moved on without them. For each of these three states and each
log-spaced idle age, a logistic model gives the hazard of reuse from the features in `describe`. It is trained
online: each time a part outlives an age bin, on the share of it that was reused there, cached or not. Blocks
that are still idle thus count as censored. A leaf's priority is its best case of expected hits over expected
seconds held, and is renewed as it ages. Before any evidence that falls with age, which is LRU. At ages where
almost nothing comes back, only a sample of the requests is learned from and renewed.

Memory is fixed: the model, and a record for each of the last `memory` requests. Older leaves go first.
`without=stop+gaps` switches signals off. docs/adaptive.md has results, and what an engine must know to run it.
"""

import math

import numpy as np

from kvsim import Leaf, Policy, Request, Stop

SEEN, NEW, ABANDONED = range(3)
# Three bins to a doubling of age, from 4 s to two days. Weights are linear in age between knots.
BINS = 46
EDGES = np.array([0.0, *(4 * 2 ** (age / 3) for age in range(BINS))])
BINS_PER_KNOT = 6
ANY_AGE = BINS // BINS_PER_KNOT + 2

# The signal behind each feature. The first is a constant, and abandoned blocks use only the first few.
SIGNALS = ("", "abandoned", "size", "stop", "gaps", "gaps", "output", "output", "seen", "size", "stop")
FEATURES, ABANDONED_FEATURES = len(SIGNALS), 3
LEVELS = 24
CONTEXTS = 3
ROWS = FEATURES * CONTEXTS * LEVELS
OUTPUT_CLASSES = 10
SLOW_PACE, FAST_PACE = 0.07, 0.2
FORGOTTEN = -1.0
# Most requests are never continued, and following each of them through every bin would be most of the work.
QUIET_REUSE_RATE, QUIET_SAMPLE = 0.001, 16

# Columns of `requests`. Later requests have used its blocks down to TAKEN, and its agent may have LEFT the rest.
KNOWN, KEPT, TAKEN, LEFT, TAKEN_BEFORE, LEFT_BEFORE, TIMES_SEEN, AGE, LEAF = range(9)
# Columns of `agents`. Gaps are logarithms, averaged for each stop, and for each stop and size of output.
OWNER, TURNS, TOOL_CALLS, LOST, GAP_BY_STOP, GAP_BY_OUTPUT = 0, 1, 2, 3, 4, 6
MEAN, VARIANCE = range(2)


def level(value: float, per_doubling: float, most: int = LEVELS - 1) -> int:
    return min(int(per_doubling * math.log(1 + value) / math.log(2)), most)


def gap_level(log_gap: float) -> int:
    """0 stands for no gap on record."""
    return 0 if log_gap == 0 else min(1 + int(2 * log_gap / math.log(2)), LEVELS - 1)


def blended(average: float, value: float, pace: float) -> float:
    return value if average == 0 else average + pace * (value - average)


def logistic(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 30.0)))


def features_of(state: int) -> int:
    return ABANDONED_FEATURES if state == ABANDONED else FEATURES


class Adaptive(Policy):
    compile_above = 5_000

    def __init__(self, memory: int = 1 << 17, without: str = "") -> None:
        dropped = set(str(without).split("+")) - {""}
        if memory < 1 or not dropped <= set(SIGNALS):
            raise ValueError(f"memory must be above 0, and without names some of {sorted(set(SIGNALS[1:]))}")
        self.in_use = np.array([signal not in dropped for signal in SIGNALS])
        self.sees_stop = "stop" not in dropped
        self.sees_output = "output" not in dropped
        self.sees_abandonment = "abandoned" not in dropped

        # A Gaussian belief for each weight. Narrow priors shrink rare levels toward the pooled hazard.
        self.base = np.full((3, BINS, 2), (-3.0, 0.03))
        self.weights = np.zeros((3 * ROWS, ANY_AGE + 1, 2))
        self.weights[:, :, VARIANCE] = 0.06
        self.weights[:, ANY_AGE, VARIANCE] = 0.02
        self.weights[::ROWS, :, VARIANCE] = 0.3

        self.memory = int(memory)
        self.requests = np.zeros((self.memory, LEAF + 1), np.int32)
        self.features = np.zeros((self.memory, FEATURES), np.int16)
        self.index = np.zeros((self.memory, 2))
        self.agents = np.zeros((self.memory // 8 + 1, GAP_BY_OUTPUT + 2 * OUTPUT_CLASSES))
        self.release_order = np.zeros(self.memory, np.int64)
        self.release_time = np.zeros(self.memory)
        self.next_to_age = np.zeros(BINS, np.int64)
        self.outlived, self.came_back = np.zeros(BINS), np.ones(BINS)
        self.releases = 0
        self.newest = -1

    # What happened

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        slot = self.remember(request)
        self.requests[slot, KNOWN], self.requests[slot, TIMES_SEEN] = stop, 1
        if self.remembers(earlier.index):
            other = earlier.index % self.memory
            self.requests[other, TAKEN] = stop
            if stop <= self.requests[other, KNOWN]:
                self.requests[slot, TIMES_SEEN] += self.requests[other, TIMES_SEEN]

    def on_arrival(self, request: Request) -> None:
        slot, agent = self.remember(request), self.agents[request.agent % len(self.agents)]
        if agent[OWNER] != request.agent + 1:
            for column in range(len(agent)):
                agent[column] = 0
            agent[OWNER] = request.agent + 1
            return
        previous = request.previous
        lost = 1 - min(self.requests[slot, KNOWN] / max(previous.kept_blocks, 1), 1.0)
        agent[TURNS] += 1
        agent[LOST] += SLOW_PACE * (lost - agent[LOST])
        if previous.finished:
            # The extra hundredth keeps a gap of zero apart from none.
            gap, paused = math.log(1.01 + request.arrival - previous.end), self.ends_turn(previous)
            by_stop, by_output = GAP_BY_STOP + paused, GAP_BY_OUTPUT + self.output_class(previous)
            agent[TOOL_CALLS] = 0 if paused else agent[TOOL_CALLS] + 1
            agent[by_stop] = blended(agent[by_stop], gap, FAST_PACE if paused else max(SLOW_PACE, 1 / agent[TURNS]))
            agent[by_output] = blended(agent[by_output], gap, FAST_PACE)
        if self.sees_abandonment and self.remembers(previous.index):
            self.requests[previous.index % self.memory, LEFT] = 1
            self.rerank(previous.index)

    def on_release(self, request: Request) -> None:
        if self.remembers(request.index):
            slot = request.index % self.memory
            self.describe(request, slot)
            self.open_bin(slot, 0)
            self.release_order[self.releases % self.memory] = request.index
            self.release_time[self.releases % self.memory] = request.end
            self.releases += 1

    def ends_turn(self, request: Request) -> int:
        return 1 if self.sees_stop and request.stop == Stop.END_TURN else 0

    def output_class(self, request: Request) -> int:
        size = level(request.output_tokens / 8, 1.0, OUTPUT_CLASSES - 1) if self.sees_output else 0
        return size + OUTPUT_CLASSES * self.ends_turn(request)

    def describe(self, request: Request, slot: int) -> None:
        agent, paused = self.agents[request.agent % len(self.agents)], self.ends_turn(request)
        # Most features mean something else in a tool loop, at the end of a turn, and on a first request.
        context = LEVELS * (paused if agent[TURNS] else 2)
        new_tokens = max(request.input_tokens - int(self.requests[slot, KNOWN]) * self.cache.block_size, 0)
        levels = (
            0,
            level(agent[LOST] * 64, 1.0),
            context + level(new_tokens / 64, 1.5),
            request.stop + 4 * min(request.kind, 15),
            context + gap_level(agent[GAP_BY_STOP + paused]),
            context + gap_level(agent[GAP_BY_OUTPUT + self.output_class(request)]),
            context + level(request.output_tokens / 8, 2.0),
            level(request.duration, 1.0),
            level(self.requests[slot, TIMES_SEEN], 1.5, 12),
            context + level(request.input_tokens / 512, 1.0),
            context + level(agent[TOOL_CALLS], 1.0, 6),
        )
        for feature in range(FEATURES):
            self.features[slot, feature] = feature * CONTEXTS * LEVELS + levels[feature] * self.in_use[feature]

    # The ring of remembered requests

    def remembers(self, request: int) -> bool:
        return request > self.newest - self.memory

    def remember(self, request: Request) -> int:
        slot = request.index % self.memory
        if request.index > self.newest:
            self.grow_older()
            self.newest = request.index
            self.rerank(self.newest - self.memory)
            for column in range(LEAF + 1):
                self.requests[slot, column] = 0
            self.requests[slot, KEPT] = request.kept_blocks
        return slot

    def grow_older(self) -> None:
        """Close each bin for the releases that have outlived it, which they do in the order of their release."""
        now = self.cache.now
        for age in range(BINS):
            at = max(self.next_to_age[age], self.releases - self.memory)
            while at < self.releases and self.release_time[at % self.memory] + EDGES[age + 1] <= now:
                request = self.release_order[at % self.memory]
                slot, at = request % self.memory, at + 1
                waits = self.requests[slot, TAKEN_BEFORE] < self.requests[slot, KEPT] or self.requests[slot, LEAF]
                if waits and self.remembers(request):
                    self.outlive(request, age)
            self.next_to_age[age] = at

    def outlive(self, request: int, age: int) -> None:
        slot = request % self.memory
        heeded = self.came_back[age] > QUIET_REUSE_RATE * self.outlived[age] or (request + age) % QUIET_SAMPLE == 0
        self.outlived[age] += 1
        self.came_back[age] += self.requests[slot, TAKEN] > self.requests[slot, TAKEN_BEFORE]
        if heeded:
            self.close_bin(slot, age)
        self.open_bin(slot, min(age + 1, BINS - 1))
        if heeded:
            self.rerank(request)

    # Learning

    def open_bin(self, slot: int, age: int) -> None:
        self.requests[slot, TAKEN_BEFORE] = self.requests[slot, TAKEN]
        self.requests[slot, LEFT_BEFORE] = self.requests[slot, LEFT]
        self.requests[slot, AGE] = age

    def close_bin(self, slot: int, age: int) -> None:
        before, taken = self.requests[slot, TAKEN_BEFORE], self.requests[slot, TAKEN]
        known, kept = self.requests[slot, KNOWN], self.requests[slot, KEPT]
        if self.requests[slot, LEFT_BEFORE]:
            self.learn(slot, ABANDONED, age, taken - before, kept - before)
        else:
            self.learn(slot, SEEN, age, min(taken, known) - before, known - before)
            self.learn(slot, NEW, age, max(taken - max(before, known), 0), kept - max(before, known))

    def learn(self, slot: int, state: int, age: int, reused: int, waiting: int) -> None:
        """One step of a diagonal extended Kalman filter, so that each weight sets its own learning rate."""
        if waiting <= 0:
            return
        weights, knot, upper = self.weights, age // BINS_PER_KNOT, age % BINS_PER_KNOT / BINS_PER_KNOT
        terms = ((knot, 1 - upper), (knot + 1, upper), (ANY_AGE, 1.0))
        logit, doubt = self.base[state, age, MEAN], self.base[state, age, VARIANCE]
        for feature in range(features_of(state)):
            row = state * ROWS + int(self.features[slot, feature])
            for column, share in terms:
                logit += share * weights[row, column, MEAN]
                doubt += share * share * weights[row, column, VARIANCE]
        hazard = logistic(logit)
        curvature = hazard * (1 - hazard)
        step, shrink = (reused / waiting - hazard) / (1 + curvature * doubt), curvature / (1 + curvature * doubt)
        gain = self.base[state, age, VARIANCE]
        self.base[state, age, MEAN] += gain * step
        self.base[state, age, VARIANCE] -= gain * gain * shrink
        for feature in range(features_of(state)):
            row = state * ROWS + int(self.features[slot, feature])
            for column, share in terms:
                gain = share * weights[row, column, VARIANCE]
                weights[row, column, MEAN] += gain * step
                weights[row, column, VARIANCE] -= gain * gain * shrink

    # Ranking

    def priority(self, leaf: Leaf) -> float:
        request = leaf.last.index
        if not self.remembers(request):
            return FORGOTTEN
        slot = request % self.memory
        self.requests[slot, LEAF] = leaf.id
        part = NEW if leaf.depth > self.requests[slot, KNOWN] else SEEN
        if self.index[slot, part] == 0:
            left = self.requests[slot, LEFT] and leaf.depth > self.requests[slot, TAKEN]
            self.index[slot, part] = self.best_case(slot, ABANDONED if left else part)
        return self.index[slot, part]

    def rerank(self, request: int) -> None:
        slot = request % self.memory
        self.index[slot, SEEN] = self.index[slot, NEW] = 0
        if self.requests[slot, LEAF]:
            leaf = self.cache.leaf(self.requests[slot, LEAF])
            self.requests[slot, LEAF] = 0
            if leaf.evictable and leaf.last.index == request:
                leaf.place(0, self.priority(leaf))

    def logit_at(self, slot: int, state: int, knot: int) -> float:
        logit = 0.0
        for feature in range(features_of(state)):
            row = state * ROWS + int(self.features[slot, feature])
            logit += self.weights[row, knot, MEAN] + self.weights[row, ANY_AGE, MEAN]
        return logit

    def hazard(self, state: int, age: int, below: float, above: float) -> float:
        """`below` and `above` are `logit_at` the knots on either side of the age."""
        return logistic(self.base[state, age, MEAN] + below + age % BINS_PER_KNOT / BINS_PER_KNOT * (above - below))

    def best_case(self, slot: int, state: int) -> float:
        """The most hits a second that holding a block can yield, over all times at which to give up on it."""
        best, hits, held, waiting = 0.0, 0.0, 0.0, 1.0
        first = self.requests[slot, AGE]
        below, above = 0.0, self.logit_at(slot, state, first // BINS_PER_KNOT)
        for age in range(first, BINS):
            width = EDGES[age + 1] - EDGES[age]
            # Even a certain hit in this bin could not raise the rate, and later bins are wider.
            if hits + waiting < best * (held + waiting * width / 2):
                break
            if age == first or age % BINS_PER_KNOT == 0:
                below, above = above, self.logit_at(slot, state, age // BINS_PER_KNOT + 1)
            hazard = self.hazard(state, age, below, above)
            hits += waiting * hazard
            held += waiting * (1 - hazard / 2) * width
            waiting *= 1 - hazard
            best = max(best, hits / held)
        return best
