"""Longest prefix first: start the request with the most blocks cached on the GPU, and the earliest on a tie.

Source: SGLang's `lpm` schedule policy (Zheng et al., "SGLang", NeurIPS 2024).
"""

from kvsim import Admission, EngineRequest, ReplicaView


class LongestPrefix(Admission):
    shares_queue = True

    def choose(self, waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | None:
        # This equals `max(waiting, key=replica.matched)`, and is much quicker on a long queue.
        return replica.best_matched()
