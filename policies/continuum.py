"""Continuum: after a tool call, protect a request's blocks for as long as that tool's history says it pays.

Source: Li et al., "Continuum", arXiv 2511.02230, sections 4 and 5.2, read in a third party's copy.

A request that ends in a tool call gets the TTL t that maximises P(the tool returns within t) × benefit − t. The
benefit is the seconds that a miss would cost. P comes from that tool's past waits once there are over 100 of them.
Until then it comes from all tools' waits, and until there are over 100 of those, from an exponential distribution with
a mean of 1 s. Protection ends when the TTL is up or the agent returns. Unprotected leaves are evicted first, in LRU
order. If none is left, the agent that began last loses its blocks.

Where this differs from the paper:
- The paper profiles prefill on its hardware. Here prefill runs at `prefill_rate` tokens a second, and slows with depth
  as kvsim's cost model says.
- `queue_seconds` stands for the paper's mean queueing delay times its "memoryfulness" factor. The paper's scheduling
  order is left out, since an eviction policy does not schedule.
- Waits are counted in bins that are 9% wide.
- Tool calls that name no tool count as one tool. On a trace with no tool calls, this is LRU.
"""

import math

import numpy as np

from kvsim import Leaf, Policy, Request, Stop

# The two queues.
UNPROTECTED = 0
PROTECTED = 1

MIN_OBSERVED_WAITS = 100
REMEMBERED_REQUESTS = 1 << 16
# Tools share this many rows of statistics. One more row is for all tools together.
NUM_TOOLS = 256
ALL_TOOLS = NUM_TOOLS

# The bins of waits go from 10 ms to three hours. One more bin takes the waits that are longer still.
NUM_BINS = 161
BINS_PER_DOUBLING = 8
SHORTEST_WAIT = 0.01
LONGEST_WAIT_IN_BIN = SHORTEST_WAIT * 2 ** (np.arange(NUM_BINS) / BINS_PER_DOUBLING)


def bin_of(seconds: float) -> int:
    """Return the bin in which a wait of this length is counted."""
    multiple_of_shortest = min(max(seconds / SHORTEST_WAIT, 1.0), 1e9)
    return min(math.ceil(BINS_PER_DOUBLING * math.log2(multiple_of_shortest)), NUM_BINS)


def calls_tool(request: Request) -> bool:
    """Return whether a finished request ended in a tool call."""
    return request.tool > 0 or request.stop == Stop.TOOL_USE


class Continuum(Policy):
    compile_above = 50_000

    def __init__(self, prefill_rate: float = 10_000.0, queue_seconds: float = 0.0) -> None:
        if prefill_rate <= 0 or queue_seconds < 0:
            raise ValueError("prefill_rate must be above 0, and queue_seconds cannot be negative")
        self.prefill_rate = float(prefill_rate)
        self.queue_seconds = float(queue_seconds)
        self.wait_counts = np.zeros((NUM_TOOLS + 1, NUM_BINS + 1))  # by tool and bin
        self.num_waits = np.zeros(NUM_TOOLS + 1)  # by tool
        self.ttl = np.zeros(REMEMBERED_REQUESTS)  # by request

    def on_arrival(self, request: Request) -> None:
        """If the agent is back from a tool call, count the wait and end its previous request's protection."""
        if request.turn and request.previous.finished and calls_tool(request.previous):
            previous = request.previous
            wait_bin = bin_of(request.arrival - previous.end)
            for tool in (previous.tool % NUM_TOOLS, ALL_TOOLS):
                self.wait_counts[tool, wait_bin] += 1
                self.num_waits[tool] += 1
            self.ttl[previous.index % REMEMBERED_REQUESTS] = 0
            left_behind = previous.leaf
            if left_behind.evictable:
                left_behind.place(self.queue(left_behind), self.priority(left_behind))

    def on_release(self, request: Request) -> None:
        self.ttl[request.index % REMEMBERED_REQUESTS] = self.best_ttl(request) if calls_tool(request) else 0.0

    def best_ttl(self, request: Request) -> float:
        """Return the TTL, in seconds, with the highest expected benefit less the time for which it holds memory."""
        mean_token_cost = (1 + request.leaf.cost) / 2
        benefit = request.input_tokens * mean_token_cost / self.prefill_rate + self.queue_seconds
        tool = request.tool % NUM_TOOLS
        if self.num_waits[tool] <= MIN_OBSERVED_WAITS:
            tool = ALL_TOOLS
        if self.num_waits[tool] <= MIN_OBSERVED_WAITS:
            # This is the optimum for exponential waits with a mean of 1 s.
            return math.log(max(benefit, 1.0))

        ttl = 0.0
        best_gain = 0.0
        num_returned = 0.0
        for wait_bin in range(bin_of(benefit)):
            num_returned += self.wait_counts[tool, wait_bin]
            gain = num_returned / self.num_waits[tool] * benefit - LONGEST_WAIT_IN_BIN[wait_bin]
            if gain > best_gain:
                ttl = LONGEST_WAIT_IN_BIN[wait_bin]
                best_gain = gain
        return ttl

    def protected_until(self, leaf: Leaf) -> float:
        """Return the time at which the leaf's protection ends."""
        return leaf.last_used + self.ttl[leaf.last.index % REMEMBERED_REQUESTS]

    def queue(self, leaf: Leaf) -> int:
        return PROTECTED if self.protected_until(leaf) > self.cache.now else UNPROTECTED

    def priority(self, leaf: Leaf) -> float:
        return self.protected_until(leaf) if self.queue(leaf) == PROTECTED else 0.0

    def choose(self) -> Leaf:
        # Move the leaves whose protection has ended.
        while self.cache.count(PROTECTED) and self.queue(self.cache.first(PROTECTED)) == UNPROTECTED:
            self.cache.first(PROTECTED).place(UNPROTECTED, 0.0)
        if self.cache.count(UNPROTECTED):
            return self.cache.first(UNPROTECTED)
        # Agents are numbered in the order in which they began.
        victim = self.cache.first(PROTECTED)
        for leaf in self.cache.all_leaves():
            if leaf.agent > victim.agent or (leaf.agent == victim.agent and leaf.recency < victim.recency):
                victim = leaf
        return victim
