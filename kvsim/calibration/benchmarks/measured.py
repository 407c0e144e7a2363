"""Describes one benchmark of a server: its load, and the times that it measured."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """Numbers of tokens that are spread uniformly from `mean - spread` to `mean + spread`."""

    mean: float
    spread: float = 0


@dataclass(frozen=True, kw_only=True)
class MeasuredBenchmark:
    """One result file, or one row of a table. Its prompts share no prefix."""

    where: str
    """The file, and the place in it."""
    labels: dict[str, str]
    """What the file says of the deployment, by the names in `record.LABELS`."""
    prompt: Lengths
    output: Lengths
    requests: int
    concurrency: int
    """The most requests in flight."""
    tpot_ms: float
    ttft_ms: float | None = None
    request_rate: float | None = None
    """Arrivals a second, or None if each client sends its next request as soon as it has an answer."""
    evenly_spaced: bool = False
    """True if those arrivals come at a constant interval, and False if they are a Poisson process."""
    has_medians: bool = False
    """True if the times are medians over the requests, and False if they are means."""
    acceptance_length: float | None = None

    @property
    def comes_in_waves(self) -> bool:
        """True if clients never wait and all outputs are equally long, so that requests finish and arrive together."""
        return not self.request_rate and not self.output.spread

    @property
    def load(self) -> tuple[float, ...]:
        """A key that is the same for repeats of a benchmark, although their lengths differ a little."""
        rough_prompt = round(math.log(self.prompt.mean), 1)
        rough_output = round(math.log(self.output.mean), 1)
        return rough_prompt, rough_output, self.request_rate or math.inf, self.concurrency
