"""The set-up that llm-d's guide recommends: stay with the prefix, unless that replica is far behind.

Source: the `optimized-baseline` guide and llm-d-router of August 2026, from a second-hand description.
Rule: matches come from the router's own record, over a prompt's first `prefix_tokens`. A replica's backlog is the
uncached tokens of its requests that have no first token yet. Only replicas that match `threshold` of those blocks
are considered, unless there are none, or their least backlog is over `penalty_seconds` of prefill worse than the
others'. The least backlog with this prompt wins. Ties are random.
"""

import random
from collections.abc import Sequence

from kvsim import EngineRequest, PrefixRecord, ReplicaView, Router


class LlmdAffinityRouter(Router):
    def __init__(
        self,
        threshold: float = 0.8,
        penalty_seconds: float = 18,
        tokens_per_second: float = 15_928,
        prefix_tokens: int = 131_072,
    ) -> None:
        self.threshold, self.prefix_tokens = threshold, prefix_tokens
        self.most_penalty = penalty_seconds * tokens_per_second
        self.records: list[PrefixRecord] = []
        self.backlogs: list[int] = []
        self.uncached: dict[int, int] = {}

    def route(self, request: EngineRequest, replicas: Sequence[ReplicaView]) -> int:
        if not self.records:
            self.records = [replica.new_record(self.prefix_tokens) for replica in replicas]
            self.backlogs = [0] * len(replicas)
        size, backlogs = replicas[0].block_size, self.backlogs
        matches = [record.matched(request) for record in self.records]
        enough = self.threshold * min(request.blocks, self.prefix_tokens // size)
        candidates = [index for index, blocks in enumerate(matches) if blocks >= enough]
        if not candidates or min(backlogs[index] for index in candidates) - min(backlogs) > self.most_penalty:
            candidates = list(range(len(replicas)))
        costs = {index: backlogs[index] - size * matches[index] for index in candidates}
        least = min(costs.values())
        chosen = random.choice([index for index, cost in costs.items() if cost == least])
        self.records[chosen].add(request)
        self.uncached[request.index] = request.input_tokens - size * matches[chosen]
        backlogs[chosen] += self.uncached[request.index]
        return chosen

    def on_first_token(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.backlogs[replica.index] -= self.uncached.pop(request.index)
