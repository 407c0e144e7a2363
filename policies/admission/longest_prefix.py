"""The request with the most blocks matched on the GPU, and the earliest on ties, as in SGLang's `lpm`."""

from kvsim import EngineRequest, ReplicaView


def choose(waiting: list[EngineRequest], replica: ReplicaView) -> EngineRequest | None:
    # That is `max(waiting, key=replica.matched)`, without the scan.
    return replica.best_matched()
