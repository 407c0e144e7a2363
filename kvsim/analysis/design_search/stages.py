"""Finds the cheapest design that keeps a target.

The caller lists the layouts. The search then repeats three stages, each time with `max_cost` just under the cost of the
best design so far:

1. `most_promising` sizes each layout with short simulations, and picks the cheapest, or else the nearest miss.
2. `tune` sets that design's levers, also with short simulations.
3. `cheapest_confirmed` sizes it again at full length, and confirms it on fresh seeds.

A layout that fails the third stage is dropped. The stages know the simulator only through `Judge`, so that a formula
can stand in for it. They take latency to fall as workers or host memory are added.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kvsim.analysis.boundary import boundary
from kvsim.analysis.design_search.design import MEMORY_STEPS, Design

# A design must cost at most this share of the best so far to replace it.
CHEAPER = 0.995
# The search ends once this many layouts in a row have failed to beat the best design.
_MAX_FAILURES = 3
# Layouts are simulated in batches. This is not the number of cores, so that every machine finds the same design.
_LAYOUTS_AT_ONCE = 8

# These are latencies over target in a short simulation.
# Chance may explain a miss up to this, so a full-length simulation has to decide.
_WITHIN_REACH = 1.5
# Levers seldom rescue a miss past this.
_FAR_OFF = 3
# A design can do without a lever if it stays under this.
_COMFORTABLE = 0.7
# A lever must cut latency to this share to count as a gain.
_CLEAR_GAIN = 0.96


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What one simulation says of a design."""

    latency_over_target: float
    is_idle: bool = False
    """Whether requests mostly have a worker to themselves, so that more workers would not speed them up."""

    @property
    def is_hopeless(self) -> bool:
        return self.is_idle and self.latency_over_target > _WITHIN_REACH


class Judge(Protocol):
    """All that the search may ask about designs."""

    def cost(self, design: Design) -> float:
        """Return what a design costs, or infinity if it cannot be deployed. Workers and memory both add to it."""

    def alternatives(self, design: Design) -> dict[str, list[Design]]:
        """Return the designs that differ from this one in a single lever, by that lever's name."""

    def simplifications(self, design: Design) -> list[str]:
        """Return the levers of a design that it would be better to do without, the least welcome first."""

    def estimate(self, designs: Sequence[Design]) -> list[Estimate]:
        """Simulate each design briefly."""

    def measure(self, design: Design) -> Estimate:
        """Simulate a design once at full length."""

    def keeps_target(self, design: Design) -> bool:
        """Return whether a design keeps the target on fresh seeds."""


