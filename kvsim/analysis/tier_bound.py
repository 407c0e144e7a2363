"""Bounds what an eviction policy could do in a tier: Belady's policy, replayed on the prompts that were written to it.

No policy could have held more of those prompts, in that order. But another policy would make requests finish at other
times, and so get another order. The bound thus says nothing of throughput or latency. Nor does it bound the tier's
`hit_tokens`, which count only the blocks that the GPU lacked.
"""

import numpy as np

from kvsim.policy.loader import builtin
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Rules, Schedule
from kvsim.serving.engine.serve import WrittenPrompts, serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.scenario import Scenario
from kvsim.serving.tiers import TIERS, Tier
from kvsim.sizes import UNLIMITED
from kvsim.trace.chains import Chains
from kvsim.trace.trace import Trace


def tier_bounds(scenario: Scenario) -> dict[str, float | None]:
    """Simulate the scenario, and return `TIER_held_share` and `TIER_belady_share` for each kind of tier.

    Both are shares of the blocks that a prompt brought to the tier again: those that it still held, and those that it
    would have held under Belady's policy. They cover all replicas, and the warm-up too. They are None if there is no
    such tier, or no such block.
    """
    shares = dict.fromkeys(f"{kind.name}_{name}_share" for kind in TIERS for name in ("held", "belady"))
    if not scenario.engine.tiers:
        return shares
    served = serve(scenario.workload, scenario.engine, scenario.load, scenario.seed, keep_written=True)
    for tier, logs in served.written_prompts.items():
        capacity = _room(scenario.engine.entry, tier)
        counts_by_cache = [_counts(served.trace, written, capacity) for written in logs]
        num_repeated, num_held, num_belady = np.sum(counts_by_cache, axis=0)
        if num_repeated:
            shares[f"{tier.kind.name}_held_share"] = float(num_held / num_repeated)
            shares[f"{tier.kind.name}_belady_share"] = float(num_belady / num_repeated)
    return shares


def _room(engine: Engine, tier: Tier) -> int:
    """Return the most blocks that one of the tier's caches can hold. Under write-back, the GPU's blocks count too."""
    blocks = engine.blocks_per_cache(tier)
    return min(blocks + engine.rank_capacity, UNLIMITED) if tier.writes_back else blocks


def _counts(trace: Trace, written: WrittenPrompts, capacity: int) -> np.ndarray:
    """Return how many of one cache's blocks were written again, how many of those it held, and how many Belady does."""
    if not written.chains.length.any():
        return np.zeros(3, np.int64)
    chains = written.chains.balanced()
    repeated_blocks = chains.reuse.seen_blocks
    # A block that came as an answer is left out the first time, since Belady's policy is given prompts alone.
    held_blocks = np.minimum(written.held_blocks, repeated_blocks)
    schedule = Schedule(_one_after_another(trace, chains), Rules(hold="none"))
    belady_blocks = replay(schedule, builtin("belady"), capacity).hit_blocks
    return np.array([blocks.sum(dtype=np.int64) for blocks in (repeated_blocks, held_blocks, belady_blocks)])


def _one_after_another(trace: Trace, chains: Chains) -> Trace:
    """Return a trace of these prompts, in order. Its other columns repeat the first request's, and play no part."""
    num_prompts = len(chains.length)
    return trace.take(
        np.zeros(num_prompts, int),
        chains=chains,
        arrival=np.arange(num_prompts, dtype=trace.arrival.dtype),
        input_tokens=chains.length.astype(trace.input_tokens.dtype) * trace.block_size,
    )
