from kvsim.cache._writers import Writer
from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.tiers import Tier

class TierCache:
    def __init__(
        self,
        *,
        tier: Tier,
        number: int,
        writer: Writer,
        below: TierCache | None,
        costs: StepCosts,
        block_size: int,
        keeps_answers: bool,
    ) -> None: ...
