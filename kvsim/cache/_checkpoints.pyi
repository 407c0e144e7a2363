from kvsim.cache._cache import Cache
from kvsim.cache._lanes import LaneTable
from kvsim.models.layout import CacheLayout

class Checkpoints:
    def __init__(self, cache: Cache, lanes: LaneTable, layout: CacheLayout, interval_tokens: int) -> None: ...
