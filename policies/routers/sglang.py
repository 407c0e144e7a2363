"""SGLang's cache-aware router: follow the longest prefix, unless that is short or the replicas' loads are uneven.

Source: the rule of sglang-router 0.3.2, from a second-hand description.

Loads are uneven when the busiest replica has both `balance_absolute` more requests than the least busy, and
`balance_relative` times as many. The least busy replica is then picked. Otherwise the request goes to the replica that
was once sent its longest prefix, if that is more than the share `threshold` of the prompt, and else to the least busy.
The router goes by what it has sent, so it never learns of evictions.
"""

from kvsim import EngineRequest, Replicas, ReplicaView, Router


class SGLangRouter(Router):
    def __init__(self, threshold: float = 0.3, balance_absolute: int = 64, balance_relative: float = 1.5) -> None:
        self.threshold = threshold
        self.balance_absolute = balance_absolute
        self.balance_relative = balance_relative

    def route(self, request: EngineRequest, replicas: Replicas) -> ReplicaView:
        loads = replicas.load
        least_busy = replicas[loads.argmin()]
        min_load = least_busy.load
        max_load = loads.max()
        if max_load - min_load > self.balance_absolute and max_load > self.balance_relative * min_load:
            return least_busy
        # One block of prefix outweighs any difference in load, so load only breaks ties.
        scores = replicas.ever_sent(request) * (max_load + 1) - loads
        best_match = replicas[scores.argmax()]
        num_matched_tokens = best_match.ever_sent(request) * best_match.block_size
        return best_match if num_matched_tokens > self.threshold * request.input_tokens else least_busy
