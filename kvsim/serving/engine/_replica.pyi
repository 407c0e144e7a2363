from kvsim.cache._cache import Cache
from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.workload._traffic import Traffic

class Replica:
    def __init__(
        self,
        number: int,
        traffic: Traffic,
        costs: StepCosts,
        cache: Cache,
        host: Cache | None,
        disk: Cache | None,
        block_size: int,
        budget: int,
        most_running: int,
    ) -> None: ...
