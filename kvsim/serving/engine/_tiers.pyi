from kvsim.cache._cache import Cache
from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.tiers import Tier

class TierCache:
    def __init__(
        self, *, tier: Tier, number: int, cache: Cache, below: TierCache | None, costs: StepCosts, block_size: int
    ) -> None: ...
