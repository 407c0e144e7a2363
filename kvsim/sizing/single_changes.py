"""Finds which levers would, each by itself, bring a set-up nearer to its target."""

from dataclasses import dataclass, replace

from kvsim.analysis.confirmation import confirm
from kvsim.analysis.design_search.design import MEMORY_STEPS, Design, Layout
from kvsim.analysis.design_search.space import DesignSpace
from kvsim.analysis.runner import SHORT, Runner, Trial
from kvsim.provenance import repeating_flags
from kvsim.serving.config import Setup

# A lever is listed if it cuts latency to this share.
_CLEAR_GAIN = 0.9


@dataclass(frozen=True, kw_only=True)
class SingleChange:
    """The best value of one lever."""

    lever: str
    words: str
    may_change_quality: bool
    agents: int | None
    latency_over_target: float
    """The worst latency in a short simulation, as a multiple of its target."""
    keeps_target: bool
    """Whether the target is confirmed on fresh seeds."""
    flags: list[str]


def single_changes(runner: Runner, setup: Setup) -> list[SingleChange]:
    """Return the levers that clearly gain, the best first. None adds a GPU or changes the router."""
    pinned = {"router"}
    if not runner.target.ttft:
        # A limit on sequences keeps any TPOT by making requests queue, so it is tried only if TTFT has a target too.
        pinned.add("max_num_seqs")
    space = DesignSpace(runner, pinned)
    layout = Layout(setup=setup, fewest_workers=setup.replicas, most_workers=setup.replicas)
    today = Design(layout=layout, workers=setup.replicas)
    designs = [design for alternatives in space.alternatives(today).values() for design in alternatives]
    designs += [replace(today, memory_steps=MEMORY_STEPS, pools_memory=pooled) for pooled in (False, True)]
    designs = [design for design in designs if space.changes(design)]

    setups = [setup, *(space.setup(design) for design in designs)]
    trials = [Trial(candidate, length=SHORT) for candidate in setups]
    latency_today, *latencies = runner.latencies_over_target(trials)
    best: dict[str, SingleChange] = {}
    for latency, design in sorted(zip(latencies, designs, strict=True), key=lambda pair: pair[0]):
        ((lever, change),) = space.changes(design).items()
        if latency >= _CLEAR_GAIN * latency_today or lever in best:
            continue
        scenario = space.scenario(design)
        best[lever] = SingleChange(
            lever=lever,
            words=change.words,
            may_change_quality=change.may_change_quality,
            agents=setup.agents,
            latency_over_target=latency,
            keeps_target=latency <= 1 and confirm(runner, scenario.setup).keeps_target,
            flags=repeating_flags(runner.workload.trace, scenario.seed, scenario.setup.given()),
        )
    return list(best.values())
