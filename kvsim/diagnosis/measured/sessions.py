"""Finds the sessions whose reported hits fall short of what their prompts allow."""

from dataclasses import dataclass, field

import numpy as np

from kvsim.diagnosis.measured.pairs import Pairs
from kvsim.plain import UNLISTED
from kvsim.trace.measured import computes_far_more

# A cache under pressure fails some sessions on the server and others in the simulation, by chance. So none is named
# unless the server computed at least this share more in all.
_MIN_EXTRA_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class ShortSession:
    """A session for which the server computed far more than its prompts called for, and than the simulation did."""

    session: str
    number: int = field(metadata=UNLISTED)
    requests: int
    """Those of its requests whose hits the log reports."""
    reported_hit_rate: float
    allowed_hit_rate: float
    """The hit rate in a cache that never evicts."""
    lost_tokens: int
    """The tokens by which its reported hits fall short of the allowed ones."""


def short_sessions(pairs: Pairs) -> list[ShortSession]:
    """Return the sessions that fall short, those that lose the most tokens first."""
    if pairs.extra_tokens.sum() <= _MIN_EXTRA_SHARE * pairs.sum_with_hits(pairs.simulated.computed_tokens):
        return []
    trace = pairs.trace

    def by_session(values: np.ndarray) -> np.ndarray:
        return np.bincount(trace.session[pairs.has_hits], values[pairs.has_hits], trace.sessions)

    requests = by_session(np.ones(len(trace)))
    input_tokens = by_session(trace.input_tokens)
    computed = by_session(pairs.measured.computed_tokens)
    needed = input_tokens - by_session(pairs.allowed_hit_tokens)
    expected = np.maximum(needed, by_session(pairs.simulated.computed_tokens))
    is_short = computes_far_more(computed, expected, requests * trace.block_size)

    sessions = [
        ShortSession(
            session=trace.session_name(number),
            number=number,
            requests=int(requests[number]),
            reported_hit_rate=float(1 - computed[number] / input_tokens[number]),
            allowed_hit_rate=float(1 - needed[number] / input_tokens[number]),
            lost_tokens=int(computed[number] - needed[number]),
        )
        for number in np.flatnonzero(is_short).tolist()
    ]
    return sorted(sessions, key=lambda session: -session.lost_tokens)
