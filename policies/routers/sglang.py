"""SGLang's cache-aware router.

Source: the rule of sglang-router 0.3.2, from a second-hand description.
Rule: while loads are out of balance, the least loaded. Else the replica to which the longest prefix was once sent,
if that is over `threshold` of the prompt, and the least loaded of several. Else the least loaded. It goes by its own
record, so it never learns of evictions.
"""

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class SGLangRouter(Router):
    def __init__(self, threshold: float = 0.3, balance_absolute: int = 64, balance_relative: float = 1.5) -> None:
        self.threshold, self.balance_absolute, self.balance_relative = threshold, balance_absolute, balance_relative

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        loads = replicas.load
        lightest = replicas[loads.argmin()]
        least, most = lightest.load, replicas[loads.argmax()].load
        if most - least > self.balance_absolute and most > self.balance_relative * least:
            return lightest
        # The longest prefix, and then the least load.
        owner = replicas[(replicas.ever_sent(request) * (most + 1) - loads).argmax()]
        return (
            owner if owner.ever_sent(request) * owner.block_size > self.threshold * request.input_tokens else lightest
        )
