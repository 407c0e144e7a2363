"""Measures what it gains to keep more checkpoints, or to drop superseded ones, in a hybrid model's cache."""

from dataclasses import dataclass, replace

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.policies import FOR_CHECKPOINTS
from kvsim.policy.loader import builtin
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.settings import ReplayOptions
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.study.leaderboard import held_out_third
from kvsim.trace.trace import Trace

# The retention intervals to try, in blocks, for a model with sliding windows and for one with recurrent states.
INTERVALS = {"gemma-3-27b": (1024, 256, 64), "qwen3.5-27b": (16, 4, 1)}
# More checkpoints pay only with room to spare, so the largest cache is this many times the one of light pressure.
LARGEST_CACHE_FACTOR = 4


@dataclass(frozen=True, kw_only=True)
class CheckpointRow:
    """One policy and retention interval, for one model and cache size.

    `retention_interval` is in tokens, and 0 means none. `checkpoints_share` is the mean share of the cache that
    checkpoints take. `computed_vs_lru` divides the computed tokens by those of LRU with no interval.
    """

    model: str
    pressure: str
    gib: int
    policy: str
    retention_interval: int
    checkpoints_share: float
    token_hit_rate: float | None
    computed_vs_lru: float


def checkpoints(data: StudyTrace) -> ExperimentResult[CheckpointRow] | None:
    """Compare the ways to keep checkpoints. Return None unless a third of the sessions can be replayed alone."""
    if not data.trace.origin.own_clock:
        return None
    trace = held_out_third(data.trace)
    rows = []
    findings = []
    for model in INTERVALS:
        model_rows = _replay_model(trace, model)
        with_interval = [row for row in model_rows if row.retention_interval]
        with_policy = [row for row in model_rows if row.policy == FOR_CHECKPOINTS]
        findings.append(
            f"With {model}, keeping more checkpoints makes LRU compute {_ratio_range(with_interval)} times as many "
            f"tokens, depending on the interval and the cache's size. Dropping superseded ones first "
            f"(`{FOR_CHECKPOINTS}`) makes that {_ratio_range(with_policy)} times."
        )
        rows += model_rows
    return ExperimentResult(
        question="A model with sliding windows or recurrent layers can resume a prefix only where it kept a "
        "checkpoint, and checkpoints take room in the cache. Does it pay to keep more of them? And does it pay to "
        "drop a checkpoint once later turns have superseded it?",
        findings=findings,
        method=[
            f"This replays every third session, {trace.sessions:,} in all, because those were not used to design "
            f"`{FOR_CHECKPOINTS}`. Gemma 3 has sliding-window layers, and Qwen3.5 has recurrent ones. The figures "
            "have no confidence intervals; `kvsim evaluate` gives those."
        ],
        rows=rows,
    )


def _replay_model(trace: Trace, model: str) -> list[CheckpointRow]:
    """Return a model's rows. At each size they are LRU, LRU with each interval, and the policy for checkpoints."""
    scenario = ReplayScenario.of(trace, ReplayOptions(model=model))
    rules = scenario.schedule.rules
    assert rules.layout
    gib_per_slot = rules.layout.slot_bytes / 2**30
    usual_sizes = pressure_capacities(scenario.schedule)
    size_by_pressure = {
        "heavy": usual_sizes["heavy"],
        "light": usual_sizes["light"],
        "slight": LARGEST_CACHE_FACTOR * usual_sizes["light"],
    }
    lru = builtin("lru")
    checkpoint_policy = prepare(builtin(FOR_CHECKPOINTS), scenario.schedule, len(size_by_pressure) * len(trace))
    policies_and_intervals = [
        (lru, 0),
        *((lru, num_blocks * rules.layout.block_size) for num_blocks in INTERVALS[model]),
        (checkpoint_policy, 0),
    ]

    rows = []
    for pressure, size in size_by_pressure.items():
        baseline_tokens = None
        for policy, interval in policies_and_intervals:
            schedule = scenario.under(replace(rules, retention_interval=interval)).schedule
            result = replay(schedule, policy, size)
            measures = scenario.measure(result.hit_blocks)
            if baseline_tokens is None:
                baseline_tokens = measures.computed_tokens
            rows.append(
                CheckpointRow(
                    model=model,
                    pressure=pressure,
                    gib=round(size * gib_per_slot),
                    policy=policy.name,
                    retention_interval=interval,
                    checkpoints_share=float(np.mean(result.checkpoint_slots)) / size,
                    token_hit_rate=measures.token_hit_rate,
                    computed_vs_lru=measures.computed_tokens / baseline_tokens,
                )
            )
    return rows


def _ratio_range(rows: list[CheckpointRow]) -> str:
    ratios = [row.computed_vs_lru for row in rows]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"
