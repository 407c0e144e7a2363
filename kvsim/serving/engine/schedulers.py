"""Picks the classes that differ with `--engine`, and with the model's layers."""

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


def memory_class(engine: Engine) -> type[KvMemory]:
    """Return the class that manages the KV cache of this engine's ranks."""
    only_decodes = engine.prefill is not None
    if only_decodes and engine.setup.engine == "sglang":
        return UncachedMemory
    return HybridMemory if engine.hybrid else KvMemory
