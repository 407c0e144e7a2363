"""The set-up that llm-d's guide recommends: stay with the prefix, unless that replica is far behind.

Source: the `optimized-baseline` guide and llm-d-router of August 2026, from a second-hand description.
Rule: matches come from the router's own record, over a prompt's first `prefix_tokens`. A replica's backlog is the
uncached tokens of its requests that have no first token yet. Only replicas that match `threshold` of those blocks
are considered, unless there are none, or their least backlog is over `penalty_seconds` of prefill worse than the
others'. The least backlog with this prompt wins. Ties are random.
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
        self.threshold, self.prefix_tokens = threshold, prefix_tokens
        self.most_penalty = penalty_seconds * tokens_per_second
        self.records: list[PrefixRecord] = []
        self.backlogs: PerReplica
        self.uncached: dict[int, int] = {}

    def route(self, request: EngineRequest, replicas: Replicas) -> int:
        if not self.records:
            self.records = [replica.new_record(self.prefix_tokens) for replica in replicas]
            self.backlogs = 0 * replicas.load
        size, backlogs, records = replicas[0].block_size, self.backlogs, self.records

        def cost(at: int) -> float:
            return backlogs[at] - size * records[at].matched(request)

        # A record holds no more than was sent there, which rules most replicas out.
        sent, enough = replicas.ever_sent(request), self.threshold * min(request.blocks, self.prefix_tokens // size)
        near = [at for at in sent.at_least(enough) if records[at].matched(request) >= enough]
        if not near or min([backlogs[at] for at in near]) - backlogs.min() > self.most_penalty:
            near = (backlogs - size * sent).least(cost)
        elif len(near) > 1:
            least = min(map(cost, near))
            near = [at for at in near if cost(at) == least]
        chosen = random.choice(near)
        self.uncached[request.index] = request.input_tokens - size * records[chosen].matched(request)
        records[chosen].add(request)
        backlogs[chosen] += self.uncached[request.index]
        return chosen

    def on_first_token(self, request: EngineRequest, replica: ReplicaView) -> None:
        self.backlogs[replica.index] -= self.uncached.pop(request.index)
