from kvsim.cache._cache import Cache
from kvsim.policy._gateway import Needs
from kvsim.serving.engine._scheduler import Scheduler

class SchedulerNeeds(Needs):
    def __init__(self, scheduler: Scheduler, cache: Cache) -> None: ...
