"""Computes a simulation's measures from the times of its requests. docs/simulate.md defines each measure."""

from dataclasses import dataclass, field, fields

import numpy as np

from kvsim.plain import INLINE
from kvsim.serving.compacted import UserRequests, user_requests
from kvsim.serving.engine.serve import Served
from kvsim.serving.sessions import SessionMeasures, measure_sessions
from kvsim.serving.tiers import TIERS
from kvsim.settings import TargetOptions
from kvsim.stats import nearest_rank, ratio, total
from kvsim.trace.trace import SECOND

NO_TARGET = TargetOptions()
_HOUR = 3600 * SECOND


@dataclass(frozen=True, kw_only=True)
class ServingMeasures:
    """The results of one simulation. A measure is None if there was no request to take it from.

    Every time is simulated, except `simulate_seconds`. Requests and tokens are those that users sent: the summary that
    a compaction writes counts only in the fields whose names mention it.
    """

    requests: int
    rejected: int
    compacted: int
    unfinished: int
    input_tokens: int
    hit_tokens: int
    tier_hit_tokens: dict[str, int] = field(metadata=INLINE)
    token_hit_rate: float | None
    transferred_tokens: int
    preemptions: int
    steps: int
    mean_ttft_seconds: float | None
    p50_ttft_seconds: float | None
    p90_ttft_seconds: float | None
    p99_ttft_seconds: float | None
    max_ttft_seconds: float | None
    summary_tokens: int
    mean_summary_seconds: float | None
    mean_ttft_with_summaries_seconds: float | None
    mean_wait_seconds: float | None
    p90_wait_seconds: float | None
    sessions: SessionMeasures = field(metadata=INLINE)
    mean_tpot_seconds: float | None
    p50_tpot_seconds: float | None
    p90_tpot_seconds: float | None
    requests_per_hour: float
    goodput_per_hour: float | None
    output_tokens_per_second: float
    busy_share: float
    prefill_share: float
    loading_share: float
    simulate_seconds: float


@dataclass(frozen=True, kw_only=True)
class SourceMeasures:
    """The results of one source's requests, in a simulation that served several sources together."""

    source: str
    requests: int
    rejected: int
    unfinished: int
    input_tokens: int
    hit_tokens: int
    token_hit_rate: float | None
    mean_ttft_seconds: float | None
    p50_ttft_seconds: float | None
    p90_ttft_seconds: float | None
    p99_ttft_seconds: float | None
    mean_tpot_seconds: float | None
    p50_tpot_seconds: float | None
    p90_tpot_seconds: float | None
    requests_per_hour: float
    goodput_per_hour: float | None
    output_tokens_per_second: float


def measure(served: Served, target: TargetOptions = NO_TARGET, idle: np.ndarray | None = None) -> ServingMeasures:
    """Return the measures of a simulation, over its measured period.

    Goodput is measured only if a `target` is given. Slowdowns need `idle`, the result of `idle_engine_times`.
    """
    return _measure_requests(user_requests(served), served, target, measure_sessions(served, idle))


def measure_sources(served: Served, target: TargetOptions, sessions: SessionMeasures) -> list[SourceMeasures]:
    """Return the measures of each source's requests. `sessions` are the session measures of the whole simulation."""
    trace = served.trace
    requests = user_requests(served)
    source_of_request = trace.source[requests.jobs["row"]]
    names = [measure.name for measure in fields(SourceMeasures) if measure.name != "source"]
    by_source = []
    for source in np.unique(trace.source).tolist():
        measures = _measure_requests(requests.take(source_of_request == source), served, target, sessions)
        values = {name: getattr(measures, name) for name in names}
        by_source.append(SourceMeasures(source=trace.source_names[source], **values))
    return by_source


