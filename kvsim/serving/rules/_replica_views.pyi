from kvsim.serving.workload._traffic import Traffic

class Fleet:
    def __init__(self, traffic: Traffic, num_replicas: int) -> None: ...
