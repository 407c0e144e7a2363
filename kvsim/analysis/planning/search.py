"""Finds the cheapest design that keeps a target: by branch and bound on short runs, and then on fresh seeds.

Each round asks of every layout only whether it keeps the target for less than the best so far. That takes a few
short runs, at the largest size that costs less. Levers are tuned only on the nearest misses.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from kvsim.analysis.planning.designs import MEMORY_STEPS, Design, Family, Space
from kvsim.analysis.planning.runs import SHORT, Run, Runs
from kvsim.analysis.search import boundary
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow

# Added to the command's seed. No run that guides the search has any of these.
FRESH_SEEDS = range(101, 106)
_STANDARD_DEVIATIONS = 3
# As multiples of the strain at which a short run is taken to keep the target.
_EASY, _COMFORTABLE, _OUT_OF_REACH, _FAR_OFF = 0.5, 0.7, 1.3, 3
_MISSES_TUNED, _TUNING_ROUNDS, _CLEAR_GAIN = 2, 2, 0.96
# More workers do not speed up a request that has one to itself.
IDLE = 0.25
_CHEAPER = 0.999
# Not the number of cores, so that every machine finds the same plans.
FAMILIES_AT_ONCE = 16
_BALANCING_ROUTER = "dynamo"


def holds(runs: Runs, setup: Setup) -> bool:
    """Whether it keeps the target on every fresh seed, with room for how much seeds differ."""
    for count in (2, len(FRESH_SEEDS)):
        strains = runs.strains(Run(setup, seed=seed) for seed in FRESH_SEEDS[:count])
        if max(strains) > 1:
            return False
    return statistics.fmean(strains) + _STANDARD_DEVIATIONS * statistics.stdev(strains) <= 1


class _Miss(NamedTuple):
    """It rules out less of the same layout: behind any router, unless only a short run `of_one_router` missed."""

    design: Design
    of_one_router: bool = False

    def rules_out(self, other: Design) -> bool:
        own = self.design
        if self.of_one_router and dict(own.choices).get("router") != dict(other.choices).get("router"):
            return False
        return other.workers <= own.workers and other.memory <= own.memory


class _Probe(NamedTuple):
    """The least strain of a layout's short runs within a budget."""

    budget: float
    strain: float


