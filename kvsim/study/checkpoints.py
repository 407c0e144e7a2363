"""Models with window or recurrent layers: what do more checkpoints buy, and what does dropping superseded ones?"""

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

# A model with windows and one with states, and their retention intervals in blocks.
INTERVALS = {"gemma-3-27b": (1024, 256, 64), "qwen3.5-27b": (16, 4, 1)}
# More checkpoints pay only with room to spare, so the largest cache is this many times that of light pressure.
ROOMY = 4


@dataclass(frozen=True)
class CheckpointRow:
    model: str
    pressure: str
    gib: int
    policy: str
    retention_interval: int
    checkpoints_share: float
    token_hit_rate: float | None
    computed_vs_lru: float


def _rows(trace: Trace, model: str) -> list[CheckpointRow]:
    scenario = ReplayScenario.of(trace, ReplayOptions(model=model))
    rules, usual = scenario.schedule.rules, pressure_capacities(scenario.schedule)
    sizes = {"heavy": usual["heavy"], "light": usual["light"], "slight": ROOMY * usual["light"]}
    assert rules.layout
    slot_gib, block = rules.layout.slot_bytes / 2**30, rules.layout.block_size
    lru, own = builtin("lru"), prepare(builtin(FOR_CHECKPOINTS), scenario.schedule, len(sizes) * len(trace))
    arms = [(lru, 0), *((lru, blocks * block) for blocks in INTERVALS[model]), (own, 0)]
    rows = []
    for pressure, size in sizes.items():
        computed = []
        for policy, interval in arms:
            result = replay(scenario.under(replace(rules, retention_interval=interval)).schedule, policy, size)
            measures, share = scenario.measure(result.hit_blocks), float(np.mean(result.checkpoint_slots)) / size
            computed.append(measures.computed_tokens)
            figures = share, measures.token_hit_rate, computed[-1] / computed[0]
            rows.append(CheckpointRow(model, pressure, round(size * slot_gib), policy.name, interval, *figures))
    return rows


def _span(rows: list[CheckpointRow]) -> str:
    ratios = [row.computed_vs_lru for row in rows]
    return f"{min(ratios):.3f} to {max(ratios):.3f}"


def checkpoints(data: StudyTrace) -> ExperimentResult[CheckpointRow] | None:
    """Only for a trace of agents' sessions, a third of which can be set apart."""
    if not data.trace.origin.own_clock:
        return None
    trace = held_out_third(data.trace)
    by_model = {model: _rows(trace, model) for model in INTERVALS}
    findings = [
        f"{model}: with a retention interval LRU computes {_span([row for row in rows if row.retention_interval])} "
        f"times the tokens that it does without. `{FOR_CHECKPOINTS}` computes "
        f"{_span([row for row in rows if row.policy == FOR_CHECKPOINTS])} times."
        for model, rows in by_model.items()
    ]
    method = (
        f"A replay of every third session ({trace.sessions:,}), which the design of `{FOR_CHECKPOINTS}` did not use. "
        "Gemma 3 has window layers and Qwen3.5 recurrent ones. `checkpoints share` is the part of the cache that "
        "checkpoints take, on average. `computed vs lru` counts all computed tokens, new content too, against LRU "
        "with no interval. `kvsim evaluate` gives intervals of confidence."
    )
    return ExperimentResult([row for rows in by_model.values() for row in rows], method, findings)
