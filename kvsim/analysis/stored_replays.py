"""Saves the replays of built-in policies on disk, so that the next evaluation on the same trace need not repeat them.

An entry holds counts and nothing else of the trace: no prompt, no block id and no name. It only ever saves time. If
it is missing, damaged or cannot be written, the policy is simply replayed.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from kvsim.analysis.digests import build_digest, digest, edited_since_import, factory_digest, scenario_digest
from kvsim.errors import KvsimError
from kvsim.files import atomic_path, cache_folder
from kvsim.policies import BUILT_IN, FOR_CHECKPOINTS
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplayMeasures, ReplayScenario
from kvsim.specs import parse_spec

# One evaluation saves about 200 entries, of a few kilobytes each.
MAX_ENTRIES = 10_000
# The keys cover all of kvsim. Hashing it takes milliseconds, and a list of the folders that matter could go stale.
_CODE = (".",)

# The blocks that each request hit, and the measures.
Outcome = tuple[np.ndarray, ReplayMeasures]


@dataclass(frozen=True, kw_only=True)
class _Entry:
    measures: ReplayMeasures
    missed_blocks: bytes
    """By request, the blocks that an unlimited cache would also have hit. Most are 0, so they compress well."""


def code_is_as_imported() -> bool:
    """Return whether the code on disk, which the keys are made from, is surely the code that is running."""
    return not edited_since_import(_CODE)


def can_be_stored(factory: PolicyFactory) -> bool:
    """Return whether a policy ships with kvsim. Any other may depend on files or state that no key can cover."""
    name, _ = parse_spec(factory.name)
    return factory.is_builtin and name in (*BUILT_IN, FOR_CHECKPOINTS)


class StoredReplays:
    """The saved replays of one scenario with one seed."""

    def __init__(self, scenario: ReplayScenario, seed: int) -> None:
        self._schedule = scenario.schedule
        self._key = digest(build_digest(_CODE), np.__version__, scenario_digest(scenario), seed)

    def load(self, factory: PolicyFactory, capacity: int) -> Outcome | None:
        """Return the outcome of a policy's replay at a capacity, or None if it has not been saved."""
        try:
            packed = zlib.decompress(self._path(factory, capacity).read_bytes())
            entry = msgspec.msgpack.decode(packed, type=_Entry)
        except (OSError, zlib.error, msgspec.DecodeError):
            return None
        return self._schedule.ceiling_blocks - np.frombuffer(entry.missed_blocks, np.int32), entry.measures

    def save(self, factory: PolicyFactory, capacity: int, outcome: Outcome) -> None:
        """Save the outcome of a policy's replay at a capacity."""
        hit_blocks, measures = outcome
        missed_blocks = (self._schedule.ceiling_blocks - hit_blocks).astype(np.int32)
        packed = msgspec.msgpack.encode(_Entry(measures=measures, missed_blocks=missed_blocks.tobytes()))
        with suppress(OSError, KvsimError), atomic_path(self._path(factory, capacity)) as scratch:
            scratch.write_bytes(zlib.compress(packed, level=1))

    def _path(self, factory: PolicyFactory, capacity: int) -> Path:
        return _folder() / f"{digest(self._key, factory_digest(factory), capacity)}.replay"


def delete_oldest_replays() -> None:
    """Delete the oldest entries, so that at most MAX_ENTRIES are left."""
    entries = list(_folder().glob("*.replay"))
    if len(entries) <= MAX_ENTRIES:
        return
    # Another process may be deleting them too.
    with suppress(OSError):
        entries.sort(key=lambda entry: entry.stat().st_mtime)
        for entry in entries[:-MAX_ENTRIES]:
            entry.unlink()


def _folder() -> Path:
    return cache_folder() / "kvsim-replays"
