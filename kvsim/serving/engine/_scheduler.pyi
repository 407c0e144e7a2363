from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.engine._memory import KvMemory
from kvsim.serving.engine.spec import Engine

class Scheduler:
    def __init__(self, memory: KvMemory, costs: StepCosts, engine: Engine) -> None: ...
    def close(self) -> None: ...
