"""Summarises a trace for `kvsim inspect`: what was read from its files, and what had to be assumed."""

from dataclasses import dataclass, field

import numpy as np

from kvsim.plain import IF_SET
from kvsim.trace.trace import SECOND, UNKNOWN, Trace


@dataclass(frozen=True, kw_only=True)
class SourceInspection:
    """The share of one source in a trace of several. `Inspection` explains the fields."""

    source: str
    sessions: int
    requests: int
    input_tokens: int
    output_tokens: int
    reusable_tokens: int
    reported_hit_tokens: int | None
    first_arrival_seconds: float
    last_arrival_seconds: float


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
    by_source: list[SourceInspection] | None = field(metadata=IF_SET)
    """The figures of each source, if several were read together."""
    rows: dict[str, int]
    notes: list[str]
    warnings: list[str]


def inspect_trace(trace: Trace) -> Inspection:
    """Count a trace's sessions, requests and tokens, and collect the notes that its reader left."""
    origin = trace.origin
    chains = trace.whole_chains
    lifetimes, counts = np.unique(trace.lifetime[trace.lifetime > 0], return_counts=True)
    sources = np.unique(trace.source).tolist()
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
        reported_hit_tokens=_known_total(trace.reported_hit_tokens),
        requests_by_lifetime_seconds=dict(zip(map(str, lifetimes), counts.tolist(), strict=True)),
        by_source=[_inspect_source(trace, source) for source in sources] if len(trace.sources) > 1 else None,
        rows=origin.rows,
        notes=origin.notes,
        warnings=origin.warnings,
    )


def _inspect_source(trace: Trace, source: int) -> SourceInspection:
    """Count the sessions, requests and tokens of one source."""
    rows = np.flatnonzero(trace.source == source)
    return SourceInspection(
        source=trace.source_names[source],
        sessions=len(np.unique(trace.session[rows])),
        requests=len(rows),
        input_tokens=int(trace.input_tokens[rows].sum()),
        output_tokens=int(trace.output_tokens[rows].sum()),
        reusable_tokens=int(trace.whole_chains.reuse.seen_blocks[rows].sum()) * trace.block_size,
        reported_hit_tokens=_known_total(trace.reported_hit_tokens[rows]),
        first_arrival_seconds=float(trace.arrival[rows[0]]) / SECOND,
        last_arrival_seconds=float(trace.arrival[rows[-1]]) / SECOND,
    )


def _known_total(counts: np.ndarray) -> int | None:
    """Return the sum of the counts that are known, or None if none is."""
    known = counts[counts != UNKNOWN]
    return int(known.sum()) if len(known) else None
