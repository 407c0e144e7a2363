"""What stands beside a plan: how much more load it takes, how sure its size is, and what other choices would give.

These are estimates, from shortened simulations. Each is judged by how such a simulation of the plan itself compares
with its full-length ones.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kvsim.analysis import targets
from kvsim.analysis.boundary import boundary
from kvsim.analysis.confirmation import confirm
from kvsim.analysis.design_search.design import Design
from kvsim.analysis.design_search.stages import Estimate
from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.changes import Change
from kvsim.analysis.load import LoadPoint, find_cliff
from kvsim.analysis.runner import AS_SIMULATED, MEDIUM, SHORT, Runner, Trial, with_scaled_load
from kvsim.launch import plugin, vllm
from kvsim.launch.lines import changed_flags
from kvsim.planning.demand import Demand
from kvsim.planning.description import speed_of
from kvsim.planning.purchase import Purchaser
from kvsim.planning.result import CostPoint, GpuRange, KvsimOnlyRule, Speed
from kvsim.planning.step_time_range import benchmark_lines, step_time_range
from kvsim.serving.config import Setup

# As multiples of the plan's load, and of its workers.
_LOADS_TO_TRY = (0.5, 1, 1.1, 1.25, 1.5, 2, 3, 4)
_SIZES_TO_SHOW = (0.5, 0.75, 1, 1.5, 2)
_MAX_GROWTH = 8
# Another layout on fewer GPUs is of interest if its latency was within this multiple of the target.
_NEAR_MISS = 3


@dataclass(frozen=True, kw_only=True)
class SpareLoad:
    """As multiples of the planned load."""

    most_load: float
    """The most that keeps the target."""
    cliff_load: float | None
    """Where throughput stops growing. None if that is past the largest load tried."""


@dataclass(frozen=True, kw_only=True)
class Margins:
    """The estimates for one confirmed design. `estimates` has all that the searches tried."""

    purchaser: Purchaser
    design: Design
    speed: Speed
    demand: Demand
    estimates: Mapping[Design, Estimate]

    def spare_load(self) -> SpareLoad:
        setups = [with_scaled_load(self._cell, factor) for factor in _LOADS_TO_TRY]
        rows = self._runner.rows(Trial(setup, length=MEDIUM) for setup in setups)
        planned_agents = self._cell.agents
        # Agents come in whole numbers, so a load may differ from the one that was asked for.
        loads = [(setup.agents or 0) / planned_agents for setup in setups] if planned_agents else _LOADS_TO_TRY
        by_load = dict(zip(loads, rows, strict=True))

        most_load = 1.0
        for load, row in by_load.items():
            if load > 1:
                if targets.latency_over_target(self._runner.target, row.measures) > self._allowed_latency(MEDIUM):
                    break
                most_load = load
        cliff, _ = find_cliff([LoadPoint.of(load, row) for load, row in by_load.items()])
        return SpareLoad(most_load=most_load, cliff_load=cliff and max(cliff, most_load))

    def gpu_range(self) -> GpuRange:
        """Return the GPUs needed if step times and the number of agents are both at one end of their ranges."""
        scenario = self.purchaser.bought(self.design)
        seconds_decoding = (self.speed.mean_tpot_seconds or 0) * scenario.workload.trace.output_tokens.mean()
        running_requests = self.speed.requests_per_hour / 3600 * seconds_decoding / scenario.setup.replicas
        step_times = step_time_range(scenario, running_requests)
        agents = (self.demand.planned_agents_low, self.demand.planned_agents_high)

        def at_end(end: int, setup: Setup) -> Trial:
            """Return the trial for the low end of the range (0) or its high end (1)."""
            if self.demand.planned_agents and (agents_at_end := agents[end]):
                setup = with_scaled_load(setup, agents_at_end / self.demand.planned_agents)
            prefill = step_times.prefill[end]
            decode = step_times.decode[end]
            # Erring low at the high end would cost the buyer most, so that end is tested as a plan is.
            length = 1 if end else MEDIUM
            return Trial(setup, length=length, time_factors=(prefill, decode))

        low = self._fewest_workers(partial(at_end, 0), self.design.workers) or self.design
        smaller = [other for other in self._smaller_misses if self.purchaser.gpus(other) < self.purchaser.gpus(low)]
        latencies = self._runner.latencies_over_target(at_end(0, self._cell_of(other)) for other in smaller)
        allowed = self._allowed_latency(MEDIUM)
        enough = [other for other, latency in zip(smaller, latencies, strict=True) if latency <= allowed]
        low = enough[0] if enough else low

        most_load = (agents[1] or 1) / (self.demand.planned_agents or 1)
        most_workers = math.ceil(_MAX_GROWTH * most_load * self.design.workers)
        high = self._fewest_confirmed_workers(partial(at_end, 1), most_workers)

        slow_prefill, slow_decode = self._runner.latencies_over_target(
            [
                Trial(self._cell, length=MEDIUM, time_factors=(step_times.prefill[1], 1)),
                Trial(self._cell, length=MEDIUM, time_factors=(1, step_times.decode[1])),
            ]
        )
        phases = step_times.unmeasured_phases
        return GpuRange(
            gpus_low=self.purchaser.gpus(low),
            gpus_high=max(self.purchaser.gpus(high), self.purchaser.gpus(self.design)) if high else None,
            agents_low=agents[0],
            agents_high=agents[1],
            prefill_time_factors=[round(factor, 3) for factor in step_times.prefill],
            decode_time_factors=[round(factor, 3) for factor in step_times.decode],
            unmeasured_phases=phases,
            benchmark_phase="prefill" if slow_prefill >= slow_decode else "decode",
            benchmark=benchmark_lines(scenario, phases, running_requests) if phases else [],
        )

    def cost_curve(self, plan: int) -> list[CostPoint]:
        """Return cost and speed at other sizes. `plan` is this design's place among the plans."""
        planned_workers = self.design.workers
        scaled = [math.ceil(planned_workers * share) for share in _SIZES_TO_SHOW]
        counts = sorted({planned_workers - 1, planned_workers + 1, *scaled})
        designs = [design for design in map(self._resized, counts) if design]
        fewest_gpus = self.purchaser.gpus(designs[0])
        designs = [other for other in self._smaller_misses if self.purchaser.gpus(other) < fewest_gpus] + designs
        trials = [Trial(self._cell_of(design), length=MEDIUM, time_factors=AS_SIMULATED) for design in designs]
        rows = self._runner.rows(trials)
        return [
            CostPoint(
                plan=plan,
                gpus=self.purchaser.gpus(design),
                dollars_per_month=self.purchaser.dollars_per_month(design),
                speed=self.speed if design == self.design else speed_of([row], self.demand.planned_agents),
            )
            for design, row in zip(designs, rows, strict=True)
        ]

    def own_rules(self) -> list[KvsimOnlyRule]:
        """Return what the rules that no engine has would add. They run in Python, so their simulations are short."""
        space = self.purchaser.space
        rules = [
            change
            for lever in filter(space.is_free, ("better_policy", "admission"))
            for change in LEVERS[lever].changes(space.scenario(self.design))
            if change.kvsim_only and change.settings
        ]

        def with_rule(rule: Change, setup: Setup) -> Trial:
            return Trial(setup.changed(rule.settings), length=SHORT)

        latency_without = self._runner.latency_over_target(Trial(self._cell, length=SHORT))
        latencies = self._runner.latencies_over_target(with_rule(rule, self._cell) for rule in rules)
        gains = []
        for rule, latency in zip(rules, latencies, strict=True):
            fewest = self._fewest_workers(partial(with_rule, rule), self.design.workers) or self.design
            before = space.scenario(self.design)
            after = self._runner.scenario(before.setup.changed(rule.settings)).service
            obstacle = plugin.obstacle(after)
            gains.append(
                KvsimOnlyRule(
                    words=rule.words,
                    flags=Setup().changed(rule.settings).flags(),
                    latency_ratio=latency / latency_without,
                    gpus=self.purchaser.gpus(fewest),
                    dollars_per_month=self.purchaser.dollars_per_month(fewest),
                    plugin_flags=None if obstacle else changed_flags(before.service, after)[vllm.NAME],
                    plugin_obstacle=obstacle or None,
                )
            )
        return gains

    @property
    def _runner(self) -> Runner:
        return self.purchaser.space.runner

    def _cell_of(self, design: Design) -> Setup:
        return self.purchaser.judge.cell(design)

    @cached_property
    def _cell(self) -> Setup:
        return self._cell_of(self.design)

    def _allowed_latency(self, length: float) -> float:
        """Return the latency over target of a shortened simulation at which full-length ones would just keep it."""
        if length == 1:
            return 1
        runner = self._runner
        rows = confirm(runner, self.purchaser.space.setup(self.design)).fresh_rows
        full = statistics.fmean(targets.latency_over_target(runner.target, row.measures) for row in rows)
        shortened = runner.latency_over_target(Trial(self._cell, length=length))
        # One shortened simulation is noisy, so the correction is bounded. The plan itself must pass in any case.
        correction = min(max(shortened / full, 0.7), 1.5)
        return max(correction, shortened)

    def _resized(self, workers: int) -> Design | None:
        design = replace(self.design, workers=workers)
        can_start = workers >= (2 if design.prefill_share else 1) and self.purchaser.space.build(design)
        return design if can_start else None

    def _fewest_workers(self, trial_of: Callable[[Setup], Trial], most: int) -> Design | None:
        """Return the design with the fewest workers, up to `most`, whose trial keeps the target."""

        def misses(workers: int) -> bool:
            design = self._resized(workers)
            if not design:
                return True
            trial = trial_of(self._cell_of(design))
            return self._runner.latency_over_target(trial) > self._allowed_latency(trial.length)

        _, enough = boundary(misses, most, self.design.workers)
        return self._resized(enough) if enough <= most else None

    def _fewest_confirmed_workers(self, trial_of: Callable[[Setup], Trial], most: int) -> Design | None:
        """Return the design with the fewest workers, up to `most`, whose trial keeps the target on fresh seeds too."""
        on_one_seed = self._fewest_workers(trial_of, most)
        if not on_one_seed:
            return None

        def is_too_few(workers: int) -> bool:
            design = self._resized(workers)
            if not design or workers < on_one_seed.workers:
                return True
            trial = trial_of(self._cell_of(design))
            return not confirm(self._runner, trial.setup, trial.time_factors).keeps_target

        _, enough = boundary(is_too_few, most, on_one_seed.workers)
        return self._resized(enough) if enough <= most else None

    @cached_property
    def _smaller_misses(self) -> list[Design]:
        """Of this model, GPU and type of cache: the quickest design on each smaller number of GPUs, fewest first."""
        space = self.purchaser.space

        def hardware(design: Design) -> tuple[object, ...]:
            setup = space.setup(design)
            return setup.model, setup.gpu, setup.kv_dtype

        quickest: dict[int, Design] = {}
        for design, estimate in sorted(self.estimates.items(), key=lambda item: item[1].latency_over_target):
            if estimate.latency_over_target <= _NEAR_MISS and hardware(design) == hardware(self.design):
                quickest.setdefault(self.purchaser.gpus(design), design)
        return [quickest[gpus] for gpus in sorted(quickest) if gpus < self.purchaser.gpus(self.design)]
