from numpy import ndarray

from kvsim.serving.workload._traffic import Traffic

class RequestViews:
    def __init__(self, traffic: Traffic, columns: dict[str, ndarray]) -> None: ...
    def close(self) -> None: ...
