"""The measures that a verdict can go by. `--help` imports this module, so it must import nothing heavy."""

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal


@dataclass(frozen=True)
class Criterion:
    """`field` names one of the measures of a replay, or of an engine."""

    name: str
    words: str
    field: str
    unit: Literal["tokens", "share", "seconds", "an hour", "times"]
    higher_is_better: bool = False

    def of(self, measures: object) -> float:
        value: float | None = attrgetter(self.field)(measures)
        if value is None:
            # Where nothing was asked for, nothing was hit. But no time at all must not pass for a short one.
            return 0.0 if self.unit == "share" else math.nan
        return value


RECOMPUTE_COST = Criterion("recompute-cost", "recompute cost", "recompute_cost", "tokens")
BLOCK_HIT_RATE = Criterion("hit-rate", "block hit rate", "block_hit_rate", "share", higher_is_better=True)
COMPUTED_TOKENS = Criterion("computed-tokens", "computed tokens", "computed_tokens", "tokens")
P99_COMPUTED_TOKENS = Criterion("p99-computed-tokens", "p99 computed tokens", "p99_computed_tokens", "tokens")
THROUGHPUT = Criterion("throughput", "requests an hour", "requests_per_hour", "an hour", higher_is_better=True)
MEAN_TTFT = Criterion("ttft", "mean TTFT", "mean_ttft_seconds", "seconds")
LONGEST_TTFT = Criterion("max-ttft", "longest TTFT", "max_ttft_seconds", "seconds")
TOKEN_HIT_RATE = Criterion("hit-rate", "token hit rate", "token_hit_rate", "share", higher_is_better=True)
GOODPUT = Criterion("goodput", "goodput", "goodput_per_hour", "an hour", higher_is_better=True)
START_WAIT = Criterion("start-wait", "mean start wait", "sessions.mean_start_wait_seconds", "seconds")
TURN_WAIT = Criterion("turn-wait", "mean turn wait", "sessions.mean_turn_wait_seconds", "seconds")
P99_TURN_WAIT = Criterion("p99-turn-wait", "p99 turn wait", "sessions.p99_turn_wait_seconds", "seconds")
SLOWDOWN = Criterion("slowdown", "mean session slowdown", "sessions.mean_session_slowdown", "times")
MEAN_TPOT = Criterion("tpot", "mean TPOT", "mean_tpot_seconds", "seconds")
_OF_SESSIONS = START_WAIT, TURN_WAIT, P99_TURN_WAIT, SLOWDOWN
_TTFT_PERCENTILES = (Criterion(f"p{n}-ttft", f"p{n} TTFT", f"p{n}_ttft_seconds", "seconds") for n in (50, 90, 99))

OF_A_REPLAY = {each.name: each for each in (RECOMPUTE_COST, BLOCK_HIT_RATE, COMPUTED_TOKENS, P99_COMPUTED_TOKENS)}
OF_AN_ENGINE = {
    each.name: each
    for each in (THROUGHPUT, GOODPUT, MEAN_TTFT, *_TTFT_PERCENTILES, MEAN_TPOT, *_OF_SESSIONS, TOKEN_HIT_RATE)
}
MEASURE_NAMES = tuple(OF_A_REPLAY | OF_AN_ENGINE)
