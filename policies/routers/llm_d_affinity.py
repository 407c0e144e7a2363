"""The router that llm-d's guide recommends: stay with the cached prefix, unless that replica is far behind.

Source: llm-d's `optimized-baseline` guide and the llm-d-router of August 2026, from a second-hand description.

The router keeps its own record of each replica's cache, over the first `prefix_tokens` of each prompt. A replica's
*backlog* is the uncached tokens of its requests that have no first token yet.

It considers only the replicas whose record has the share `threshold` of those first blocks. It considers all replicas
if there are none such, or if even the best of them has a backlog that is more than `penalty_seconds` of prefill behind
the best of all. Of those considered, it picks the one whose backlog would be smallest with this request. Ties are
broken at random.
"""

import random

from kvsim import EngineRequest, PerReplica, PrefixRecord, Replicas, ReplicaView, Router


class LlmdAffinityRouter(Router):
    def __init__(
        self,
        threshold: float = 0.8,
        penalty_seconds: float = 18,
        tokens_per_second: float = 15_928,
        prefix_tokens: int = 131_072,
    ) -> None:
        self.threshold = threshold
        self.prefix_tokens = prefix_tokens
        self.max_penalty_tokens = penalty_seconds * tokens_per_second
        # These two are filled in at the first arrival, when the replicas are known.
        self.records: list[PrefixRecord] = []
        self.backlogs: PerReplica
        self.uncached_tokens: dict[int, int] = {}  # what each request added to a backlog, by its index

    def route(self, request: EngineRequest, replicas: Replicas) -> int:
        if not self.records:
            self.records = [replica.new_record(self.prefix_tokens) for replica in replicas]
            self.backlogs = 0 * replicas.load
        chosen = random.choice(self.best_replicas(request, replicas))
        record = self.records[chosen]
        num_uncached = request.input_tokens - replicas[0].block_size * record.matched(request)
        self.uncached_tokens[request.index] = num_uncached
        self.backlogs[chosen] += num_uncached
        record.add(request)
        return chosen

    def best_replicas(self, request: EngineRequest, replicas: Replicas) -> list[int]:
        """Return the indices of the replicas that tie as the best for the request."""
        block_size = replicas[0].block_size
        backlogs = self.backlogs
        records = self.records

        def cost(index: int) -> float:
            return backlogs[index] - block_size * records[index].matched(request)

        # A record cannot hold more than was sent to its replica, which rules most out without a look at them.
        num_sent = replicas.ever_sent(request)
        num_needed = self.threshold * min(request.blocks, self.prefix_tokens // block_size)
        matching = [index for index in num_sent.at_least(num_needed) if records[index].matched(request) >= num_needed]
        if not matching or min([backlogs[index] for index in matching]) - backlogs.min() > self.max_penalty_tokens:
            lower_bounds = backlogs - block_size * num_sent
            return lower_bounds.least(cost)
        if len(matching) == 1:
            return matching
        lowest_cost = min(map(cost, matching))
        return [index for index in matching if cost(index) == lowest_cost]

    def on_first_token(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.backlogs[replica.index] -= self.uncached_tokens.pop(request.index)
