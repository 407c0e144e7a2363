"""Simulates a log of ordinary traffic, turns it into observations for a fit, and checks a fit against it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from kvsim.calibration.fitting import Observation, formula_seconds
from kvsim.calibration.server import MeasuredServer
from kvsim.calibration.traffic.groups import RequestGroup, request_groups
from kvsim.calibration.traffic.timeline import Timeline
from kvsim.hardware.constants import Constants
from kvsim.hardware.coverage import PHASES, Phase, PhaseMeasurement
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import serve
from kvsim.serving.scenario import Lookups
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.trace import SECOND, UNKNOWN, Trace

# A log is cut into this many periods with equally many requests, and every third period is kept out of the fit.
_NUM_PERIODS = 6
# A group with this many requests has its full weight, and counts as a measurement of its sizes.
_REQUESTS_FOR_FULL_WEIGHT = 5
# A TPOT says little about decoding if less than this share of it is spent on that.
_MIN_DECODE_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class TrafficLog:
    """One file of requests with measured times, and the simulated server that can serve them again."""

    where: str
    server: MeasuredServer
    _simulated: dict[Constants, Timeline] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, where: str, trace: Trace, setup: Setup, lookups: Lookups | None = None) -> Self:
        """Return the log on the deployment that `setup` describes."""
        return cls(where=where, server=MeasuredServer.of(Workload(trace), setup, lookups))

    @property
    def trace(self) -> Trace:
        """The log's requests."""
        return self.server.scenario.workload.trace

    @cached_property
    def is_held_out(self) -> np.ndarray:
        """By request, whether no fit may use its times. The others' mixes still count it as part of their batch."""
        period = np.arange(len(self.trace)) * _NUM_PERIODS // len(self.trace)
        return period % 3 == 2

    def has_time(self, phase: Phase) -> np.ndarray:
        """Return, by request, whether the log has its TTFT for "prefill", or its latency for "decode"."""
        measured_us = self.trace.ttft if phase == "prefill" else self.trace.duration
        return (measured_us > 0) & (self.trace.input_tokens > 0)

    def simulate(self, constants: Constants) -> Timeline:
        """Return what becomes of each request in a full simulation with these constants.

        The loop is closed, with the log's own pauses. At recorded times, a slightly slower engine would get an agent's
        next turn before it had answered the last one, and would miss hits that the real server had.
        """
        if constants not in self._simulated:
            jobs = serve(self.server.scenario.workload, self.server.engine_with(constants), Load(closed=True)).jobs
            jobs = jobs[np.argsort(jobs["row"])]
            # An empty prompt is rejected, and so ends as it arrives.
            first_token = np.maximum(jobs["first_token"], jobs["arrival"])
            prompt_tokens = np.maximum(jobs["prompt"], 1).astype(float)
            self._simulated[constants] = Timeline(
                arrival=jobs["arrival"] / SECOND,
                first_token=first_token / SECOND,
                finish=np.maximum(jobs["finish"], first_token) / SECOND,
                prompt_tokens=prompt_tokens,
                cached_tokens=np.minimum(jobs["hit_tokens"], prompt_tokens - 1),
                output_tokens=jobs["output"].astype(float),
            )
        return self._simulated[constants]

    def measured(self, constants: Constants) -> Timeline:
        """Return what really became of each request. A simulation with `constants` supplies what the log lacks."""
        trace = self.trace
        simulated = self.simulate(constants)
        has_latency = self.has_time("decode")
        latency = trace.duration / SECOND
        # Without a measured TTFT, the latency is divided in the simulated proportion.
        simulated_share = simulated.ttft / np.maximum(simulated.finish - simulated.arrival, 1e-9)
        ttft = np.where(has_latency, simulated_share * latency, simulated.ttft)
        ttft = np.where(self.has_time("prefill"), trace.ttft / SECOND, ttft)
        decode_seconds = np.where(has_latency, np.maximum(latency - ttft, 0), simulated.finish - simulated.first_token)
        reported_hits = np.minimum(trace.reported_hit_tokens, simulated.prompt_tokens - 1)
        first_token = trace.arrival / SECOND + ttft
        return Timeline(
            arrival=trace.arrival / SECOND,
            first_token=first_token,
            finish=first_token + decode_seconds,
            prompt_tokens=simulated.prompt_tokens,
            cached_tokens=np.where(trace.reported_hit_tokens == UNKNOWN, simulated.cached_tokens, reported_hits),
            output_tokens=simulated.output_tokens,
        )

    def observations(self, constants: Constants) -> list[Observation]:
        """Return an observation for each group of the requests that are not held out."""
        observations = []
        for phase in PHASES:
            placement = self.server.placement_of(phase)
            for group, measured_over_simulated in self._compared_groups(phase, constants):
                observations.append(
                    Observation(
                        placement=placement,
                        mix=group.mix,
                        seconds=formula_seconds(group.mix, placement, constants) * measured_over_simulated,
                        weight=min(group.num_requests / _REQUESTS_FOR_FULL_WEIGHT, 1),
                    )
                )
        return observations

    def phase_measurements(self, fitted: Constants) -> list[PhaseMeasurement]:
        """Return what a timing file with these constants records of the log."""
        measurements = []
        for phase in PHASES:
            for group, measured_over_simulated in self._compared_groups(phase, fitted):
                if group.num_requests < _REQUESTS_FOR_FULL_WEIGHT:
                    continue
                if phase == "decode" and self._decode_share(group, fitted) < _MIN_DECODE_SHARE:
                    continue
                batch = 1 if phase == "prefill" else group.mix.requests * self.server.engine.ranks
                measurements.append(
                    PhaseMeasurement.rounded(
                        phase=phase,
                        context_tokens=group.context_tokens,
                        batch=batch,
                        measured_over_fitted=measured_over_simulated,
                    )
                )
        return measurements

    def _compared_groups(self, phase: Phase, constants: Constants) -> list[tuple[RequestGroup, float]]:
        """Return each group of measured requests, with how many times longer it took than a simulation would.

        A mix is only a rough account of what a request went through. How rough is found by giving the same account of
        the simulated requests, and that part of the difference is not blamed on the constants. Each timeline's mixes
        have its own cache hits, so a server that lost more prefixes than the simulation does not seem slower.
        """
        is_used = self.has_time(phase) & ~self.is_held_out
        measured = request_groups(phase, self.measured(constants), is_used, self.server, constants)
        simulated = request_groups(phase, self.simulate(constants), is_used, self.server, constants)
        sizes = [group.num_requests for group in simulated.values()]
        usual_ratio = np.median(np.repeat([group.over_formula for group in simulated.values()], sizes)) if sizes else 1
        compared = []
        for key, group in measured.items():
            twin = simulated.get(key)
            has_fair_twin = twin and twin.num_requests >= min(group.num_requests / 2, _REQUESTS_FOR_FULL_WEIGHT)
            simulated_ratio = twin.over_formula if twin and has_fair_twin else usual_ratio
            compared.append((group, group.over_formula / float(simulated_ratio)))
        return compared

    def _decode_share(self, group: RequestGroup, constants: Constants) -> float:
        """Return the share of a group's mean step that would remain if no prompt were computed beside the decodes."""
        decodes = group.mix._replace(decode_steps=1, prefill_steps=0, attention_pairs=0, prefix_reads=0, span_pairs=0)
        placement = self.server.placement
        return formula_seconds(decodes, placement, constants) / formula_seconds(group.mix, placement, constants)
