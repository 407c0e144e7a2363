"""A simulation's requests as their users saw them: each summary is folded into the request that waited for it."""

from dataclasses import dataclass

import numpy as np

from kvsim.serving.engine.serve import Served
from kvsim.serving.workload.compaction import awaited_summaries, requests_after_summaries


@dataclass(frozen=True, kw_only=True)
class UserRequests:
    """One entry for each request of the user's that arrived, in no particular order.

    A request that follows a compaction arrives when its summary is asked for, and has the summary's preemptions too.
    """

    jobs: np.ndarray
    taken: np.ndarray
    """Whether it was not rejected."""
    compacted: np.ndarray
    """Whether it follows a compaction."""
    summary_us: np.ndarray
    """How long it waited between its summary's first token and its last, or the end of the simulation."""
    summary_tokens: np.ndarray
    """The length of its summary, once that has been written."""


def user_requests(served: Served) -> UserRequests:
    jobs, trace = served.jobs, served.trace
    if not trace.is_summary.any():
        zeros = np.broadcast_to(np.int64(0), len(jobs))
        return UserRequests(jobs=jobs, taken=served.taken, compacted=zeros > 0, summary_us=zeros, summary_tokens=zeros)

    is_summary = trace.is_summary[jobs["row"]]
    # A request is not sent until its summary is done. Until then the summary stands in for it, so that a wait counts
    # even if it outlasts the simulation.
    unsent = is_summary & served.taken & (jobs["finish"] < 0)
    kept = ~is_summary | unsent
    requests, summaries = jobs[kept], jobs[is_summary]
    _make_unsent(requests, unsent[kept], served)

    summary_row = awaited_summaries(trace)[requests["row"]]
    found = _find(summaries, requests["agent"], summary_row)
    waited = found >= 0
    summaries = summaries[found[waited]]
    requests["arrival"][waited] = summaries["arrival"]
    requests["preemptions"][waited] += summaries["preemptions"]

    written = summaries["finish"] >= 0
    last_token = np.where(written, summaries["finish"], served.measured_us[1])
    summary_us = np.zeros(len(requests), np.int64)
    summary_us[waited] = np.where(summaries["first_token"] >= 0, last_token - summaries["first_token"], 0)
    summary_tokens = np.zeros(len(requests), np.int64)
    summary_tokens[waited] = np.where(written, summaries["output"], 0)
    return UserRequests(
        jobs=requests,
        taken=served.taken[kept],
        compacted=summary_row >= 0,
        summary_us=summary_us,
        summary_tokens=summary_tokens,
    )


def _make_unsent(requests: np.ndarray, unsent: np.ndarray, served: Served) -> None:
    """Turn the marked jobs, which are summaries, into the requests that wait for them."""
    rows = requests_after_summaries(served.trace)[requests["row"][unsent]]
    requests["row"][unsent] = rows
    requests["prompt"][unsent] = served.trace.input_tokens[rows]
    requests["output"][unsent] = np.maximum(served.trace.output_tokens[rows], 1)
    for name in ("replica", "prefill_rank", "other_admission_id", "scheduled", "first_token"):
        requests[name][unsent] = -1
    for name in ("hit_tokens", "tier_hit_tokens", "transferred", "preemptions"):
        requests[name][unsent] = 0


def _find(jobs: np.ndarray, agents: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the index in `jobs` of the one that each agent sent for each row of the trace, or -1.

    Each playing of a session has agents of its own, so the pair names one job.
    """
    if not len(jobs):
        return np.full(len(rows), -1)
    keys = (jobs["agent"].astype(np.int64) << 32) + jobs["row"]
    wanted = (agents.astype(np.int64) << 32) + rows
    order = np.argsort(keys)
    nearest = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
    return np.where(keys[nearest] == wanted, nearest, -1)
