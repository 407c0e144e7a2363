"""The measures of docs/simulate.md, from each request's times."""

from dataclasses import dataclass

import numpy as np

from kvsim.serving.engine.serve import Served
from kvsim.serving.tiers import TIERS
from kvsim.stats import nearest_rank, ratio, total
from kvsim.trace.trace import SECOND


@dataclass(frozen=True)
class ServingMeasures:
    """Times are simulated. One is None where no request gives it."""

    requests: int
    rejected: int
    compacted: int
    unfinished: int
    input_tokens: int
    hit_tokens: int
    host_hit_tokens: int
    disk_hit_tokens: int
    token_hit_rate: float | None
    preemptions: int
    steps: int
    mean_ttft_seconds: float | None
    p50_ttft_seconds: float | None
    p90_ttft_seconds: float | None
    p99_ttft_seconds: float | None
    max_ttft_seconds: float | None
    mean_wait_seconds: float | None
    p90_wait_seconds: float | None
    mean_tpot_seconds: float | None
    p50_tpot_seconds: float | None
    p90_tpot_seconds: float | None
    requests_per_hour: float
    output_tokens_per_second: float
    busy_share: float
    prefill_share: float
    loading_share: float
    simulate_seconds: float


def measure(served: Served, replicas: int) -> ServingMeasures:
    jobs, load = served.jobs, served.load
    start, end = load.measured_us if load.agents else (int(jobs["arrival"][0]), int(jobs["finish"].max()))
    arrived = jobs[np.searchsorted(jobs["arrival"], start) :]
    taken, answered, finished = arrived["replica"] >= 0, arrived["first_token"] >= 0, jobs["finish"] >= start

    def seconds_until(moment: str) -> np.ndarray:
        # Starving a request must never look good. So one that is left over from the warm-up counts too, and one
        # that has not got there counts at its wait so far.
        counted = (jobs["replica"] >= 0) & ~((jobs["first_token"] >= 0) & (jobs["first_token"] < start))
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
        **{name: total(tokens[answered]) for name, tokens in tier_hits(arrived).items()},
        token_hit_rate=ratio(hit, prompt),
        preemptions=total(arrived["preemptions"]),
        steps=served.steps,
        mean_ttft_seconds=ratio(float(ttft.sum()), len(ttft)),
        p50_ttft_seconds=nearest_rank(ttft, 50),
        p90_ttft_seconds=nearest_rank(ttft, 90),
        p99_ttft_seconds=nearest_rank(ttft, 99),
        max_ttft_seconds=nearest_rank(ttft, 100),
        mean_wait_seconds=ratio(float(wait.sum()), len(wait)),
        p90_wait_seconds=nearest_rank(wait, 90),
        mean_tpot_seconds=ratio(float(tpot.sum()), len(tpot)),
        p50_tpot_seconds=nearest_rank(tpot, 50),
        p90_tpot_seconds=nearest_rank(tpot, 90),
        requests_per_hour=len(output) * 3600 * SECOND / span,
        output_tokens_per_second=total(output) * SECOND / span,
        busy_share=served.busy_us / (span * replicas),
        prefill_share=served.prefill_us / (span * replicas),
        loading_share=served.loading_us / (span * replicas),
        simulate_seconds=served.seconds,
    )


def tier_hits(jobs: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{kind.name}_hit_tokens": jobs["tier_hit_tokens"][:, place] for place, kind in enumerate(TIERS)}


def per_request(served: Served) -> dict[str, np.ndarray]:
    """A column each, for the finished requests: in replay order, or under `agents` as they arrived."""
    jobs, load = served.jobs, served.load
    done = jobs[jobs["finish"] >= 0]
    if not load.agents:
        done = done[np.argsort(done["row"], kind="stable")]
    columns = {"request": done["row"], "replica": done["replica"]}
    columns |= {f"{moment}_us": done[moment] for moment in ("arrival", "scheduled", "first_token", "finish")}
    columns |= {name: done[name] for name in ("hit_tokens", "preemptions")} | tier_hits(done)
    columns |= {"input_tokens": done["prompt"], "output_tokens": done["output"]}
    if load.agents:
        columns |= {"seat": done["play"], "play": done["session"], "measured": done["arrival"] >= load.measured_us[0]}
    return columns