@dataclass(eq=False)
class Search:
    """One search. What it has found so far can be read at any time, since Ctrl-C may end it."""

    judge: Judge
    best: Design | None = None
    """The cheapest design that is confirmed."""
    unconfirmed: Design | None = None
    """The latest design that kept the target in a short simulation."""
    estimates: dict[Design, Estimate] = field(default_factory=dict)

    def cheapest(self, starts: Iterable[Design], max_cost: float = math.inf) -> Design | None:
        """Return the cheapest design within `max_cost` that keeps the target, or None.

        `starts` has a first guess for each layout.
        """
        by_layout = {start.layout: start for start in starts}
        failures = 0
        while failures < _MAX_FAILURES and (promising := self.most_promising(list(by_layout.values()), max_cost)):
            # The nearest miss is tuned however far off it is: a router that does not suit the traffic spoils them all.
            if failures and self._latency(promising) > _FAR_OFF:
                break
            confirmed = self.cheapest_confirmed(self.tune(promising, max_cost), max_cost)
            if confirmed:
                self.best = by_layout[confirmed.layout] = confirmed
                max_cost = CHEAPER * self.judge.cost(confirmed)
                failures = 0
            else:
                del by_layout[promising.layout]
                failures += 1
        if self.best:
            self.best = self.simplified(self.best)
        return self.best

    def nearest_miss(self) -> Design | None:
        """Return the cheapest of the designs that came about as near to the target as any."""
        least = min((estimate.latency_over_target for estimate in self.estimates.values()), default=0)
        near = [design for design, estimate in self.estimates.items() if estimate.latency_over_target <= 1.05 * least]
        return min(near, key=self.judge.cost, default=None)

    def most_promising(self, starts: Sequence[Design], max_cost: float) -> Design | None:
        """Return the cheapest design that keeps the target in a short simulation, or else the nearest miss.

        Once one layout is sized, the only question for another is whether it can do the same for less. That takes one
        or two simulations, at the largest sizes that cost less.
        """
        cheapest: Design | None = None
        misses: list[Design] = []
        unsized = list(starts)
        while unsized and max_cost == math.inf:
            start = unsized.pop(0)
            cheapest = self._cheapest_size(start, max_cost, self._estimate)
            if cheapest:
                max_cost = CHEAPER * self.judge.cost(cheapest)
            else:
                misses += [design for design in self.estimates if design.layout == start.layout]

        for first in range(0, len(unsized), _LAYOUTS_AT_ONCE):
            batch = unsized[first : first + _LAYOUTS_AT_ONCE]
            while probes := [design for start in batch for design in self._largest_sizes(start, max_cost)]:
                nearest = self._quickest(probes)
                smaller = self._latency(nearest) <= 1 and self._cheapest_size(nearest, max_cost, self._estimate)
                if not smaller:
                    misses.append(nearest)
                    break
                cheapest = smaller
                max_cost = CHEAPER * self.judge.cost(cheapest)

        if cheapest:
            self.unconfirmed = cheapest
        return cheapest or min(misses, key=self._latency, default=None)

    def tune(self, design: Design, max_cost: float) -> Design:
        """Return the design with the levers that make it quickest. Each lever in turn takes its best value."""
        for lever in self.judge.alternatives(design):
            alternatives = self.judge.alternatives(design).get(lever, [])
            affordable = [other for other in alternatives if self._buys(max_cost, other)]
            if affordable and self._latency(best := self._quickest(affordable)) < _CLEAR_GAIN * self._latency(design):
                design = best
        return design

    def cheapest_confirmed(self, design: Design, max_cost: float) -> Design | None:
        """Return the cheapest size of this design that keeps the target on fresh seeds, or None."""
        refused: list[Design] = []

        def at_full_length(sized: Design) -> Estimate:
            if any(sized.workers <= other.workers and sized.memory_steps <= other.memory_steps for other in refused):
                return Estimate(latency_over_target=math.inf, is_idle=self._estimate(sized).is_idle)
            if self._latency(sized) > _WITHIN_REACH:
                return self._estimate(sized)
            return self.judge.measure(sized)

        while candidate := self._cheapest_size(design, max_cost, at_full_length):
            if self.judge.keeps_target(candidate):
                return candidate
            refused.append(candidate)
            design = candidate
        return None

    def simplified(self, design: Design) -> Design:
        """Return a confirmed design without the levers that it does not need."""
        allowed_latency = max(self._latency(design) / _CLEAR_GAIN, _COMFORTABLE)
        simple = design
        for lever in self.judge.simplifications(design):
            without = simple.choosing(lever, None)
            if self._buys(self.judge.cost(design), without) and self._latency(without) <= allowed_latency:
                simple = without
        return simple if self.judge.keeps_target(simple) else design

    def _cheapest_size(self, design: Design, max_cost: float, simulate: Callable[[Design], Estimate]) -> Design | None:
        """Return the cheapest workers and memory with which `simulate` finds the target kept, or None."""
        cheapest = None
        # Memory only shrinks in this loop, so the workers that are needed can only grow.
        fewest_workers = design.layout.fewest_workers
        for memory_steps in range(MEMORY_STEPS, -1, -1):
            start = replace(design, memory_steps=memory_steps)
            most_workers = self._most_workers(start, max_cost)
            if most_workers < fewest_workers:
                continue
            # After the first success, only the largest size that costs less is likely to do.
            guess = most_workers if cheapest else design.workers
            sized = self._fewest_workers(start, fewest_workers, most_workers, guess, simulate)
            if sized:
                cheapest = sized
                max_cost = CHEAPER * self.judge.cost(sized)
                fewest_workers = sized.workers
            elif max_cost == math.inf:
                break
            else:
                fewest_workers = most_workers + 1
        return cheapest

    def _fewest_workers(
        self, design: Design, fewest: int, most: int, guess: int, simulate: Callable[[Design], Estimate]
    ) -> Design | None:
        """Return the design with the fewest workers in that range which keep the target, or None."""

        def sized(place: int) -> Design:
            return replace(design, workers=fewest + place - 1)

        def needs_more_workers(place: int) -> bool:
            if self.judge.cost(sized(place)) == math.inf:
                return True
            estimate = simulate(sized(place))
            return estimate.latency_over_target > 1 and not estimate.is_hopeless

        places = most - fewest + 1
        _, enough = boundary(needs_more_workers, places, guess - fewest + 1)
        return sized(enough) if enough <= places and simulate(sized(enough)).latency_over_target <= 1 else None

    def _most_workers(self, design: Design, max_cost: float) -> int:
        """Return the most workers that `max_cost` buys with this design's memory, or 0."""
        layout = design.layout
        # A pool needs two replicas, so the fewest workers may be unable to start where one more can.
        for fewest in range(layout.fewest_workers, min(layout.fewest_workers + 2, layout.most_workers) + 1):
            least_cost = self.judge.cost(replace(design, workers=fewest))
            if least_cost < math.inf:
                break
        if least_cost == math.inf or least_cost > max_cost:
            return 0
        if max_cost == math.inf:
            return layout.most_workers

        def is_affordable(workers: int) -> bool:
            return workers <= fewest or self._buys(max_cost, replace(design, workers=workers))

        return boundary(is_affordable, layout.most_workers, int(fewest * max_cost / least_cost))[0]

    def _largest_sizes(self, design: Design, max_cost: float) -> list[Design]:
        """Return the two ends of what `max_cost` buys: the most memory, and the most workers."""
        sizes: list[Design] = []
        for memory_steps in range(MEMORY_STEPS, -1, -1):
            workers = self._most_workers(replace(design, memory_steps=memory_steps), max_cost)
            if workers > max((size.workers for size in sizes), default=0):
                sizes[1:] = [replace(design, workers=workers, memory_steps=memory_steps)]
        return sizes

    def _buys(self, max_cost: float, design: Design) -> bool:
        cost = self.judge.cost(design)
        return cost <= max_cost and cost < math.inf

    def _quickest(self, designs: Sequence[Design]) -> Design:
        """Simulate the designs side by side, and return the one with the least latency."""
        new = [design for design in dict.fromkeys(designs) if design not in self.estimates]
        self.estimates.update(zip(new, self.judge.estimate(new), strict=True))
        return min(designs, key=lambda design: self.estimates[design].latency_over_target)

    def _estimate(self, design: Design) -> Estimate:
        return self.estimates[self._quickest([design])]

    def _latency(self, design: Design) -> float:
        return self._estimate(design).latency_over_target
