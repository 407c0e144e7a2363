"""Whether any one lever would make a set-up keep its target, from a short run of each."""

from dataclasses import dataclass, replace

from kvsim.analysis.planning.designs import MEMORY_LEVERS, MEMORY_STEPS, Design, Family, Space
from kvsim.analysis.planning.runs import SHORT, Run, Runs
from kvsim.provenance import repeating_flags
from kvsim.serving.config import Setup


@dataclass(frozen=True)
class SingleChange:
    """A lever's best candidate. `strain` is the worst latency as a multiple of its target."""

    lever: str
    words: str
    may_change_quality: bool
    agents: int | None
    strain: float
    flags: list[str]


def single_changes(runs: Runs, setup: Setup) -> list[SingleChange]:
    """Those that clearly gain, the most first. They take no GPU, and leave the router as it is."""
    space = Space(runs, {"router", *["max_num_seqs"] * (not runs.target.ttft)})
    today = Design(Family(setup, setup.replicas, setup.replicas), setup.replicas)
    designs = [each for group in space.neighbours(today).values() for each in group]
    designs += [replace(today, memory=MEMORY_STEPS, memory_lever=lever) for lever in MEMORY_LEVERS]
    built = [each for each in map(space.build, designs) if each and each.changes]
    own, *strains = runs.strains(Run(each, SHORT) for each in (setup, *(each.scenario.setup for each in built)))
    best: dict[str, SingleChange] = {}
    for strain, (scenario, changes) in sorted(zip(strains, built, strict=True), key=lambda pair: pair[0]):
        ((lever, change),) = changes.items()
        flags = repeating_flags(runs.workload.trace, scenario.seed, scenario.setup.given())
        if strain < 0.9 * own:
            best.setdefault(
                lever, SingleChange(lever, change.words, change.may_change_quality, setup.agents, strain, flags)
            )
    return list(best.values())
