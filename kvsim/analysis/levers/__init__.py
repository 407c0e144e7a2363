"""The list of everything that an operator could change, shared by `diagnose`, `fit` and `plan`.

To add a lever, write a function in `changes.py` that returns its candidates, and add an entry here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvsim.analysis.levers import changes
from kvsim.analysis.levers.changes import Change
from kvsim.serving.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class Lever:
    """One kind of change that an operator could make to a service, such as adding host memory."""

    name: str
    meaning: str = ""
    """A sentence that explains the lever to a report's reader."""
    setting: str
    """The field of `Setup` that the lever changes."""
    candidates: Callable[[Scenario], list[Change]]
    """Returns the values worth trying on a service, the cheapest or most widely available first. There may be none."""
    for_a_target: bool = False
    """True if the lever trades one latency for another, so that only a search for a latency target tries it."""

    def changes(self, today: Scenario) -> list[Change]:
        """Return the candidates for this service. One that is already in use stays in the list, with no settings."""
        current = {self.setting: getattr(today.engine.setup, self.setting)}
        return [
            replace(change, settings={}, note="Already in use.") if change.settings == current else change
            for change in self.candidates(today)
        ]


_LEVERS = (
    Lever(
        name="better_policy",
        meaning="The eviction policy picks what a full cache forgets.",
        setting="policy",
        candidates=changes.policies,
    ),
    Lever(
        name="admission",
        meaning="The admission rule picks which waiting request starts next.",
        setting="admission",
        candidates=changes.admissions,
    ),
    Lever(
        name="host_memory",
        meaning="Conversations that leave the GPUs wait in the server's RAM, and are loaded instead of recomputed.",
        setting="host_memory",
        candidates=changes.host_memories,
    ),
    Lever(
        name="write_back",
        meaning="Host memory gets a block only when the GPUs evict it, and so spends no room on copies of theirs.",
        setting="write_policy",
        candidates=changes.write_back,
    ),
    Lever(
        name="fp8_kv",
        meaning="The cache keeps 8-bit numbers, so the same memory holds more conversations.",
        setting="kv_dtype",
        candidates=changes.fp8_cache,
    ),
    Lever(
        name="retention_interval",
        meaning="This model resumes a prompt only at a checkpoint. Keeping more of them saves work, and takes room.",
        setting="prefix_cache_retention_interval",
        candidates=changes.retention_intervals,
    ),
    Lever(
        name="more_replicas",
        meaning="A replica is one more copy of the model, on GPUs of its own.",
        setting="replicas",
        candidates=changes.more_replicas,
    ),
    Lever(
        name="router",
        meaning="The router picks a replica for each request.",
        setting="router",
        candidates=changes.routers,
    ),
    Lever(
        name="shared_pool",
        meaning="The servers' RAM is one cache, which every replica can load from.",
        setting="shared_pool",
        candidates=changes.shared_pools,
    ),
    Lever(
        name="speculation",
        meaning="The model drafts several tokens, and checks them in one step.",
        setting="speculative_tokens",
        candidates=changes.speculation,
    ),
    Lever(
        name="api_servers",
        meaning="API servers tokenize each whole prompt, cached or not. With more of them, prompts queue less.",
        setting="api_server_count",
        candidates=changes.api_servers,
    ),
    Lever(
        name="rust_frontend",
        meaning="vLLM's Rust front end tokenizes a prompt several times as fast as its Python one.",
        setting="rust_frontend",
        candidates=changes.rust_frontend,
    ),
    Lever(
        name="expert_parallel",
        setting="enable_expert_parallel",
        candidates=changes.expert_parallel,
        for_a_target=True,
    ),
    Lever(
        name="max_num_seqs",
        setting="max_num_seqs",
        candidates=changes.sequence_limits,
        for_a_target=True,
    ),
)
LEVERS = {lever.name: lever for lever in _LEVERS}
