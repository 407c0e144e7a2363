from numpy import ndarray

from kvsim.cache._cache import Cache
from kvsim.replay.plan import ReplayPlan, Schedule

class ReplayCheckpoints:
    def __init__(self, cache: Cache, schedule: Schedule, plan: ReplayPlan, ideal: ndarray | None) -> None: ...
    def resumed_blocks(self) -> ndarray: ...
