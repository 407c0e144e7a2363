"""Pairs what a log measured of each request with what a simulation gave the same request."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from kvsim.replay.measures import ReplayScenario
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulated, Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import WorkOptions
from kvsim.stats import total
from kvsim.trace.trace import SECOND, UNKNOWN, Provider, Trace


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """What became of each request of a trace, on a server or in a simulation. NaN stands for not known."""

    computed_tokens: np.ndarray
    ttft_seconds: np.ndarray
    tpot_seconds: np.ndarray
    latency_seconds: np.ndarray

    @classmethod
    def of(
        cls, *, computed_tokens: np.ndarray, ttft_us: np.ndarray, latency_us: np.ndarray, output_tokens: np.ndarray
    ) -> Self:
        """Return the outcomes with their times in seconds, and with the TPOT that follows from them."""
        later_tokens = np.where(output_tokens > 1, output_tokens - 1, np.nan)
        return cls(
            computed_tokens=computed_tokens,
            ttft_seconds=ttft_us / SECOND,
            tpot_seconds=(latency_us - ttft_us) / later_tokens / SECOND,
            latency_seconds=latency_us / SECOND,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Pairs:
    """The measured and the simulated outcomes of a trace's requests."""

    scenario: ReplayScenario
    measured: Outcomes
    simulated: Outcomes

    @property
    def trace(self) -> Trace:
        return self.scenario.schedule.trace

    @cached_property
    def has_hits(self) -> np.ndarray:
        """Return, by request, whether its hits were both reported and simulated."""
        return ~np.isnan(self.measured.computed_tokens + self.simulated.computed_tokens)

    @cached_property
    def extra_tokens(self) -> np.ndarray:
        """Return, by request, how many more tokens the server computed than the simulation. It may be negative."""
        return np.nan_to_num(self.measured.computed_tokens - self.simulated.computed_tokens)

    @cached_property
    def allowed_hit_tokens(self) -> np.ndarray:
        """Return, by request, the hits that its prompt allows: those of a cache that never evicts."""
        return np.pad(self.scenario.ceiling_tokens, (self.scenario.skip, 0))

    def sum_with_hits(self, values: np.ndarray) -> int:
        """Return the sum of a column over the requests whose hits are compared."""
        return total(values[self.has_hits].astype(np.int64))

    @property
    def rounding_tokens(self) -> int:
        """Return the gap in computed tokens that blocks alone may cause: the server's may end elsewhere than ours."""
        return total(self.has_hits) * self.trace.block_size

    def times(self, name: str, requests: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the measured and the simulated values of one time, each sorted, for the requests that have both."""
        measured = getattr(self.measured, name)
        simulated = getattr(self.simulated, name)
        has_both = ~np.isnan(measured + simulated) & requests
        return np.sort(measured[has_both]), np.sort(simulated[has_both])


def is_as_recorded(trace: Trace) -> bool:
    """Return whether a trace still has the load under which its measurements were taken."""
    is_whole = "sessions" not in trace.origin.load_options
    return is_whole and trace.starts.rule == "recorded" and not (trace.origin.own_clock or trace.origin.synthetic)


def measured_outcomes(trace: Trace, with_providers: bool) -> Outcomes | None:
    """Return what a log measured, or None if it measured nothing that can be compared with a simulation.

    Requests to a provider's API say nothing about one's own GPUs, and count only if `with_providers` is set.
    """
    counts = np.full(len(trace), True) if with_providers else trace.provider == Provider.UNKNOWN
    hit_tokens, ttft_us, latency_us = (
        np.where(counts & (column != UNKNOWN), column, np.nan)
        for column in (trace.reported_hit_tokens, trace.ttft, trace.duration)
    )
    if not is_as_recorded(trace) or np.isnan([hit_tokens, ttft_us, latency_us]).all():
        return None
    return Outcomes.of(
        computed_tokens=np.maximum(trace.input_tokens - hit_tokens, 0),
        ttft_us=ttft_us,
        latency_us=latency_us,
        output_tokens=trace.output_tokens,
    )


def replayed_outcomes(scenario: ReplayScenario, hit_blocks: np.ndarray) -> Outcomes:
    """Return the outcomes of a replay of the cache, which has no times, and nothing for its warm-up."""
    unknown = np.full(len(scenario.schedule.trace), np.nan)
    computed_tokens = unknown.copy()
    computed_tokens[scenario.skip :] = scenario.input_tokens - scenario.hit_tokens(hit_blocks)
    return Outcomes(
        computed_tokens=computed_tokens, ttft_seconds=unknown, tpot_seconds=unknown, latency_seconds=unknown
    )


def simulate_the_log(trace: Trace, setup: Setup, work: WorkOptions) -> Simulated:
    """Simulate the log's own requests, once each, on the service that `setup` describes, whatever load it names.

    If the log has latencies, its pauses are known, and each agent waits for its answer as it really did. At recorded
    times, a simulation that was only a little too slow would build a queue that no real agent could.
    """
    knows_pauses = np.mean(trace.duration != UNKNOWN) > 0.5
    arrivals = setup.arrivals if setup.arrivals and not setup.agents else ("closed" if knows_pauses else "recorded")
    at_own_load = replace(
        setup, arrivals=arrivals, agents=None, speedup=None, max_gap=None, duration=None, warmup_seconds=None
    )
    simulator = Simulator(work)
    (simulated,) = simulator.run([simulator.scenario(Workload(trace), at_own_load)], keep_requests=True)
    return simulated


def simulated_outcomes(trace: Trace, simulated: Simulated) -> Outcomes:
    """Return the outcomes of `simulate_the_log`. Nothing is known of a request that the engine rejected."""
    requests = simulated.requests

    def by_request(values: np.ndarray) -> np.ndarray:
        column = np.full(len(trace), np.nan)
        column[requests["request"]] = values
        return column

    return Outcomes.of(
        computed_tokens=by_request(requests["input_tokens"] - requests["hit_tokens"]),
        ttft_us=by_request(requests["first_token_us"] - requests["arrival_us"]),
        latency_us=by_request(requests["finish_us"] - requests["arrival_us"]),
        output_tokens=by_request(requests["output_tokens"]),
    )
