"""Simulates a measured benchmark, and turns it into observations for a fit."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kvsim.calibration.benchmarks.measured import Lengths, MeasuredBenchmark
from kvsim.calibration.fitting import Observation, formula_seconds
from kvsim.calibration.server import MeasuredServer
from kvsim.calibration.step_mix import StepMix, decodes_alone, with_prefills
from kvsim.hardware.constants import Constants
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time import PICOSECONDS
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.measures import measure
from kvsim.serving.scenario import Lookups
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

BLOCK_SIZE = 16
_MAX_SIMULATED_REQUESTS = 100_000


@dataclass(frozen=True, kw_only=True)
class Latency:
    """A benchmark's two times, as means or medians over its requests."""

    tpot_ms: float
    ttft_ms: float


def workload_of(measured: MeasuredBenchmark) -> Workload:
    """Return requests like a benchmark's. They share no prefix, and each client is a session without pauses."""
    random = np.random.default_rng(0)
    num_requests = min(measured.requests, _MAX_SIMULATED_REQUESTS)

    def shuffled_lengths(lengths: Lengths) -> list[int]:
        from_minus_one_to_one = (2 * np.arange(num_requests) + 1) / num_requests - 1
        return random.permutation(lengths.mean + lengths.spread * from_minus_one_to_one).round().astype(int).tolist()

    gaps = np.ones(num_requests) if measured.evenly_spaced else random.exponential(size=num_requests)
    # `vllm bench serve` also scales its random gaps, so that they add up to what the rate implies.
    last_arrival = SECOND * num_requests / measured.request_rate if measured.request_rate else 0
    arrivals = np.cumsum(gaps) * (last_arrival / gaps.sum())
    prompts = shuffled_lengths(measured.prompt)
    outputs = shuffled_lengths(measured.output)

    builder = Builder()
    chains = ChainBuilder()
    for index, (arrival, prompt, output) in enumerate(zip(arrivals, prompts, outputs, strict=True)):
        builder.line = index
        chain = chains.extend(EMPTY_CHAIN, 0, prompt // BLOCK_SIZE)
        builder.add(int(arrival), chain, prompt, output, duration=0, session=index % measured.concurrency)
    return Workload(builder.finish(chains, BLOCK_SIZE, Origin(measured.where, "benchmark", synthetic=True)))


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A measured benchmark, with the simulated server that can repeat it."""

    measured: MeasuredBenchmark
    server: MeasuredServer
    delays_waves: bool = False
    """Whether requests that come in waves pass through the simulated front end, as they do in `kvsim simulate`.

    To delay each of them by exactly the same time merges the waves far more than a real server does. So by default
    they skip the front end, and its time is added to their TTFT afterwards.
    """
    _simulated: dict[Constants, Latency] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, measured: MeasuredBenchmark, setup: Setup, lookups: Lookups | None = None) -> Self:
        """Return the benchmark on the deployment that `setup` describes."""
        # A benchmark's client asks for exactly as many tokens as it gets.
        setup = replace(setup, max_output_tokens=0)
        return cls(measured=measured, server=MeasuredServer.of(workload_of(measured), setup, lookups))

    @property
    def placement(self) -> Placement:
        """How the model is spread over the GPUs that decode."""
        return self.server.placement

    @property
    def batch(self) -> float:
        """About how many requests one rank decodes at once."""
        measured = self.measured
        engine = self.server.engine
        decode_ms = measured.output.mean * measured.tpot_ms
        num_decoding = float(measured.concurrency)
        if measured.request_rate:
            # By Little's law, a request finds this many others decoding.
            num_decoding = min(num_decoding, 1 + measured.request_rate * decode_ms / 1000)
        elif engine.prefill and measured.ttft_ms:
            num_decoding *= decode_ms / (decode_ms + measured.ttft_ms)
        cache_tokens = engine.rank_capacity * self.server.scenario.workload.trace.block_size
        num_fitting = cache_tokens / (measured.prompt.mean + measured.output.mean / 2)
        return max(min(num_decoding / self.server.num_decode_ranks, engine.step_limits.max_num_seqs, num_fitting), 1)

    def simulate(self, constants: Constants) -> Latency:
        """Return the times that a full simulation gives with these constants."""
        if constants not in self._simulated:
            self._simulated[constants] = self._simulate(self.engine_with(constants))
        return self._simulated[constants]

    def engine_with(self, constants: Constants) -> Engine:
        """Return the engine that serves this benchmark, with the step times of these constants."""
        engine = self.server.engine_with(constants)
        # If the client caps the requests in flight under a request rate, the engine's own cap stands in for that.
        max_num_seqs = min(engine.step_limits.max_num_seqs, self.measured.concurrency)
        return replace(engine, setup=replace(engine.setup, max_num_seqs=max_num_seqs))

    def observations(self, constants: Constants, ttft_weight: float = 0) -> list[Observation]:
        """Return an observation of TPOT and, if it has any weight, one of TTFT.

        A mix of steps leaves out queues and much else. So an observation's time is not the measured one. It is the
        mix's own time under `constants`, multiplied by how far a full simulation under them is from the measurement.
        """
        observations = [self._tpot_observation(constants)]
        if ttft_weight and self.measured.ttft_ms:
            observations.append(self._ttft_observation(constants, self.measured.ttft_ms, ttft_weight))
        return observations

    def unqueued_share_of_ttft(self, constants: Constants) -> float:
        """Return the share of the simulated TTFT that a prompt would also take on an idle engine."""
        idle_seconds = formula_seconds(self._prefills(num_prompts=1), self.server.prefill_placement, constants)
        return 1000 * idle_seconds / self.simulate(constants).ttft_ms

    def decode_share_of_tpot(self, constants: Constants) -> float:
        """Return the share of the mean step that would remain if no prompt were computed beside the decodes."""
        decode_seconds = formula_seconds(self._decodes(self.batch), self.placement, constants)
        return decode_seconds / formula_seconds(self._mean_step(self.batch), self.placement, constants)

    def _simulate(self, engine: Engine) -> Latency:
        """Return the times of the benchmark's requests on this engine."""
        measured = self.measured
        added_ttft_ps = 0.0
        if measured.comes_in_waves and not self.delays_waves and not engine.prefill:
            added_ttft_ps = engine.step_time.front_ps + measured.prompt.mean * engine.tokenizing_ps
            engine = replace(engine, step_time=engine.step_time.without_front_end())
        measures = measure(serve(self.server.scenario.workload, engine, Load(closed=not measured.request_rate)))
        tpot_seconds = measures.p50_tpot_seconds if measured.has_medians else measures.mean_tpot_seconds
        ttft_seconds = measures.p50_ttft_seconds if measured.has_medians else measures.mean_ttft_seconds
        assert tpot_seconds and ttft_seconds
        return Latency(tpot_ms=1000 * tpot_seconds, ttft_ms=1000 * (ttft_seconds + added_ttft_ps / PICOSECONDS))

    def _tpot_observation(self, constants: Constants) -> Observation:
        """Return how long the mean step would have to take for the simulated TPOT to equal the measured one."""
        mix = self._mean_step(self.batch)
        step_seconds = formula_seconds(mix, self.placement, constants)
        correction = self.measured.tpot_ms / self.simulate(constants).tpot_ms
        if self.measured.request_rate:
            # Slower steps make larger batches, which are slower again. So a small change to the steps goes far.
            amplification = step_seconds / formula_seconds(self._mean_step(batch=1), self.placement, constants)
            correction **= 1 / amplification
        return Observation(placement=self.placement, mix=mix, seconds=step_seconds * correction)

    def _ttft_observation(self, constants: Constants, measured_ms: float, weight: float) -> Observation:
        """Return how long the mean request's prefill would have to take for the simulated TTFT to be as measured."""
        measured = self.measured
        num_prompts = 1.0
        if not measured.request_rate:
            # The clients all start at once, so each one's first prompt waits for half of the others on its rank.
            clients_per_rank = max(measured.concurrency / self.server.num_prefill_ranks, 1)
            num_prompts += (clients_per_rank - 1) / 2 * measured.concurrency / measured.requests
        mix = self._prefills(num_prompts)
        placement = self.server.prefill_placement
        mix_seconds = formula_seconds(mix, placement, constants)
        simulated_ms = self.simulate(constants).ttft_ms
        # A TTFT that is mostly a wait for room in the cache says little about the time of a prefill.
        explained_share = 1000 * mix_seconds / simulated_ms
        weight *= min(2 * explained_share, 1) ** 2
        return Observation(
            placement=placement, mix=mix, seconds=mix_seconds * measured_ms / simulated_ms, weight=weight
        )

    def _prefills(self, num_prompts: float) -> StepMix:
        """Return the steps that compute this many of the benchmark's prompts on an idle rank."""
        return self.server.prefills(prompt_tokens=self.measured.prompt.mean, num_prompts=num_prompts)

    def _decodes(self, batch: float) -> StepMix:
        """Return the mean step of a batch of the benchmark's requests, if nothing were prefilled beside them."""
        return decodes_alone(
            batch=batch,
            prompt_tokens=self.measured.prompt.mean,
            output_tokens=self.measured.output.mean,
            span=self.placement.shape.span,
            drafts=self.placement.drafts,
        )

    def _mean_step(self, batch: float) -> StepMix:
        """Return the mean step that a decoding request sees, with the prefills that share its rank."""
        engine = self.server.engine
        if engine.prefill:
            return self._decodes(batch)
        return with_prefills(
            self._decodes(batch),
            prompt_tokens=self.measured.prompt.mean,
            steps_per_request=self.measured.output.mean / (engine.setup.acceptance_length or 1),
            token_budget=engine.step_limits.token_budget,
            span=self.placement.shape.span,
            in_waves=self.measured.comes_in_waves,
        )
