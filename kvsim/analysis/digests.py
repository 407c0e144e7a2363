"""Hashes of what a result depends on. A stored result is reused only while all of them are unchanged."""

import hashlib
import itertools
from functools import cache

from kvsim.files import code_files
from kvsim.ingest.parse_cache import arrays_of
from kvsim.policy.loader import PolicyFactory
from kvsim.policy.snapshot import Snapshot
from kvsim.replay.measures import ReplayScenario
from kvsim.trace.trace import Trace
from kvsim.version import IMPORTED_AT, __version__

# The folders and files whose code can change the result of a replay, and of a simulation.
_SHARED_CODE = ("trace", "cache", "policy", "models", "stats.py")
REPLAY_CODE = (*_SHARED_CODE, "replay")
SIMULATION_CODE = (*_SHARED_CODE, "serving")


def digest(*parts: object) -> str:
    """Return a short hash of some values: of the bytes of arrays, and of the `repr` of anything else."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode())
    return hasher.hexdigest()[:24]


@cache
def source_digest(folders: tuple[str, ...]) -> str:
    """Return a hash of the source in these folders. It is equal on every machine that has the same kvsim."""
    files = code_files(*folders, suffixes=(".py", ".pyx", ".pxd"))
    return digest(__version__, *(file.read_text("utf-8") for file in files))


@cache
def build_digest(folders: tuple[str, ...]) -> str:
    """Return a hash of the source and the compiled code in these folders. It may differ from one build to the next."""
    return digest(source_digest(folders), *(memoryview(file.read_bytes()) for file in code_files(*folders)))


def edited_since_import(folders: tuple[str, ...]) -> bool:
    """Return whether any code in these folders has changed on disk since kvsim was imported, as under a notebook."""
    return any(file.stat().st_ctime > IMPORTED_AT for file in code_files(*folders))


def trace_digest(trace: Trace) -> str:
    """Return a hash of a trace's requests, which does not depend on its name or on the files that it came from."""
    names_and_arrays = itertools.chain.from_iterable(arrays_of(trace).items())
    return digest(*names_and_arrays, trace.block_size, trace.tool_names, trace.model_names, trace.origin.synthetic)


def scenario_digest(scenario: ReplayScenario) -> str:
    """Return a hash of a replay's trace, its rules and its warm-up."""
    return digest(trace_digest(scenario.schedule.trace), scenario.schedule.rules, scenario.skip)


def factory_digest(factory: PolicyFactory) -> str:
    """Return a hash of a policy's source files and its parameters."""
    assert isinstance(factory.source, Snapshot)
    return digest(factory.source.digest, sorted(factory.settings.items()))
