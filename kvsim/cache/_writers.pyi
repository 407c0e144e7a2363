from numpy import ndarray

from kvsim.cache._cache import Cache
from kvsim.trace.chains import Chains

class Writer:
    def written_prompts(self) -> tuple[Chains, ndarray]: ...

class WriteThrough(Writer):
    def __init__(self, cache: Cache) -> None: ...

class WriteBack(Writer):
    def __init__(self, cache: Cache, gpu_cache: Cache) -> None: ...
