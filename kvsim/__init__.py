"""kvsim: a trace simulator for the prefix (KV) caches of LLM serving.

The names in `__all__` are the public API. Each is imported on first use, so that the command starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvsim.analysis.compare import run
    from kvsim.analysis.diagnosis.result import diagnose
    from kvsim.analysis.evaluate import evaluate
    from kvsim.analysis.sweep.run import sweep
    from kvsim.engine.policy import Policy
    from kvsim.engine.views import Leaf, Request
    from kvsim.errors import KvsimError
    from kvsim.trace.load import load
    from kvsim.trace.trace import Stop, Trace

__version__ = "0.1.0"
__all__ = ["KvsimError", "Leaf", "Policy", "Request", "Stop", "Trace", "diagnose", "evaluate", "load", "run", "sweep"]

_HOMES = {
    "KvsimError": "errors",
    "Leaf": "engine.views",
    "Policy": "engine.policy",
    "Request": "engine.views",
    "Stop": "trace.trace",
    "Trace": "trace.trace",
    "diagnose": "analysis.diagnosis.result",
    "evaluate": "analysis.evaluate",
    "load": "trace.load",
    "run": "analysis.compare",
    "sweep": "analysis.sweep.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"kvsim.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
