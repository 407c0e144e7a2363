"""Lists a simulation's requests as their users saw them.

When an agent compacts its context, the engine serves an extra request that writes the summary. The user never sent that
request, and only waited for it. So each summary is folded into the request that followed it.
"""

from dataclasses import dataclass, fields

import numpy as np

from kvsim.serving.engine.serve import Served
from kvsim.serving.workload.compaction import awaited_summaries, requests_after_summaries


@dataclass(frozen=True, kw_only=True)
class UserRequests:
    """Arrays with one entry for each request that a user sent, in no particular order.

    A request that follows a compaction counts as arriving when its summary did, and includes the summary's preemptions.
    """

    jobs: np.ndarray
    """The engine's record of each request, with the fields of `Job` in `workload/_traffic.pxd`."""
    taken: np.ndarray
    """Whether the engine accepted the request, rather than rejecting it."""
    compacted: np.ndarray
    """Whether the request follows a compaction."""
    summary_us: np.ndarray
    """The time from its summary's first token to the last one, or to the end of the simulation."""
    summary_tokens: np.ndarray
    """The length of its summary, or 0 if it has none or the summary is unfinished."""

    def take(self, chosen: np.ndarray) -> "UserRequests":
        """Return the requests that a mask or an array of indexes chooses."""
        return UserRequests(**{column.name: getattr(self, column.name)[chosen] for column in fields(self)})


def user_requests(served: Served) -> UserRequests:
    """Return the requests that users sent, with each summary folded into the request that waited for it."""
    jobs = served.jobs
    trace = served.trace
    if not trace.is_summary.any():
        zeros = np.broadcast_to(np.int64(0), len(jobs))
        return UserRequests(jobs=jobs, taken=served.taken, compacted=zeros > 0, summary_us=zeros, summary_tokens=zeros)

    is_summary = trace.is_summary[jobs["row"]]
    # A request is not sent until its summary is done. Until then the summary stands in for it, so that a wait counts
    # even if it outlasts the simulation.
    unsent = is_summary & served.taken & (jobs["finish"] < 0)
    kept = ~is_summary | unsent
    # On an array of records, `compress` is several times as fast as indexing with a mask.
    requests = jobs.compress(kept)
    summaries = jobs.compress(is_summary)
    _replace_unfinished_summaries(requests, unsent[kept], served)

    summary_row = awaited_summaries(trace)[requests["row"]]
    summary_index = _find_jobs(summaries, requests["agent"], summary_row)
    waited = summary_index >= 0
    summaries = summaries[summary_index[waited]]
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


def _replace_unfinished_summaries(requests: np.ndarray, unsent: np.ndarray, served: Served) -> None:
    """Turn the jobs marked `unsent`, which are summaries, into the requests that wait for them, in place."""
    rows = requests_after_summaries(served.trace)[requests["row"][unsent]]
    requests["row"][unsent] = rows
    requests["prompt"][unsent] = served.trace.input_tokens[rows]
    requests["output"][unsent] = np.maximum(served.trace.output_tokens[rows], 1)
    for name in ("replica", "prefill_rank", "other_admission_id", "scheduled", "first_token"):
        requests[name][unsent] = -1
    for name in ("hit_tokens", "tier_hit_tokens", "transferred", "preemptions"):
        requests[name][unsent] = 0


def _find_jobs(jobs: np.ndarray, agents: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each pair of an agent and a row of the trace, return the index of that job in `jobs`, or -1.

    Each play of a session has agents of its own, so a pair identifies at most one job.
    """
    if not len(jobs):
        return np.full(len(rows), -1)
    keys = (jobs["agent"].astype(np.int64) << 32) + jobs["row"]
    wanted = (agents.astype(np.int64) << 32) + rows
    order = np.argsort(keys)
    nearest = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
    return np.where(keys[nearest] == wanted, nearest, -1)
