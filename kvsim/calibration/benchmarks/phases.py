"""Decides which phases, of prefill and decode, a benchmark really measured."""

from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.hardware.constants import Constants
from kvsim.hardware.coverage import Phase, PhaseMeasurement

# A time says little about a phase that takes less than this share of it.
_LEAST_SHARE = 0.5
# With fewer tokens, TPOT is mostly the first steps after a prefill and the stream's jitter.
_SHORTEST_OUTPUT = 64


def phases_measured(benchmark: Benchmark, constants: Constants) -> list[Phase]:
    """Return prefill if its TTFT is mostly not queueing, and decode if its TPOT is mostly not others' prefills."""
    phases: list[Phase] = []
    if benchmark.measured.ttft_ms and benchmark.unqueued_share_of_ttft(constants) >= _LEAST_SHARE:
        phases.append("prefill")
    if benchmark.measured.output.mean >= _SHORTEST_OUTPUT and benchmark.decode_share_of_tpot(constants) >= _LEAST_SHARE:
        phases.append("decode")
    return phases


def phase_measurements(benchmark: Benchmark, fitted: Constants) -> list[PhaseMeasurement]:
    """Return what a timing file with these constants records of the benchmark."""
    measured = benchmark.measured
    simulated = benchmark.simulate(fitted)
    phases = phases_measured(benchmark, fitted)
    measurements = []
    if "prefill" in phases:
        assert measured.ttft_ms
        measurements.append(
            PhaseMeasurement.rounded(
                phase="prefill",
                context_tokens=measured.prompt.mean,
                batch=1,
                measured_over_fitted=measured.ttft_ms / simulated.ttft_ms,
            )
        )
    if "decode" in phases:
        # With fewer clients than ranks, some ranks are idle.
        batch = min(benchmark.batch * benchmark.placement.ranks, measured.concurrency)
        measurements.append(
            PhaseMeasurement.rounded(
                phase="decode",
                context_tokens=measured.prompt.mean + measured.output.mean / 2,
                batch=batch,
                measured_over_fitted=measured.tpot_ms / simulated.tpot_ms,
            )
        )
    return measurements
