from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.engine._memory import KvMemory

class Scheduler:
    def __init__(self, setup: object, memory: KvMemory, costs: StepCosts) -> None: ...
