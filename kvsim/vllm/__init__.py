"""Runs kvsim's eviction policies and admission rules inside a real vLLM. docs/vllm.md is the user's guide.

    vllm serve MODEL --scheduler-cls kvsim.vllm.Scheduler --additional-config '{"kvsim": {"policy": "adaptive"}}'

This is the third driver of the cache, beside `replay/` and `serving/`. vLLM keeps all of its own accounting. A
*mirror*, which is an ordinary kvsim cache, is told of every request, and names the blocks that vLLM should give up.

    scheduler.py, host.py     attach to vLLM, and are the only modules that touch its state
      tracker.py              follows each request, and tells the four parts below
        _mirror.pyx           the cache and its policy, behind block hashes
        admission.py          the admission rule
        clients.py            sessions, agents and hints
        recording.py          the trace

Importing this package does not import vLLM.
"""

from importlib import import_module

from kvsim.errors import KvsimError

SCHEDULER_CLASS = "kvsim.vllm.Scheduler"
# The key in `--additional-config` under which the settings of `config.py` go.
CONFIG_KEY = "kvsim"
TESTED_VLLM = "0.36"
_CLASSES = {"Scheduler": "scheduler.PluginScheduler", "HostPolicy": "host.HostPolicy"}


def __getattr__(name: str) -> object:
    """Import a class that vLLM asks for by name. Raise if this vLLM's internals may not be those that it expects."""
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    version = import_module("vllm").__version__
    if not version.startswith(TESTED_VLLM + "."):
        raise KvsimError(
            f"kvsim's plug-in has been tested only with vLLM {TESTED_VLLM}, and this is {version}. "
            "It uses parts of the scheduler that change between releases"
        )
    module, class_name = _CLASSES[name].split(".")
    return getattr(import_module(f"{__name__}.{module}"), class_name)
