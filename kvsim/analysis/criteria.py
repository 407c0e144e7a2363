"""The measures by which one policy or rule can be judged against another.

`--help` imports this module, so it must import nothing heavy.
"""

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """One measure of a replay or of a simulated engine, and the direction in which it is better."""

    name: str
    """What `--measure` calls it."""
    words: str
    """What a report calls it."""
    field: str
    """The attribute of the measures that holds it, which may be a dotted path."""
    unit: Literal["tokens", "share", "seconds", "an hour", "times"]
    higher_is_better: bool = False

    def of(self, measures: object) -> float:
        """Return this measure's value. A missing hit rate counts as 0, and any other missing value as NaN."""
        value: float | None = attrgetter(self.field)(measures)
        if value is None:
            # If no request finished, a latency of 0 would look like the best possible result.
            return 0.0 if self.unit == "share" else math.nan
        return value


def _tokens(name: str, words: str, field: str) -> Criterion:
    return Criterion(name=name, words=words, field=field, unit="tokens")


def _seconds(name: str, words: str, field: str) -> Criterion:
    return Criterion(name=name, words=words, field=field, unit="seconds")


def _hit_rate(words: str, field: str) -> Criterion:
    return Criterion(name="hit-rate", words=words, field=field, unit="share", higher_is_better=True)


def _per_hour(name: str, words: str, field: str) -> Criterion:
    return Criterion(name=name, words=words, field=field, unit="an hour", higher_is_better=True)


def _by_name(*criteria: Criterion) -> dict[str, Criterion]:
    return {criterion.name: criterion for criterion in criteria}


RECOMPUTE_COST = _tokens("recompute-cost", "recompute cost", "recompute_cost")
BLOCK_HIT_RATE = _hit_rate("block hit rate", "block_hit_rate")
COMPUTED_TOKENS = _tokens("computed-tokens", "computed tokens", "computed_tokens")
P99_COMPUTED_TOKENS = _tokens("p99-computed-tokens", "p99 computed tokens", "p99_computed_tokens")

THROUGHPUT = _per_hour("throughput", "requests an hour", "requests_per_hour")
GOODPUT = _per_hour("goodput", "goodput", "goodput_per_hour")
MEAN_TTFT = _seconds("ttft", "mean TTFT", "mean_ttft_seconds")
LONGEST_TTFT = _seconds("max-ttft", "longest TTFT", "max_ttft_seconds")
MEAN_TPOT = _seconds("tpot", "mean TPOT", "mean_tpot_seconds")
START_WAIT = _seconds("start-wait", "mean start wait", "sessions.mean_start_wait_seconds")
TURN_WAIT = _seconds("turn-wait", "mean turn wait", "sessions.mean_turn_wait_seconds")
P99_TURN_WAIT = _seconds("p99-turn-wait", "p99 turn wait", "sessions.p99_turn_wait_seconds")
SLOWDOWN = Criterion(
    name="slowdown", words="mean session slowdown", field="sessions.mean_session_slowdown", unit="times"
)
TOKEN_HIT_RATE = _hit_rate("token hit rate", "token_hit_rate")

# What `--measure` accepts for a replay, and for a simulated engine.
REPLAY_CRITERIA = _by_name(RECOMPUTE_COST, BLOCK_HIT_RATE, COMPUTED_TOKENS, P99_COMPUTED_TOKENS)
ENGINE_CRITERIA = _by_name(
    THROUGHPUT,
    GOODPUT,
    MEAN_TTFT,
    _seconds("p50-ttft", "p50 TTFT", "p50_ttft_seconds"),
    _seconds("p90-ttft", "p90 TTFT", "p90_ttft_seconds"),
    _seconds("p99-ttft", "p99 TTFT", "p99_ttft_seconds"),
    MEAN_TPOT,
    START_WAIT,
    TURN_WAIT,
    P99_TURN_WAIT,
    SLOWDOWN,
    TOKEN_HIT_RATE,
)
MEASURE_NAMES = tuple(REPLAY_CRITERIA | ENGINE_CRITERIA)
