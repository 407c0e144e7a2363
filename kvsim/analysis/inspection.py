"""Summarises a trace for `kvsim inspect`: what was read from its files, and what had to be assumed."""

from dataclasses import dataclass, field

import numpy as np

from kvsim.plain import IF_SET
from kvsim.trace.trace import UNKNOWN, Trace


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `kvsim inspect --json` prints."""

    trace: str
    format: str
    synthetic: bool
    files: int
    time_unit: str
    block_size: int
    sessions: int
    sessions_inferred: bool
    """True if the log names no sessions, so that they were inferred from shared prefixes."""
    agents: int
    session_starts: str
    span_seconds: float
    requests: int
    requests_with_duration: int
    input_tokens: int
    output_tokens: int
    blocks: int
    reusable_tokens: int
    """The prompt tokens in full blocks that an earlier request had already sent."""
    reported_hit_tokens: int | None = field(metadata=IF_SET)
    """The cache hits that the log itself reports, if it reports any."""
    requests_by_lifetime_seconds: dict[str, int]
    """How many requests asked a provider for each cache lifetime."""
    rows: dict[str, int]
    notes: list[str]
    warnings: list[str]


def inspect_trace(trace: Trace) -> Inspection:
    """Count a trace's sessions, requests and tokens, and collect the notes that its reader left."""
    origin = trace.origin
    chains = trace.whole_chains
    reported_hits = trace.reported_hit_tokens[trace.reported_hit_tokens != UNKNOWN]
    lifetimes, counts = np.unique(trace.lifetime[trace.lifetime > 0], return_counts=True)
    return Inspection(
        trace=trace.label,
        format=origin.format,
        synthetic=origin.synthetic,
        files=origin.files,
        time_unit=origin.time_unit,
        block_size=trace.block_size,
        sessions=trace.sessions,
        sessions_inferred=origin.sessions_inferred,
        agents=len(np.unique(trace.agent)),
        session_starts=str(trace.starts),
        span_seconds=trace.span_seconds,
        requests=len(trace),
        requests_with_duration=int(np.count_nonzero(trace.duration != UNKNOWN)),
        input_tokens=int(trace.input_tokens.sum()),
        output_tokens=int(trace.output_tokens.sum()),
        blocks=int(chains.length.sum()),
        reusable_tokens=int(chains.reuse.seen_blocks.sum()) * trace.block_size,
        reported_hit_tokens=int(reported_hits.sum()) if len(reported_hits) else None,
        requests_by_lifetime_seconds=dict(zip(map(str, lifetimes), counts.tolist(), strict=True)),
        rows=origin.rows,
        notes=origin.notes,
        warnings=origin.warnings,
    )
