"""A measured run on a deployment: simulated in full, and as an observation for a fit."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from kvsim.calibration.fitting import Observation, predicted
from kvsim.calibration.runs import Lengths, MeasuredRun
from kvsim.calibration.step_mix import decodes_alone, prompts_alone, with_prefills
from kvsim.hardware.constants import Constants
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.step_time import PICOSECONDS, StepTime
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.measures import measure
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

BLOCK_SIZE = 16
_MOST_REQUESTS = 100_000


@dataclass(frozen=True)
class Latency:
    tpot_ms: float
    ttft_ms: float


@lru_cache(16)
def step_time_of(placement: Placement, constants: Constants) -> StepTime:
    return Roofline(placement, constants).step_time("")


def workload_of(run: MeasuredRun) -> Workload:
    """Prompts that share nothing. A client that never waits is a session."""
    random, count = np.random.default_rng(0), min(run.requests, _MOST_REQUESTS)

    def draw(lengths: Lengths) -> list[int]:
        evenly = lengths.mean + lengths.spread * ((2 * np.arange(count) + 1) / count - 1)
        return random.permutation(evenly).round().astype(int).tolist()

    # `vllm bench serve` too scales its gaps, so that they sum to what the rate implies.
    arrivals = np.cumsum(np.ones(count) if run.evenly_spaced else random.exponential(size=count))
    arrivals *= SECOND * count / run.request_rate / arrivals[-1] if run.request_rate else 0
    builder, chains = Builder(), ChainBuilder()
    for builder.line, (prompt, output) in enumerate(zip(draw(run.prompt), draw(run.output), strict=True)):
        chain = chains.extend(EMPTY_CHAIN, 0, prompt // BLOCK_SIZE)
        client = builder.line % run.concurrency
        builder.add(int(arrivals[builder.line]), chain, prompt, output, duration=0, session=client)
    return Workload(builder.finish(chains, BLOCK_SIZE, Origin(run.where, "benchmark", synthetic=True)))


@dataclass(frozen=True)
class Benchmark:
    run: MeasuredRun
    scenario: Scenario
    delays_waves: bool = False
    """Requests of equal lengths finish in waves. Delaying each successor by exactly the same time outside the engine
    merges those far more than real servers do, so by default that time is added to their TTFT afterwards."""
    _simulated: dict[Constants, Latency] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, run: MeasuredRun, setup: Setup, lookups: Lookups | None = None) -> Self:
        # A benchmark's client asks for exactly the tokens that it gets.
        setup = replace(setup, max_output_tokens=0, overlong="reject")
        return cls(run, Scenario.of(workload_of(run), setup, lookups=lookups))

    @property
    def engine(self) -> Engine:
        return self.scenario.engine

    @property
    def placement(self) -> Placement:
        """The decode workers', where there are two kinds."""
        assert self.scenario.hardware.deployment
        return self.scenario.hardware.deployment.placement

    @cached_property
    def entry_placement(self) -> Placement:
        """Where prompts are computed."""
        setup = self.engine.entry.setup
        assert setup.tensor_parallel_size
        return self.placement.resized(setup.tensor_parallel_size, setup.data_parallel_size)

    def simulate(self, constants: Constants) -> Latency:
        if constants not in self._simulated:
            self._simulated[constants] = self._simulate(constants)
        return self._simulated[constants]

    def timed_engine(self, constants: Constants) -> Engine:
        engine = replace(self.engine, step_time=step_time_of(self.placement, constants))
        if engine.prefill:
            prefill = engine.prefill._replace(step_time=step_time_of(self.entry_placement, constants))
            return replace(engine, prefill=prefill)
        return engine

    def _simulate(self, constants: Constants) -> Latency:
        run, engine = self.run, self.timed_engine(constants)
        # Where the client caps Poisson arrivals, the engine's own cap stands in for it.
        setup = replace(engine.setup, max_num_seqs=min(engine.step_limits[1], run.concurrency))
        engine, outside_ps = replace(engine, setup=setup), 0.0
        if run.comes_in_waves and not (self.delays_waves or engine.prefill):
            outside_ps = engine.step_time.front_ps + run.prompt.mean * engine.step_time.front_token_ps
            engine = replace(engine, step_time=replace(engine.step_time, front_ps=0, front_token_ps=0))
        found = measure(serve(self.scenario.workload, engine, Load(closed=not run.request_rate)))
        tpot = found.p50_tpot_seconds if run.has_medians else found.mean_tpot_seconds
        ttft = found.p50_ttft_seconds if run.has_medians else found.mean_ttft_seconds
        assert tpot and ttft
        return Latency(1000 * tpot, 1000 * (ttft + outside_ps / PICOSECONDS))

    def observations(self, constants: Constants, ttft_weight: float = 0) -> list[Observation]:
        """Targets for the mix of steps, scaled by how far it is from the full simulation under `constants`."""
        run, simulated = self.run, self.simulate(constants)
        tpot = self._mean_step(self.batch)
        gain = 1.0
        if run.request_rate:
            # Slower steps make larger batches, which are slower again: a small change to the step time goes far.
            gain = predicted(tpot, constants) / predicted(self._mean_step(1), constants)
        found = [replace(tpot, seconds=predicted(tpot, constants) * (run.tpot_ms / simulated.tpot_ms) ** (1 / gain))]
        if ttft_weight and run.ttft_ms:
            ttft = self._first_token()
            unqueued = predicted(ttft, constants)
            # What the mix lacks is the wait for room in the cache, of which the time of a prefill explains little.
            weight = ttft_weight * min(2 * unqueued / (simulated.ttft_ms / 1000), 1) ** 2
            found.append(replace(ttft, seconds=unqueued * run.ttft_ms / simulated.ttft_ms, weight=weight))
        return found

    def unqueued_share_of_ttft(self, constants: Constants) -> float:
        """Return the share of the simulated TTFT that a prompt would also take on an idle engine."""
        placement = self.entry_placement
        mix = prompts_alone(1, self.run.prompt.mean, self.engine.entry.step_limits[0], placement.shape.span)
        return 1000 * predicted(Observation(placement, mix, 0), constants) / self.simulate(constants).ttft_ms

    def decode_share_of_tpot(self, constants: Constants) -> float:
        """Return the share of the mean step that would remain if no prompt were computed beside the decodes."""
        run = self.run
        placement = self.placement
        mix = decodes_alone(self.batch, run.prompt.mean, run.output.mean, placement.shape.span, placement.drafts)
        return predicted(Observation(placement, mix, 0), constants) / predicted(self._mean_step(self.batch), constants)

    @property
    def batch(self) -> float:
        """The requests that a rank decodes at once."""
        run, engine = self.run, self.engine
        running = float(run.concurrency)
        if run.request_rate:
            running = min(running, 1 + run.request_rate * run.output.mean * run.tpot_ms / 1000)
        elif engine.prefill and run.ttft_ms:
            running /= 1 + run.ttft_ms / (run.output.mean * run.tpot_ms)
        room = engine.rank_capacity * self.scenario.workload.trace.block_size / (run.prompt.mean + run.output.mean / 2)
        return max(min(running / (engine.setup.replicas * self.placement.ranks), engine.step_limits[1], room), 1)

    def _mean_step(self, batch: float) -> Observation:
        run, span, drafts = self.run, self.placement.shape.span, self.placement.drafts
        mix = decodes_alone(batch, run.prompt.mean, run.output.mean, span, drafts)
        if not self.engine.prefill:
            steps = run.output.mean / (self.engine.setup.acceptance_length or 1)
            mix = with_prefills(mix, run.prompt.mean, steps, self.engine.step_limits[0], span, run.comes_in_waves)
        return Observation(self.placement, mix, 0)

    def _first_token(self) -> Observation:
        """The mean request's. Clients that never wait all start at once, and so their first prompts queue."""
        run, placement, engine = self.run, self.entry_placement, self.engine.entry
        at_once = 1 if run.request_rate else max(run.concurrency / (engine.setup.replicas * engine.ranks), 1)
        prompts = 1 + (at_once - 1) / 2 * run.concurrency / run.requests
        mix = prompts_alone(prompts, run.prompt.mean, engine.step_limits[0], placement.shape.span)
        return Observation(placement, mix, 0)
