from kvsim.hardware.step_time import StepTime

class StepCosts:
    def __init__(self, step_time: StepTime) -> None: ...
