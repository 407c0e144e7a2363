"""Decides what limits a service, from simulations that each lift one possible limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvsim.diagnosis.service.trials import TrialResult

# "unexplained" takes the place of any other limit if the real server's measurements contradict it.
Limit = Literal["cache", "prefill", "decode", "routing", "nothing", "unexplained"]
# A service with "ample GPUs" has this many times today's workers, each with an unlimited cache.
AMPLE = 8
# A service is slow if ample GPUs would save its agents this share of their time...
LOST_TIME = 0.15
# ...or if they spend this share of their time waiting for answers.
MOSTLY_WAITING = 0.75
# The cache or the routing is the limit if fixing it removes this share of the delay.
SHARE_OF_DELAY = 0.25


@dataclass(frozen=True, kw_only=True)
class AnswerSeconds:
    """The mean time to the end of an answer of the trace's mean length: today, and with each limit lifted."""

    today: float
    unlimited_cache: float
    best_router: float | None
    """None if there is nothing to route between."""
    ample_gpus: float


def find_limit(
    baseline: TrialResult,
    unlimited: TrialResult,
    routed: Sequence[TrialResult],
    ample: TrialResult,
) -> tuple[Limit, AnswerSeconds]:
    """Return what limits a service, and the answer times that show it.

    The arguments are the results of today's service, and of the same with an unlimited cache, behind each cache-aware
    router, and with ample GPUs.
    """
    times = AnswerSeconds(
        today=baseline.answer_seconds,
        unlimited_cache=unlimited.answer_seconds,
        best_router=min((result.answer_seconds for result in routed), default=None),
        ample_gpus=ample.answer_seconds,
    )
    if not _is_slow(baseline, ample):
        return "nothing", times

    delay = times.today - times.ample_gpus
    # Where there is hardly any delay, this floor keeps noise from passing for a cure.
    slight_delay = times.today / 5
    min_saving = SHARE_OF_DELAY * max(delay, slight_delay)
    saved_by_cache = times.today - times.unlimited_cache
    if times.best_router is not None and times.today - times.best_router > max(min_saving, saved_by_cache / 2):
        return "routing", times
    if saved_by_cache > min_saving:
        return "cache", times

    prefill_share = _prefill_share(baseline)
    if delay > slight_delay:
        # A single answer keeps an engine busy decoding, so decode's share of the time overstates its share of a delay.
        extra_prefill_seconds = times.today * prefill_share - times.ample_gpus * _prefill_share(ample)
        prefill_share = extra_prefill_seconds / delay
    return "prefill" if prefill_share > 0.5 else "decode", times


def _is_slow(baseline: TrialResult, ample: TrialResult) -> bool:
    """Return whether today's service is slow enough that anything can be said to limit it."""
    # An agent's lost time is worked out from its pace. Comparing the two throughputs would mostly compare the pauses
    # that each simulation happened to draw.
    agents = baseline.row.agents
    requests_per_agent_second = baseline.requests_per_hour / 3600 / agents if agents else 0
    delay = baseline.answer_seconds - ample.answer_seconds
    ttft_delay = baseline.ttft_seconds - ample.ttft_seconds

    agents_lose_time = requests_per_agent_second * delay >= LOST_TIME
    agents_mostly_wait = requests_per_agent_second * baseline.answer_seconds >= MOSTLY_WAITING
    answers_take_twice_as_long = baseline.answer_seconds > 2 * ample.answer_seconds
    # To be noticed, a later first token must be over a second, double the TTFT, and be a tenth of the answer's time.
    first_token_is_late = ttft_delay > max(1, ample.ttft_seconds, baseline.answer_seconds / 10)
    return agents_lose_time or agents_mostly_wait or answers_take_twice_as_long or first_token_is_late


def _prefill_share(result: TrialResult) -> float:
    """Return the share of the engines' busy time that goes to prefill and to loading cached blocks."""
    measures = result.row.measures
    return (measures.prefill_share + measures.loading_share) / (measures.busy_share or 1)
