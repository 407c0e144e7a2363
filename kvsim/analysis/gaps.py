"""Tokens by the idle gap before the request that computed them."""

import numpy as np

from kvsim.trace.trace import Trace

GAP_EDGES = (10, 60, 300, 1800, 3600)
GAP_LABELS = ("under 10 s", "10–60 s", "1–5 min", "5–30 min", "30–60 min", "over 1 h", "first request")


def by_gap(trace: Trace, amounts: np.ndarray, skip: int = 0) -> dict[str, int]:
    """`amounts` covers the requests after the first `skip`. An agent's first request has no gap."""
    gaps = trace.idle_gaps[skip:]
    band = np.where(np.isnan(gaps), len(GAP_EDGES) + 1, np.searchsorted(GAP_EDGES, gaps, side="right"))
    return {label: int(amounts[band == index].sum(dtype=np.int64)) for index, label in enumerate(GAP_LABELS)}
