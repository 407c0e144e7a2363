"""The measures of docs/simulate.md, from each request's times."""

from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class ServingMeasures:
    """Times are simulated. One is None where no request gives it.

    Requests and tokens are the user's: a compaction's summary counts only where a name says so. docs/engine.md has
    the rule.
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


def measure(served: Served, target: TargetOptions = NO_TARGET, idle: np.ndarray | None = None) -> ServingMeasures:
    """Goodput needs a `target`, and slowdowns what `on_an_idle_engine` gives."""
    requests = user_requests(served)
    jobs, (start, end) = requests.jobs, served.measured_us
    arrived = jobs["arrival"] >= start
    taken = arrived & requests.taken
    answered = arrived & (jobs["first_token"] >= 0)
    finished = jobs["finish"] >= start
    # Starving a request must never look good. So one that is left over from the warm-up counts too, and one that has
    # not got there counts at its wait so far.
    counted = requests.taken & ~((jobs["first_token"] >= 0) & (jobs["first_token"] < start))

    def seconds_until(moment: str) -> np.ndarray:
        waited = np.where(jobs[moment] >= 0, jobs[moment], end) - jobs["arrival"] - requests.summary_us
        return np.sort(waited[counted]) / SECOND

    summary_seconds = float(requests.summary_us[counted].sum()) / SECOND
    summarised = arrived & (requests.summary_tokens > 0)
    ttft, wait, output = seconds_until("first_token"), seconds_until("scheduled"), jobs["output"][finished]
    tpot = np.sort((jobs["finish"] - jobs["first_token"])[finished][output > 1] / (output[output > 1] - 1)) / SECOND
    prompt, hit = total(jobs["prompt"][answered]), total(jobs["hit_tokens"][answered])
    span = max(end - start, 1)
    goodput = None if target == NO_TARGET else total(_met(requests, target)[finished]) * 3600 * SECOND / span
    return ServingMeasures(
        requests=total(arrived),
        rejected=total(arrived & ~taken),
        compacted=total(taken & requests.compacted),
        unfinished=total(taken & (jobs["finish"] < 0)),
        input_tokens=prompt,
        hit_tokens=hit,
        tier_hit_tokens={name: total(tokens[answered]) for name, tokens in tier_hits(jobs).items()},
        token_hit_rate=ratio(hit, prompt),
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
        sessions=measure_sessions(served, idle),
        mean_tpot_seconds=ratio(float(tpot.sum()), len(tpot)),
        p50_tpot_seconds=nearest_rank(tpot, 50),
        p90_tpot_seconds=nearest_rank(tpot, 90),
        requests_per_hour=len(output) * 3600 * SECOND / span,
        goodput_per_hour=goodput,
        output_tokens_per_second=total(output) * SECOND / span,
        busy_share=served.busy_us / span,
        prefill_share=served.prefill_us / span,
        loading_share=served.loading_us / span,
        simulate_seconds=served.seconds,
    )


def _met(requests: UserRequests, target: TargetOptions) -> np.ndarray:
    """By finished request. An answer of one token has no TPOT to miss."""
    jobs = requests.jobs
    ttft = (jobs["first_token"] - jobs["arrival"] - requests.summary_us) / SECOND
    tpot = (jobs["finish"] - jobs["first_token"]) / np.maximum(jobs["output"] - 1, 1) / SECOND
    return (ttft <= (target.ttft or np.inf)) & (tpot <= (target.tpot or np.inf))


def tier_hits(jobs: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{kind.name}_hit_tokens": jobs["tier_hit_tokens"][:, place] for place, kind in enumerate(TIERS)}


def per_request(served: Served) -> dict[str, np.ndarray]:
    """A column each, for the requests that were not rejected: in replay order, or under `agents` as they arrived.

    What had not happened by the end is negative. `listed` makes a table of it.
    """
    requests, load = user_requests(served), served.load
    taken = np.flatnonzero(requests.taken)
    order = taken[np.argsort(requests.jobs["arrival" if load.agents else "row"][taken], kind="stable")]
    done = requests.jobs[order]
    # The recorded trace has no summaries, so they take no place in its order.
    recorded_place = np.cumsum(~served.trace.is_summary, dtype=np.int32) - 1
    engine, rank = served.engine, done["replica"]
    if engine.prefill:
        # Until it has a decode worker, it has only its prefill worker's number.
        rank = np.where((done["other_admission_id"] >= 0), rank, -1)
    columns = {"request": recorded_place[done["row"]], "replica": rank // engine.ranks}
    if engine.ranks > 1:
        columns["rank"] = rank % engine.ranks
    if engine.prefill:
        columns |= {
            "prefill_replica": done["prefill_rank"] // engine.entry.ranks,
            "transferred_tokens": done["transferred"],
        }
    columns |= {f"{moment}_us": done[moment] for moment in ("arrival", "scheduled", "first_token", "finish")}
    columns |= {name: done[name] for name in ("hit_tokens", "preemptions")} | tier_hits(done)
    columns |= {"input_tokens": done["prompt"], "output_tokens": done["output"]}
    if served.trace.is_summary.any():
        columns |= {"summary_tokens": requests.summary_tokens[order], "summary_us": requests.summary_us[order]}
    if load.agents:
        columns |= {"seat": done["play"], "play": done["session"], "measured": done["arrival"] >= load.measured_us[0]}
    return columns


def listed(requests: dict[str, np.ndarray], unfinished: bool = False) -> dict[str, np.ndarray]:
    """The finished requests; or all, with NaN for what had not happened by the end."""
    finished = requests["finish_us"] >= 0
    if not unfinished:
        return {name: values[finished] for name, values in requests.items()}
    # Whole microseconds are exact as floats.
    unknown = {name: values < 0 for name, values in requests.items() if name == "replica" or name.endswith("_us")}
    unknown |= {name: unknown["scheduled_us"] for name in requests if name.endswith("hit_tokens")}
    return (
        requests | {name: np.where(unknown[name], np.nan, requests[name]) for name in unknown} | {"finished": finished}
    )
