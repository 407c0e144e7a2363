"""The one list of what an operator could change. A new lever is an entry here, and its function beside this file."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvsim.analysis.levers import changes
from kvsim.analysis.levers.changes import Change
from kvsim.serving.scenario import Scenario


@dataclass(frozen=True)
class Lever:
    """It moves the field `setting` of `Setup`, and `candidates` lists the values worth trying, the
    cheapest or most widely available first. It may find nothing to try.
    One that is `for_a_target` trades one latency for another, so only a search for a target tries it.
    """

    name: str
    meaning: str = ""
    setting: str = ""
    candidates: Callable[[Scenario], list[Change]] = lambda today: []
    for_a_target: bool = False

    def changes(self, today: Scenario) -> list[Change]:
        """A candidate that is in use stays in the list, and changes nothing."""

        def in_use(change: Change) -> bool:
            return change.settings == {self.setting: getattr(today.engine.setup, self.setting)}

        return [
            replace(each, settings={}, note="Already in use.") if in_use(each) else each
            for each in self.candidates(today)
        ]


_LEVERS = (
    Lever(
        "better_policy",
        "The eviction policy picks what a full cache forgets.",
        "policy",
        changes.policies,
    ),
    Lever("admission", "The admission rule picks which waiting request starts next.", "admission", changes.admissions),
    Lever(
        "host_memory",
        "Conversations that leave the GPUs wait in the server's RAM, and are loaded instead of recomputed.",
        "host_memory",
        changes.host_memories,
    ),
    Lever(
        "fp8_kv",
        "The cache keeps 8-bit numbers, so the same memory holds more conversations.",
        "kv_dtype",
        changes.fp8_cache,
    ),
    Lever(
        "retention_interval",
        "This model resumes a prompt only at a checkpoint. Keeping more of them saves work, and takes room.",
        "prefix_cache_retention_interval",
        changes.retention_intervals,
    ),
    Lever(
        "more_replicas",
        "A replica is one more copy of the model, on GPUs of its own.",
        "replicas",
        changes.more_replicas,
    ),
    Lever("router", "The router picks a replica for each request.", "router", changes.routers),
    Lever(
        "shared_pool",
        "The servers' RAM is one cache, which every replica can load from.",
        "shared_pool",
        changes.shared_pools,
    ),
    Lever(
        "speculation",
        "The model drafts several tokens, and checks them in one step.",
        "speculative_tokens",
        changes.speculation,
    ),
    Lever("expert_parallel", "", "enable_expert_parallel", changes.expert_parallel, for_a_target=True),
    Lever("max_num_seqs", "", "max_num_seqs", changes.sequence_limits, for_a_target=True),
)
LEVERS = {lever.name: lever for lever in _LEVERS}
