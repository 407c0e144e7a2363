"""llm-d's scheduler, with its prefix, cache-use and queue scorers.

Source: llm-d's "precise" profile, from a second-hand description.
Rule: the highest `prefix` × the share of the chain on its GPU + `room` × the share of its slots available + `queue` ×
how short its queue is, from 0 for the longest to 1 for the shortest. Ties are random. With `estimated=true` the prefix
is that which was once sent there, as in llm-d's profile of that name.
"""

import random

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class LlmdRouter(Router):
    def __init__(self, prefix: float = 3, room: float = 2, queue: float = 2, estimated: bool = False) -> None:
        self.prefix, self.room, self.queue = prefix, room, queue
        self.estimated = estimated

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        queues, blocks = replicas.waiting, max(request.blocks, 1)
        longest = queues.max()
        spread = longest - queues.min()
        room = self.room * replicas.available / replicas[0].capacity
        queue = self.queue * ((longest - queues) / spread if spread else queues * 0 + 1)

        def cost(at: int) -> float:
            matched = replicas[at].ever_sent(request) if self.estimated else replicas[at].matched(request)
            return -(self.prefix * matched / blocks + room[at] + queue[at])

        # A replica holds no more than it was sent, which rules most of them out without a look at their caches.
        at_best = -max(self.prefix, 0) / blocks * replicas.ever_sent(request) - room - queue
        return replicas[random.choice(at_best.least(cost))]
