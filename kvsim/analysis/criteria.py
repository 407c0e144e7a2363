"""The measures that a verdict can go by. `--help` imports this module, so it must import nothing heavy."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Criterion:
    """`field` names one of the measures of a replay, or of an engine."""

    name: str
    words: str
    field: str
    unit: Literal["tokens", "share", "seconds", "an hour"]
    higher_is_better: bool = False

    def of(self, measures: object) -> float:
        value: float | None = getattr(measures, self.field)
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
_TTFT_PERCENTILES = (Criterion(f"p{n}-ttft", f"p{n} TTFT", f"p{n}_ttft_seconds", "seconds") for n in (50, 90, 99))

OF_A_REPLAY = {each.name: each for each in (RECOMPUTE_COST, BLOCK_HIT_RATE, COMPUTED_TOKENS, P99_COMPUTED_TOKENS)}
OF_AN_ENGINE = {each.name: each for each in (THROUGHPUT, MEAN_TTFT, *_TTFT_PERCENTILES, TOKEN_HIT_RATE)}
MEASURE_NAMES = tuple(OF_A_REPLAY | OF_AN_ENGINE)
