"""kvsim: a trace simulator for the prefix (KV) caches of LLM serving.

The names in `__all__` are the public API. Each is imported on first use, so that the command starts fast.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from kvsim.version import __version__ as __version__

if TYPE_CHECKING:
    from kvsim.api.bill import bill
    from kvsim.api.calibrate import calibrate
    from kvsim.api.curve import curve
    from kvsim.api.diagnose import diagnose
    from kvsim.api.evaluate import evaluate
    from kvsim.api.explain import explain
    from kvsim.api.fit import fit
    from kvsim.api.load import load
    from kvsim.api.run import run
    from kvsim.api.simulate import simulate
    from kvsim.api.sweep import sweep
    from kvsim.errors import KvsimError
    from kvsim.policy.contract import Policy
    from kvsim.policy.views import Leaf, Request
    from kvsim.serving.rules._views import EngineRequest, PrefixRecord, ReplicaView
    from kvsim.serving.rules.contracts import Admission, Router
    from kvsim.trace.trace import Stop, Trace

__all__ = [
    "Admission",
    "EngineRequest",
    "KvsimError",
    "Leaf",
    "Policy",
    "PrefixRecord",
    "ReplicaView",
    "Request",
    "Router",
    "Stop",
    "Trace",
    "bill",
    "calibrate",
    "curve",
    "diagnose",
    "evaluate",
    "explain",
    "fit",
    "load",
    "run",
    "simulate",
    "sweep",
]

_HOMES = {
    "Admission": "serving.rules.contracts",
    "EngineRequest": "serving.rules._views",
    "KvsimError": "errors",
    "Leaf": "policy.views",
    "Policy": "policy.contract",
    "PrefixRecord": "serving.rules._views",
    "ReplicaView": "serving.rules._views",
    "Request": "policy.views",
    "Router": "serving.rules.contracts",
    "Stop": "trace.trace",
    "Trace": "trace.trace",
    "bill": "api.bill",
    "calibrate": "api.calibrate",
    "curve": "api.curve",
    "diagnose": "api.diagnose",
    "evaluate": "api.evaluate",
    "explain": "api.explain",
    "fit": "api.fit",
    "load": "api.load",
    "run": "api.run",
    "simulate": "api.simulate",
    "sweep": "api.sweep",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"kvsim.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the folder `sweep` would otherwise put it in the place of the function `sweep`.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