def _measure_requests(
    requests: UserRequests, served: Served, target: TargetOptions, sessions: SessionMeasures
) -> ServingMeasures:
    """Return the measures of these requests, with those of the engine and the sessions as a whole."""
    jobs = requests.jobs
    start_us, end_us = served.measured_us
    period_us = max(end_us - start_us, 1)

    # Masks over the requests.
    arrived = jobs["arrival"] >= start_us
    accepted = arrived & requests.taken
    has_first_token = jobs["first_token"] >= 0
    answered = arrived & has_first_token
    finished = jobs["finish"] >= start_us
    summarised = arrived & (requests.summary_tokens > 0)
    # Starving a request must never look good. So latencies include a request that is left over from the warm-up, and
    # one that is still waiting at the end counts at its wait so far.
    answered_in_warmup = has_first_token & (jobs["first_token"] < start_us)
    has_latency = requests.taken & ~answered_in_warmup

    def sorted_seconds_until(moment: str) -> np.ndarray:
        reached_us = np.where(jobs[moment] >= 0, jobs[moment], end_us)
        waited_us = reached_us - jobs["arrival"] - requests.summary_us
        return np.sort(waited_us[has_latency]) / SECOND

    ttft = sorted_seconds_until("first_token")
    wait = sorted_seconds_until("scheduled")
    tpot = _sorted_tpot_seconds(jobs, finished)
    summary_seconds = float(requests.summary_us[has_latency].sum()) / SECOND
    input_tokens = total(jobs["prompt"][answered])
    hit_tokens = total(jobs["hit_tokens"][answered])
    goodput = None
    if target != NO_TARGET:
        goodput = total(_meets_target(requests, target)[finished]) * _HOUR / period_us

    return ServingMeasures(
        requests=total(arrived),
        rejected=total(arrived & ~accepted),
        compacted=total(accepted & requests.compacted),
        unfinished=total(accepted & (jobs["finish"] < 0)),
        input_tokens=input_tokens,
        hit_tokens=hit_tokens,
        tier_hit_tokens={name: total(tokens[answered]) for name, tokens in _tier_hit_columns(jobs).items()},
        token_hit_rate=ratio(hit_tokens, input_tokens),
        transferred_tokens=total(jobs["transferred"][arrived]),
        preemptions=total(jobs["preemptions"][arrived]),
        steps=served.steps,
        mean_ttft_seconds=ratio(float(ttft.sum()), len(ttft)),
        p50_ttft_seconds=nearest_rank(ttft, 50),
        p90_ttft_seconds=nearest_rank(ttft, 90),
        p99_ttft_seconds=nearest_rank(ttft, 99),
        max_ttft_seconds=nearest_rank(ttft, 100),
        summary_tokens=total(requests.summary_tokens[arrived]),
        mean_summary_seconds=ratio(float(requests.summary_us[summarised].sum()) / SECOND, total(summarised)),
        mean_ttft_with_summaries_seconds=ratio(float(ttft.sum()) + summary_seconds, len(ttft)),
        mean_wait_seconds=ratio(float(wait.sum()), len(wait)),
        p90_wait_seconds=nearest_rank(wait, 90),
        sessions=sessions,
        mean_tpot_seconds=ratio(float(tpot.sum()), len(tpot)),
        p50_tpot_seconds=nearest_rank(tpot, 50),
        p90_tpot_seconds=nearest_rank(tpot, 90),
        requests_per_hour=total(finished) * _HOUR / period_us,
        goodput_per_hour=goodput,
        output_tokens_per_second=total(jobs["output"][finished]) * SECOND / period_us,
        busy_share=served.busy_us / period_us,
        prefill_share=served.prefill_us / period_us,
        loading_share=served.loading_us / period_us,
        simulate_seconds=served.seconds,
    )


def _sorted_tpot_seconds(jobs: np.ndarray, finished: np.ndarray) -> np.ndarray:
    """Return the time per output token of each finished request that has more than one such token."""
    has_tpot = finished & (jobs["output"] > 1)
    decode_us = (jobs["finish"] - jobs["first_token"])[has_tpot]
    return np.sort(decode_us / (jobs["output"][has_tpot] - 1)) / SECOND