@dataclass(eq=False)
class Search:
    """`cost` must rise with workers and memory. `hopeful` is the latest best of the short runs."""

    space: Space
    cost: Callable[[Design], float]
    hopeful: Design | None = None
    best: Design | None = None
    strains: dict[Design, float] = field(default_factory=dict)
    _misses: dict[Family, list[_Miss]] = field(default_factory=dict)
    _probes: dict[Family, _Probe] = field(default_factory=dict)
    _tuned: dict[Family, Design] = field(default_factory=dict)
    _lead: Design | None = None
    _short_to_full: list[float] = field(default_factory=list)

    def within(self, space: Space) -> "Search":
        """A search of a part of this space. What was too small here is too small there."""
        misses = {family: list(own) for family, own in self._misses.items()}
        return Search(space, self.cost, _misses=misses, _short_to_full=self._short_to_full)

    def cheapest(self, families: Sequence[Family], first_budget: float, below: float = math.inf) -> Design | None:
        """`first_budget` is a guess at its cost, which is doubled until something keeps the target."""
        self.best = self.hopeful = None
        while hopeful := self._screen(families, first_budget, below):
            if (design := self._settle(hopeful)) and self.cost(design) <= below:
                self.best, below = design, _CHEAPER * self.cost(design)
        self.best = self.best and self._simplest(self.best)
        return self.best

    def nearest_miss(self) -> Design | None:
        """The cheapest of those that came about as near as any."""
        least = min(self.strains.values(), default=0)
        return min(
            (each for each, strain in self.strains.items() if strain <= 1.05 * least), key=self.cost, default=None
        )

    @property
    def _bar(self) -> float:
        """Short runs all play the same sessions, so they share their luck. Full runs show how much that is."""
        return min(max(statistics.median(self._short_to_full or [1]), 0.7), 1.5)

    def _short(self, designs: Iterable[Design]) -> dict[Design, float]:
        built = [each for each in dict.fromkeys(designs) if self.space.build(each)]
        strains = self.space.runs.strains(Run(self.space.setup(each), SHORT) for each in built)
        self.strains |= (found := dict(zip(built, strains, strict=True)))
        return {design: strain / self._bar for design, strain in found.items()}

    def _is_ruled_out(self, design: Design) -> bool:
        return any(miss.rules_out(design) for miss in self._misses.get(design.family, ()))

    def _screen(self, families: Sequence[Family], budget: float, below: float) -> Design | None:
        """The cheapest that keeps the target in a short run."""
        budget, hopeful = budget if below == math.inf else below, None
        while not (found := self._under(families, budget)):
            if budget >= below or not (families := [each for each in families if self._may_grow(each, budget)]):
                return None
            budget *= 2
        while found:
            self.hopeful = hopeful = self._shrunk(found)
            found = self._under(families, _CHEAPER * self.cost(hopeful))
        return hopeful

    def _may_grow(self, family: Family, budget: float) -> bool:
        if not (largest := self._own_probes(family, budget)):
            return bool(self.space.build(self._start(family)))
        if largest[-1].workers == family.most and largest[-1] == self.space.with_memory(largest[-1], MEMORY_STEPS):
            return False
        ((design, strain),) = self._short(largest[-1:]).items()
        return strain <= _OUT_OF_REACH or self._row(design).measures.busy_share > IDLE

    def _row(self, design: Design) -> SimulationRow:
        return self.space.runs.rows([Run(self.space.setup(design), SHORT)])[0]

    def _start(self, family: Family) -> Design:
        """With the levers as they were tuned for it, or else for the layout that leads."""
        usual = self.space.usual(family)
        led = self._lead and replace(usual, choices=self._lead.choices, memory_lever=self._lead.memory_lever)
        options = (self._tuned.get(family), led, usual, usual.choosing("speculation", None))
        return next(
            (each for each in options if each and self.space.build(replace(each, workers=family.fewest))), usual
        )

    def _buys(self, budget: float, design: Design) -> bool:
        return bool(self.space.build(design)) and self.cost(design) <= budget

    def _affordable(self, start: Design, budget: float) -> list[Design]:
        """The most workers, with what memory is left to pay for; and the most that have all the memory they hold."""
        family = start.family

        def sized(extra: int, memory: int) -> Design:
            return self.space.with_memory(replace(start, workers=family.fewest + extra - 1), memory)

        fits = partial(self._buys, budget)
        if not fits(sized(1, 0)):
            return []
        sizes = family.most - family.fewest + 1
        guess = int(budget / self.cost(sized(1, 0)) * family.fewest) - family.fewest + 1
        most = boundary(lambda extra: fits(sized(extra, 0)), sizes, guess)[0]
        roomy = boundary(lambda extra: fits(sized(extra, MEMORY_STEPS)), most, most)[0]
        largest = next(filter(fits, (sized(most, memory) for memory in range(MEMORY_STEPS, -1, -1))))
        return [largest, sized(roomy, MEMORY_STEPS)] if 0 < roomy < most else [largest]

    def _own_probes(self, family: Family, budget: float) -> list[Design]:
        return self._affordable(self._start(family), budget)

    def _pooled_probes(self, family: Family, budget: float) -> list[Design]:
        """A pool frees the router to balance the load. Neither gains by itself, so tuning would not find the pair."""
        if not self.space.is_free("shared_pool"):
            return []
        start = replace(self.space.usual(family), memory_lever="shared_pool")
        start = start.choosing("router", _BALANCING_ROUTER) if self.space.is_free("router") else start
        return [each for each in self._affordable(start, budget) if each.memory and each.memory_lever == "shared_pool"]

    def nearest_first(self, families: Iterable[Family], budget: float) -> list[Family]:
        """Those that the budget buys, by their last probes. One that had none counts as a near miss."""

        def is_affordable(family: Family) -> bool:
            return self._buys(budget, replace(self._start(family), workers=family.fewest, memory=0))

        unknown = _Probe(0, _OUT_OF_REACH)
        return sorted(filter(is_affordable, families), key=lambda each: self._probes.get(each, unknown).strain)

    def _probe(self, designs: Iterable[Design], budget: float) -> dict[Design, float]:
        strains = self._short(design for design in designs if not self._is_ruled_out(design))
        for design, strain in strains.items():
            last = self._probes.get(family := design.family)
            if not last or last.budget != budget or strain < last.strain:
                self._probes[family] = _Probe(budget, strain)
            if strain > _FAR_OFF:
                self._misses.setdefault(family, []).append(_Miss(design, of_one_router=True))
        return strains

    def _under(self, families: Sequence[Family], budget: float) -> Design | None:
        """Any that keeps the target in a short run, within the budget.

        That lowers the budget for all the others, so the nearest go first. Only they get another try with no more
        money after a clear miss, in case the levers that were tuned since then help.
        """

        def missed_clearly(family: Family) -> bool:
            last = self._probes.get(family)
            return last is not None and last.budget >= budget and last.strain > _OUT_OF_REACH

        nearest, strains = self.nearest_first(families, budget), dict[Design, float]()
        tried = nearest[:FAMILIES_AT_ONCE] + [each for each in nearest[FAMILIES_AT_ONCE:] if not missed_clearly(each)]
        for first in range(0, len(tried), FAMILIES_AT_ONCE):
            batch = tried[first : first + FAMILIES_AT_ONCE]
            for probes in (self._own_probes, self._pooled_probes):
                strains |= self._probe((design for family in batch for design in probes(family, budget)), budget)
                if strains and strains[best := min(strains, key=strains.__getitem__)] <= 1:
                    return best
        ranked = sorted(strains, key=strains.__getitem__)
        # The nearest is tuned however far off it is, since a router that does not suit the traffic spoils them all.
        for design in ranked[:_MISSES_TUNED]:
            if design is ranked[0] or strains[design] <= _FAR_OFF:
                tuned = self._tune(design, budget)
                if self._short([tuned])[tuned] <= 1 and not self._is_ruled_out(tuned):
                    return tuned
        return None

    def _tune(self, design: Design, budget: float) -> Design:
        """Moves each lever by itself, and then all that gained together."""
        for _ in range(_TUNING_ROUNDS):
            if (own := self._short([design])[design]) <= _EASY:
                break
            neighbours = self.space.neighbours(design)
            strains = self._short(each for group in neighbours.values() for each in group if self.cost(each) <= budget)
            gains, together = [], design
            for name, group in neighbours.items():
                best = min((each for each in group if each in strains), key=strains.__getitem__, default=None)
                if best and strains[best] < _CLEAR_GAIN * own:
                    gains.append(best)
                    together = _with_the_move(together, name, best)
            if not gains:
                break
            strains = self._short([*gains, together] if self._buys(budget, together) else gains)
            design = min(strains, key=strains.__getitem__)
            # Another round would gain less than this one.
            if strains[design] ** 2 / own > _OUT_OF_REACH:
                break
        self._tuned[design.family] = design
        if not self._lead or self._short([design])[design] <= 1:
            self._lead = design
        return design

    def _shrunk(self, design: Design) -> Design:
        def passes(each: Design) -> bool:
            return not self._is_ruled_out(each) and self._short([each]).get(each, math.inf) <= 1

        def fewer(by: int) -> Design:
            return self.space.with_memory(replace(design, workers=design.workers - by), design.memory)

        if spare := design.workers - design.family.fewest:
            design = fewer(boundary(lambda by: passes(fewer(by)), spare)[0])
        return next(filter(passes, (self.space.with_memory(design, steps) for steps in range(design.memory))), design)

    def _settle(self, hopeful: Design) -> Design | None:
        """It, or failing that the same with all the memory that it holds, if that keeps the target at full length."""
        runs = self.space.runs
        for untuned in dict.fromkeys([hopeful, self.space.with_memory(hopeful, MEMORY_STEPS)]):
            setup = self.space.setup(design := self._tune(untuned, self.cost(untuned)))
            if 1 / _FAR_OFF < (full := runs.strain(Run(setup))) < _FAR_OFF:
                self._short_to_full.append(self.strains[design] / full)
            if full <= 1 and holds(runs, setup):
                return design
            self._misses.setdefault(design.family, []).append(_Miss(untuned))
        return None

    def _simplest(self, design: Design) -> Design:
        """Without the levers that it does not need, those that may change answers first. A router always stays."""
        built, simple = self.space.build(design), design
        assert built
        bar = max(self._short([design])[design] / _CLEAR_GAIN, _COMFORTABLE)
        for lever in sorted(built.changes, key=lambda name: not built.changes[name].may_change_quality):
            without = simple.choosing(lever, None)
            if lever != "router" and without != simple and self._short([without]).get(without, math.inf) <= bar:
                simple = without
        return simple if holds(self.space.runs, self.space.setup(simple)) else design


def _with_the_move(design: Design, name: str, moved: Design) -> Design:
    if name == "memory":
        return replace(design, memory_lever=moved.memory_lever)
    if name == "prefill_share":
        return replace(design, prefill_share=moved.prefill_share)
    return design.choosing(name, dict(moved.choices).get(name))
