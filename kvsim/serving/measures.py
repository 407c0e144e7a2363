"""The measures of docs/simulate.md, from each request's times."""

from dataclasses import dataclass, field

import numpy as np

from kvsim.plain import INLINE
from kvsim.serving.engine.serve import Served
from kvsim.serving.sessions import SessionMeasures, measure_sessions
from kvsim.serving.tiers import TIERS
from kvsim.settings import TargetOptions
from kvsim.stats import nearest_rank, ratio, total
from kvsim.trace.trace import SECOND

NO_TARGET = TargetOptions()


@dataclass(frozen=True)
class ServingMeasures:
    """Times are simulated. One is None where no request gives it."""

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
    jobs, (start, end), ever_taken = served.jobs, served.measured_us, served.taken
    first = np.searchsorted(jobs["arrival"], start)
    arrived, taken = jobs[first:], ever_taken[first:]
    answered, finished = arrived["first_token"] >= 0, jobs["finish"] >= start

    def seconds_until(moment: str) -> np.ndarray:
        # Starving a request must never look good. So one that is left over from the warm-up counts too, and one
        # that has not got there counts at its wait so far.
        counted = ever_taken & ~((jobs["first_token"] >= 0) & (jobs["first_token"] < start))
        return np.sort((np.where(jobs[moment] >= 0, jobs[moment], end) - jobs["arrival"])[counted]) / SECOND

    ttft, wait, output = seconds_until("first_token"), seconds_until("scheduled"), jobs["output"][finished]
    tpot = np.sort((jobs["finish"] - jobs["first_token"])[finished][output > 1] / (output[output > 1] - 1)) / SECOND
    prompt, hit = total(arrived["prompt"][answered]), total(arrived["hit_tokens"][answered])
    span = max(end - start, 1)
    return ServingMeasures(
        requests=len(arrived),
        rejected=total(~taken),
        compacted=0 if served.compacts is None else total(served.compacts[arrived["row"][taken]]),
        unfinished=total(taken & (arrived["finish"] < 0)),
        input_tokens=prompt,
        hit_tokens=hit,
        tier_hit_tokens={name: total(tokens[answered]) for name, tokens in tier_hits(arrived).items()},
        token_hit_rate=ratio(hit, prompt),
        transferred_tokens=total(arrived["transferred"]),
        preemptions=total(arrived["preemptions"]),
        steps=served.steps,
        mean_ttft_seconds=ratio(float(ttft.sum()), len(ttft)),
        p50_ttft_seconds=nearest_rank(ttft, 50),
        p90_ttft_seconds=nearest_rank(ttft, 90),
        p99_ttft_seconds=nearest_rank(ttft, 99),
        max_ttft_seconds=nearest_rank(ttft, 100),
        mean_wait_seconds=ratio(float(wait.sum()), len(wait)),
        p90_wait_seconds=nearest_rank(wait, 90),
        sessions=measure_sessions(served, idle),
        mean_tpot_seconds=ratio(float(tpot.sum()), len(tpot)),
        p50_tpot_seconds=nearest_rank(tpot, 50),
        p90_tpot_seconds=nearest_rank(tpot, 90),
        requests_per_hour=len(output) * 3600 * SECOND / span,
        goodput_per_hour=None if target == NO_TARGET else total(_met(jobs, target)[finished]) * 3600 * SECOND / span,
        output_tokens_per_second=total(output) * SECOND / span,
        busy_share=served.busy_us / span,
        prefill_share=served.prefill_us / span,
        loading_share=served.loading_us / span,
        simulate_seconds=served.seconds,
    )


def _met(jobs: np.ndarray, target: TargetOptions) -> np.ndarray:
    """By finished request. An answer of one token has no TPOT to miss."""
    ttft = (jobs["first_token"] - jobs["arrival"]) / SECOND
    tpot = (jobs["finish"] - jobs["first_token"]) / np.maximum(jobs["output"] - 1, 1) / SECOND
    return (ttft <= (target.ttft or np.inf)) & (tpot <= (target.tpot or np.inf))


def tier_hits(jobs: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{kind.name}_hit_tokens": jobs["tier_hit_tokens"][:, place] for place, kind in enumerate(TIERS)}


def per_request(served: Served) -> dict[str, np.ndarray]:
    """A column each, for the requests that were not rejected: in replay order, or under `agents` as they arrived.

    What had not happened by the end is negative. `listed` makes a table of it.
    """
    jobs, load = served.jobs, served.load
    done = jobs[served.taken]
    if not load.agents:
        done = done[np.argsort(done["row"], kind="stable")]
    engine, rank = served.engine, done["replica"]
    if engine.prefill:
        # Until it has a decode worker, it has only its prefill worker's number.
        rank = np.where((done["other_ticket"] >= 0), rank, -1)
    columns = {"request": done["row"], "replica": rank // engine.ranks}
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