def _meets_target(requests: UserRequests, target: TargetOptions) -> np.ndarray:
    """Return whether each request met the target. This means something only for the requests that finished."""
    jobs = requests.jobs
    ttft = (jobs["first_token"] - jobs["arrival"] - requests.summary_us) / SECOND
    # An answer of one token gets a TPOT of 0, so it cannot miss that part of the target.
    tpot = (jobs["finish"] - jobs["first_token"]) / np.maximum(jobs["output"] - 1, 1) / SECOND
    return (ttft <= (target.ttft or np.inf)) & (tpot <= (target.tpot or np.inf))


def _tier_hit_columns(jobs: np.ndarray) -> dict[str, np.ndarray]:
    """Return the tokens that each job loaded from each tier, by the name of the tier's column."""
    return {f"{kind.name}_hit_tokens": jobs["tier_hit_tokens"][:, index] for index, kind in enumerate(TIERS)}


def per_request(served: Served) -> dict[str, np.ndarray]:
    """Return the columns of the per-request table, with a row for each request that was not rejected.

    Rows are in the trace's order, or with `--agents` in order of arrival. A time that was not reached by the end is
    negative. `listed` prepares these columns for the user.
    """
    requests = user_requests(served)
    engine = served.engine
    accepted = np.flatnonzero(requests.taken)
    sort_key = requests.jobs["arrival" if served.load.agents else "row"]
    order = accepted[np.argsort(sort_key[accepted], kind="stable")]
    jobs = requests.jobs[order]

    # The user's trace has no summaries, so they are skipped when its requests are numbered.
    index_in_trace = np.cumsum(~served.trace.is_summary, dtype=np.int32) - 1
    rank = jobs["replica"]
    if engine.prefill:
        # Until a job has a decode worker, its `replica` is that of its prefill worker.
        rank = np.where(jobs["other_admission_id"] >= 0, rank, -1)

    columns = {"request": index_in_trace[jobs["row"]], "replica": rank // engine.ranks}
    if len(served.trace.sources) > 1:
        columns["source"] = np.array(served.trace.source_names)[served.trace.source[jobs["row"]]]
    if engine.ranks > 1:
        columns["rank"] = rank % engine.ranks
    if engine.prefill:
        columns["prefill_replica"] = jobs["prefill_rank"] // engine.entry.ranks
        columns["transferred_tokens"] = jobs["transferred"]
    for moment in ("arrival", "scheduled", "first_token", "finish"):
        columns[f"{moment}_us"] = jobs[moment]
    columns["hit_tokens"] = jobs["hit_tokens"]
    columns["preemptions"] = jobs["preemptions"]
    columns |= _tier_hit_columns(jobs)
    columns["input_tokens"] = jobs["prompt"]
    columns["output_tokens"] = jobs["output"]
    if served.trace.is_summary.any():
        columns["summary_tokens"] = requests.summary_tokens[order]
        columns["summary_us"] = requests.summary_us[order]
    if served.load.agents:
        columns["seat"] = jobs["play"]
        columns["play"] = jobs["session"]
        columns["measured"] = jobs["arrival"] >= served.load.measured_us[0]
    return columns


def per_request_table(requests: dict[str, np.ndarray], unfinished: bool = False) -> dict[str, np.ndarray]:
    """Return the finished requests' rows of the columns from `per_request`.

    With `unfinished`, return every row instead, with a column `finished` and NaN for what was not known by the end.
    """
    finished = requests["finish_us"] >= 0
    if not unfinished:
        return {name: values[finished] for name, values in requests.items()}
    # NaN makes a column floating-point, which still holds whole microseconds exactly.
    columns = {}
    for name, values in requests.items():
        if name == "replica" or name.endswith("_us"):
            columns[name] = np.where(values < 0, np.nan, values)
        elif name.endswith("hit_tokens"):
            columns[name] = np.where(requests["scheduled_us"] < 0, np.nan, values)
        else:
            columns[name] = values
    columns["finished"] = finished
    return columns
