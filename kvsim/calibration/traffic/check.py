"""Sets a log's held-out requests beside the same requests in a simulation."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvsim.calibration.traffic.log import TrafficLog
from kvsim.calibration.traffic.timeline import Timeline
from kvsim.hardware.constants import Constants, fitted_constants
from kvsim.hardware.roofline import Floats
from kvsim.plain import UNLISTED
from kvsim.trace.trace import UNKNOWN


@dataclass(frozen=True, kw_only=True)
class RequestFigures:
    """The times and hits of a log's held-out requests. A figure is None if the log did not measure it."""

    p50_ttft_ms: float | None
    p90_ttft_ms: float | None
    p50_tpot_ms: float | None
    p90_tpot_ms: float | None
    token_hit_rate: float | None
    ttft_ms: Floats = field(repr=False, metadata=UNLISTED)
    """By request. The measured and the simulated arrays of one log have the same requests in the same order."""
    tpot_ms: Floats = field(repr=False, metadata=UNLISTED)


@dataclass(frozen=True, kw_only=True)
class CheckedLog:
    """A log's held-out requests, as measured and as simulated."""

    where: str
    requests: int
    held_out_requests: int
    measured: RequestFigures
    before: RequestFigures
    """Simulated with the general fit."""
    held_out: RequestFigures
    """Simulated with the calibrated step times."""

    @property
    def short_name(self) -> str:
        """The file's name with its own folder, which is all that tells AIPerf's files apart."""
        return "/".join(Path(self.where).parts[-2:])


def check_log(log: TrafficLog, constants: Constants) -> CheckedLog:
    """Compare the requests that the fit did not use with a simulation of the whole log."""
    measured = log.measured(constants)
    has_ttft = log.is_held_out & log.has_time("prefill")
    has_tpot = log.is_held_out & log.has_time("decode") & np.isfinite(measured.tpot)
    has_hits = log.is_held_out & (log.trace.reported_hit_tokens != UNKNOWN)

    def figures(timeline: Timeline) -> RequestFigures:
        ttft_ms = 1000 * timeline.ttft[has_ttft]
        tpot_ms = 1000 * timeline.tpot[has_tpot]
        prompt_tokens = timeline.prompt_tokens[has_hits].sum()
        return RequestFigures(
            p50_ttft_ms=_percentile(ttft_ms, 50),
            p90_ttft_ms=_percentile(ttft_ms, 90),
            p50_tpot_ms=_percentile(tpot_ms, 50),
            p90_tpot_ms=_percentile(tpot_ms, 90),
            token_hit_rate=float(timeline.cached_tokens[has_hits].sum() / prompt_tokens) if prompt_tokens else None,
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms,
        )

    return CheckedLog(
        where=log.where,
        requests=len(log.trace),
        held_out_requests=int(log.is_held_out.sum()),
        measured=figures(measured),
        before=figures(log.simulate(fitted_constants())),
        held_out=figures(log.simulate(constants)),
    )


def _percentile(values: Floats, percent: float) -> float | None:
    """Return a percentile of the values, or None if there are none."""
    return float(np.percentile(values, percent)) if len(values) else None
