from numpy import ndarray

from kvsim.cache._cache import Cache
from kvsim.replay.schedule import ReplayScript, Schedule

class ReplayCheckpoints:
    def __init__(
        self, cache: Cache, schedule: Schedule, script: ReplayScript, ideal_resume: ndarray | None
    ) -> None: ...
    def resumed_blocks(self) -> ndarray: ...
    def resident_slots(self) -> ndarray: ...
