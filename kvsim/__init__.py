"""kvsim: a trace simulator for the prefix (KV) caches of LLM serving.

The names in `__all__` are the public API. Each is imported on first use, so that the command starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvsim.version import __version__ as __version__

if TYPE_CHECKING:
    from kvsim.api.bill import bill as bill
    from kvsim.api.calibrate import calibrate as calibrate
    from kvsim.api.curve import curve as curve
    from kvsim.api.diagnose import diagnose as diagnose
    from kvsim.api.evaluate import evaluate as evaluate
    from kvsim.api.explain import explain as explain
    from kvsim.api.fit import fit as fit
    from kvsim.api.load import load as load
    from kvsim.api.plan import plan as plan
    from kvsim.api.run import run as run
    from kvsim.api.simulate import simulate as simulate
    from kvsim.api.sweep import sweep as sweep
    from kvsim.errors import KvsimError as KvsimError
    from kvsim.policy.contract import Policy as Policy
    from kvsim.policy.views import Leaf as Leaf
    from kvsim.policy.views import Request as Request
    from kvsim.serving.rules._per_replica import PerReplica as PerReplica
    from kvsim.serving.rules._views import EngineRequest as EngineRequest
    from kvsim.serving.rules._views import PrefixRecord as PrefixRecord
    from kvsim.serving.rules._views import Replicas as Replicas
    from kvsim.serving.rules._views import ReplicaView as ReplicaView
    from kvsim.serving.rules.contracts import Admission as Admission
    from kvsim.serving.rules.contracts import Router as Router
    from kvsim.trace.trace import Stop as Stop
    from kvsim.trace.trace import Trace as Trace

_FUNCTIONS = "bill calibrate curve diagnose evaluate explain fit load plan run simulate sweep"
_CLASSES = {
    "errors": "KvsimError",
    "policy.contract": "Policy",
    "policy.views": "Leaf Request",
    "serving.rules._per_replica": "PerReplica",
    "serving.rules._views": "EngineRequest PrefixRecord Replicas ReplicaView",
    "serving.rules.contracts": "Admission Router",
    "trace.trace": "Stop Trace",
}
_HOMES = {name: home for home, names in _CLASSES.items() for name in names.split()}
_HOMES |= {name: f"api.{name}" for name in _FUNCTIONS.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"kvsim.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
