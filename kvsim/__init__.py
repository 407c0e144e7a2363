"""kvsim: a trace simulator for the prefix (KV) caches of LLM serving.

The names in `__all__` are the public API. Each is imported on first use, so that `import kvsim` costs almost nothing.
Editors and type checkers read them from `__init__.pyi`, which `make stub` writes.
"""

from importlib import import_module

from kvsim.version import __version__ as __version__

_MODULE_OF = {
    "bill": "kvsim.api.bill",
    "calibrate": "kvsim.api.calibrate",
    "curve": "kvsim.api.curve",
    "diagnose": "kvsim.api.diagnose",
    "evaluate": "kvsim.api.evaluate",
    "explain": "kvsim.api.explain",
    "fit": "kvsim.api.fit",
    "load": "kvsim.api.load",
    "plan": "kvsim.api.plan",
    "run": "kvsim.api.run",
    "simulate": "kvsim.api.simulate",
    "sweep": "kvsim.api.sweep",
    "KvsimError": "kvsim.errors",
    "CacheTier": "kvsim.policy.contract",
    "Policy": "kvsim.policy.contract",
    "Leaf": "kvsim.policy.views",
    "Request": "kvsim.policy.views",
    "Admission": "kvsim.policy.rule_contracts",
    "Router": "kvsim.policy.rule_contracts",
    "EngineRequest": "kvsim.policy.rule_views",
    "PerReplica": "kvsim.policy.rule_views",
    "PrefixRecord": "kvsim.policy.rule_views",
    "Replicas": "kvsim.policy.rule_views",
    "ReplicaView": "kvsim.policy.rule_views",
    "Stop": "kvsim.trace.trace",
    "Trace": "kvsim.trace.trace",
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    """Import a public name. It is then kept in the module, so that Python does not call this again for it."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
    value = getattr(import_module(_MODULE_OF[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
