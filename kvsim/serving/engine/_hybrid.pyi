from kvsim.cache._cache import Cache
from kvsim.serving.engine._memory import KvMemory
from kvsim.serving.engine._tiers import TierCache
from kvsim.serving.workload._traffic import Traffic

class HybridMemory(KvMemory):
    def __init__(
        self, traffic: Traffic, cache: Cache, tiers: TierCache | None, block_size: int, budget: int
    ) -> None: ...
