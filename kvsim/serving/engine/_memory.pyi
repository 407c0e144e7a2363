from kvsim.cache._cache import Cache
from kvsim.serving.engine._tiers import TierCache
from kvsim.serving.engine.spec import Engine
from kvsim.serving.workload._traffic import Traffic

class KvMemory:
    def __init__(
        self, traffic: Traffic, cache: Cache, tiers: TierCache | None, block_size: int, engine: Engine
    ) -> None: ...
