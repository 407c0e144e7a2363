from collections.abc import Callable

from kvsim.cache._cache import Cache
from kvsim.replay.schedule import ReplayScript, Schedule

class Driver:
    def __init__(self, cache: Cache, schedule: Schedule, script: ReplayScript, offline: bool) -> None: ...
    def run(self, num_requests: int, advance: Callable[[float], None]) -> None: ...
