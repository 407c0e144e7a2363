"""A measured run on a deployment: simulated in full, and as an observation for a fit."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from kvsim.analysis.calibration.fitting import Observation, predicted
from kvsim.analysis.calibration.runs import Lengths, MeasuredRun
from kvsim.analysis.calibration.step_mix import prompts_alone, steady_tpot
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Constants, Roofline
from kvsim.hardware.step_time import StepTime
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.measures import measure
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

BLOCK_SIZE = 16
_MOST_REQUESTS = 20_000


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
    placement: Placement
    engine: Engine
    _simulated: dict[Constants, Latency] = field(default_factory=dict, init=False)

    @cached_property
    def workload(self) -> Workload:
        return workload_of(self.run)

    def simulate(self, constants: Constants) -> Latency:
        if constants not in self._simulated:
            self._simulated[constants] = self._simulate(constants)
        return self._simulated[constants]

    def _simulate(self, constants: Constants) -> Latency:
        # Where the client caps Poisson arrivals, the engine's own cap stands in for it.
        running, load = min(self.engine.step_limits[1], self.run.concurrency), Load(closed=not self.run.request_rate)
        setup = replace(self.engine.setup, max_num_seqs=running)
        engine = replace(self.engine, setup=setup, step_time=step_time_of(self.placement, constants))
        found = measure(serve(self.workload, engine, load))
        assert found.mean_tpot_seconds and found.mean_ttft_seconds
        return Latency(1000 * found.mean_tpot_seconds, 1000 * found.mean_ttft_seconds)

    def observations(self, constants: Constants, ttft_weight: float = 0) -> list[Observation]:
        """Targets for the mix of steps, scaled by how far it is from the full simulation under `constants`."""
        run, engine, simulated = self.run, self.engine, self.simulate(constants)
        prompt, output, (budget, sequences) = run.prompt.mean, run.output.mean, engine.step_limits
        batch = min(run.concurrency, sequences, max(engine.capacity * BLOCK_SIZE / (prompt + output / 2), 1))
        if run.request_rate:
            batch = min(batch, 1 + run.request_rate * output * run.tpot_ms / 1000)
        in_waves, span = not run.request_rate and not run.output.spread, self.placement.shape.span
        tpot = Observation(self.placement, steady_tpot(batch, prompt, output, budget, span, in_waves), 0)
        gain = 1.0
        if run.request_rate:
            # Slower steps make larger batches, which are slower again: a small change to the step time goes far.
            alone = replace(tpot, mix=steady_tpot(1, prompt, output, budget, span, False))
            gain = predicted(tpot, constants) / predicted(alone, constants)
        found = [replace(tpot, seconds=predicted(tpot, constants) * (run.tpot_ms / simulated.tpot_ms) ** (1 / gain))]
        if ttft_weight and run.ttft_ms:
            ttft = Observation(self.placement, prompts_alone(1, prompt, budget, span), 0, ttft_weight)
            found.append(replace(ttft, seconds=predicted(ttft, constants) * run.ttft_ms / simulated.ttft_ms))
        return found
