"""The stages of the search, with a formula in place of the simulator."""

import itertools
import math
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvsim.analysis.design_search.design import MEMORY_STEPS, Design, Layout
from kvsim.analysis.design_search.stages import Estimate, Search
from kvsim.serving.config import Setup

MAX_WORKERS = 60


def start_of(gpus):
    layout = Layout(setup=Setup(tensor_parallel_size=gpus), fewest_workers=1, most_workers=MAX_WORKERS)
    return Design(layout=layout, workers=1)


@dataclass
class Formula:
    """Latency is the load over what the GPUs serve. `speeds` has what one GPU serves, by the GPUs in a worker."""

    load: float
    speeds: dict[int, float]
    gain_per_memory_step: float = 0.1
    lever_gains: dict[str, float] = field(default_factory=dict)
    short_runs_flatter_by: float = 1
    fresh_seeds_are_worse_by: float = 1
    least_latency: float = 0
    confirmed: list[Design] = field(default_factory=list)
    measured: set[Design] = field(default_factory=set)

    def latency(self, design):
        gpus = design.layout.setup.tensor_parallel_size
        served = design.workers * gpus * self.speeds[gpus] * (1 + self.gain_per_memory_step * design.memory_steps)
        served *= math.prod(self.lever_gains[lever] for lever, _ in design.choices)
        return max(self.load / served, self.least_latency)

    def cost(self, design):
        return design.workers * design.layout.setup.tensor_parallel_size * (1 + 0.03 * design.memory_steps)

    def alternatives(self, design):
        return {lever: [design.choosing(lever, None if design.choice(lever) else "on")] for lever in self.lever_gains}

    def simplifications(self, design):
        return sorted(lever for lever, _ in design.choices)

    def estimate(self, designs):
        return [self._estimate(design, self.short_runs_flatter_by) for design in designs]

    def measure(self, design):
        self.measured.add(design)
        return self._estimate(design, 1)

    def keeps_target(self, design):
        self.confirmed.append(design)
        return self.latency(design) * self.fresh_seeds_are_worse_by <= 1

    def _estimate(self, design, flattery):
        latency = self.latency(design)
        return Estimate(latency_over_target=latency / flattery, is_idle=latency == self.least_latency)

    @property
    def starts(self):
        return [start_of(gpus) for gpus in self.speeds]

    def least_cost_by_trying_all(self):
        sizes = itertools.product(self.starts, range(1, MAX_WORKERS + 1), range(MEMORY_STEPS + 1))
        designs = [replace(start, workers=workers, memory_steps=steps) for start, workers, steps in sizes]
        kept = [design for design in designs if self.latency(design) * self.fresh_seeds_are_worse_by <= 1]
        return min(map(self.cost, kept), default=None)


@given(
    load=st.floats(0.5, 50),
    speeds=st.dictionaries(st.sampled_from([1, 2, 4, 8]), st.floats(0.5, 2), min_size=1),
    gain=st.sampled_from([0, 0.02, 0.2]),
    flattery=st.floats(0.9, 1.2),
    bad_luck=st.floats(1, 1.2),
)
def test_the_search_finds_what_trying_everything_finds(load, speeds, gain, flattery, bad_luck):
    formula = Formula(load, speeds, gain, short_runs_flatter_by=flattery, fresh_seeds_are_worse_by=bad_luck)
    best = Search(formula).cheapest(formula.starts)
    least_cost = formula.least_cost_by_trying_all()
    if least_cost is None:
        assert best is None
    else:
        assert best in formula.confirmed and formula.keeps_target(best)
        assert formula.cost(best) <= 1.01 * least_cost


def test_sizing_picks_the_cheapest_layout_or_else_the_nearest_miss():
    formula = Formula(16, {1: 0.5, 4: 2, 8: 1.2}, gain_per_memory_step=0)
    cheapest = Search(formula).most_promising(formula.starts, math.inf)
    assert cheapest == replace(start_of(4), workers=2)
    nearest = Search(formula).most_promising(formula.starts, max_cost=7)
    assert (nearest.layout, nearest.workers) == (start_of(4).layout, 1)
    assert not formula.measured and not formula.confirmed


def test_tuning_takes_the_levers_that_gain_and_leaves_the_others():
    formula = Formula(4, {1: 1}, lever_gains={"helps": 1.5, "hurts": 0.8, "hardly matters": 1.01})
    tuned = Search(formula).tune(start_of(1).choosing("hurts", "on"), math.inf)
    assert tuned.choices == {("helps", "on")}


def test_a_layout_that_only_a_lever_rescues_is_not_dropped():
    formula = Formula(2.5, {1: 1}, gain_per_memory_step=0, lever_gains={"limit": 3})
    assert Search(formula).cheapest(formula.starts) == start_of(1).choosing("limit", "on")


def test_a_lever_that_is_not_needed_is_given_up():
    formula = Formula(0.5, {1: 1}, lever_gains={"fp8": 2})
    assert Search(formula).cheapest(formula.starts) == start_of(1)


def test_a_design_that_fresh_seeds_refuse_gives_way_to_the_next_size():
    formula = Formula(9.5, {1: 1}, gain_per_memory_step=0, fresh_seeds_are_worse_by=1.1)
    assert Search(formula).cheapest_confirmed(start_of(1), math.inf).workers == 11
    assert formula.confirmed[0].workers == 10


def test_workers_are_not_added_to_an_idle_service():
    formula = Formula(4, {1: 1, 2: 1}, least_latency=2)
    search = Search(formula)
    assert search.cheapest(formula.starts) is None
    assert max(design.workers for design in search.estimates) <= 4
    assert formula.latency(search.nearest_miss()) == 2


@pytest.mark.parametrize(("max_cost", "workers"), [(10, 10), (9.9, None)])
def test_the_max_cost_is_kept(max_cost, workers):
    formula = Formula(10, {1: 1}, gain_per_memory_step=0)
    best = Search(formula).cheapest(formula.starts, max_cost)
    assert (best and best.workers) == workers
