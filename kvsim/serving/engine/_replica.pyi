from kvsim.serving.engine._scheduler import Scheduler

class Replica:
    def __init__(self, number: int, scheduler: Scheduler) -> None: ...
