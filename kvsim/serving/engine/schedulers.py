"""What differs by `--engine`, and by a model's layers."""

from kvsim.serving.engine._handover import PulledTransfers, PushedTransfers, Transfers
from kvsim.serving.engine._hybrid import HybridMemory
from kvsim.serving.engine._memory import KvMemory
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.engine._sglang import SglangScheduler
from kvsim.serving.engine._uncached import UncachedMemory
from kvsim.serving.engine._vllm import VllmScheduler
from kvsim.serving.engine.spec import Engine

SCHEDULERS: dict[str, type[Scheduler]] = {"vllm": VllmScheduler, "sglang": SglangScheduler}
HANDOVERS: dict[str, type[Transfers]] = {"vllm": PulledTransfers, "sglang": PushedTransfers}


def memory_of(engine: Engine) -> type[KvMemory]:
    if engine.prefill and engine.setup.engine == "sglang":
        return UncachedMemory
    return HybridMemory if engine.hybrid else KvMemory
