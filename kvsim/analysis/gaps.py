"""Groups requests by how long their agent was idle before sending them."""

import numpy as np

from kvsim.trace.trace import Trace

# The edges are in seconds. There is a label for each band, and a last one for requests that have no gap.
GAP_EDGES = (10, 60, 300, 1800, 3600)
GAP_LABELS = ("under 10 s", "10–60 s", "1–5 min", "5–30 min", "30–60 min", "over 1 h", "first request")


def by_gap(trace: Trace, amounts: np.ndarray, skip: int = 0) -> dict[str, int]:
    """Return the sum of `amounts` in each band of idle gap. There is one amount for each request after `skip`."""
    gaps = trace.idle_gaps[skip:]
    bands = np.searchsorted(GAP_EDGES, gaps, side="right")
    bands[np.isnan(gaps)] = GAP_LABELS.index("first request")
    return {label: int(amounts[bands == band].sum(dtype=np.int64)) for band, label in enumerate(GAP_LABELS)}
