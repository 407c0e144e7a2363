"""The verdict on a service, from simulations that each lift one limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvsim.diagnosis.service.trials import TrialResult

Limit = Literal["cache", "prefill", "decode", "routing", "nothing"]
AMPLE = 8
LOST_TIME = 0.15
MOSTLY_WAITING = 0.75
SHARE_OF_DELAY = 0.25


@dataclass(frozen=True)
class AnswerSeconds:
    """The mean time to the end of an answer of the trace's mean length: today, and with each limit lifted."""

    today: float
    unlimited_cache: float
    best_router: float | None
    ample_gpus: float


def find_limit(
    base: TrialResult,
    unlimited: TrialResult,
    routed: Sequence[TrialResult],
    ample: TrialResult,
) -> tuple[Limit, AnswerSeconds]:
    """`ample` has AMPLE times the replicas, each with an unlimited cache."""
    best_router = min((each.answer_seconds for each in routed), default=None)
    times = AnswerSeconds(base.answer_seconds, unlimited.answer_seconds, best_router, ample.answer_seconds)
    delay, slight = times.today - times.ample_gpus, times.today / 5
    # An agent's requests a second. Comparing throughputs would mostly compare the luck of two runs' pauses.
    pace = base.requests_per_hour / 3600 / base.row.agents if base.row.agents else 0
    if not (
        pace * delay >= LOST_TIME
        or times.today > 2 * times.ample_gpus
        or base.ttft_seconds - ample.ttft_seconds > max(1, ample.ttft_seconds, times.today / 10)
        or pace * times.today >= MOSTLY_WAITING
    ):
        return "nothing", times
    # The floor keeps noise from passing for a cure where there is hardly any delay.
    enough = SHARE_OF_DELAY * max(delay, slight)
    by_cache = times.today - times.unlimited_cache
    if times.best_router is not None and times.today - times.best_router > max(enough, by_cache / 2):
        return "routing", times
    if by_cache > enough:
        return "cache", times
    # One answer alone keeps an engine busy, so decode's share of the time overstates its share of a delay.
    prefill = times.today * _prefill_share(base)
    share = (prefill - times.ample_gpus * _prefill_share(ample)) / delay if delay > slight else _prefill_share(base)
    return "prefill" if share > 0.5 else "decode", times


def _prefill_share(result: TrialResult) -> float:
    """Of the time that the engines are busy."""
    measures = result.row.measures
    return (measures.prefill_share + measures.loading_share) / (measures.busy_share or 1)
