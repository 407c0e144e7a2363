"""Sorts a timeline's requests into groups that did similar work, and compares each group's times with the formula's.

Single requests are too noisy to fit, and the commonest kind would outweigh the rare long prompts that show what a
prefill costs. So each group counts as about one measurement, however many requests it has.
"""

from dataclasses import dataclass

import numpy as np

from kvsim.calibration.server import MeasuredServer
from kvsim.calibration.step_mix import StepMix
from kvsim.calibration.traffic.timeline import Timeline, step_mixes, ttft_mixes
from kvsim.hardware.constants import Constants
from kvsim.hardware.coverage import Phase
from kvsim.hardware.roofline import Floats, Roofline

# Sizes below these are all alike, since fixed costs hide them.
_SMALL_PREFILL_TOKENS = 64
_SMALL_CONTEXT_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class RequestGroup:
    """Some requests whose TTFTs, or whose TPOTs, took about the same steps."""

    num_requests: int
    mix: StepMix
    """The mean of their mixes."""
    over_formula: float
    """The median of their times, each divided by what the formula gives for its own mix."""
    context_tokens: float
    """Their median prompt for a prefill, and their median context for a decode."""


def request_groups(
    phase: Phase, timeline: Timeline, is_used: np.ndarray, server: MeasuredServer, constants: Constants
) -> dict[tuple[int, ...], RequestGroup]:
    """Return the groups among the requests that `is_used` marks. A key means the same sizes in every timeline."""
    if phase == "prefill":
        mixes = ttft_mixes(timeline, server)
        seconds = timeline.ttft
        contexts = timeline.prompt_tokens
        # A TTFT that includes a wait behind several other prompts says little about the request's own prefill.
        is_used = is_used & (timeline.num_waiting_ahead <= server.num_prefill_ranks)
        size_classes = [
            _size_class(timeline.prompt_tokens - timeline.cached_tokens, _SMALL_PREFILL_TOKENS, ratio=2),
            _size_class(timeline.cached_tokens, _SMALL_CONTEXT_TOKENS, ratio=3),
        ]
    else:
        mixes = step_mixes(timeline, server)
        seconds = timeline.tpot * (server.engine.setup.acceptance_length or 1)
        contexts = timeline.context_tokens
        size_classes = [
            _size_class(mixes.requests, 1, ratio=2),
            _size_class(mixes.kv_reads, _SMALL_CONTEXT_TOKENS, ratio=2**0.5),
            _size_class(mixes.prefill_steps * (mixes.prefill_tokens - mixes.decode_tokens), 1, ratio=2),
        ]

    rows = np.flatnonzero(is_used & (seconds > 0))
    mixes = StepMix(*(np.broadcast_to(column, seconds.shape)[rows] for column in mixes))
    ratios = seconds[rows] / mixes.seconds(Roofline(server.placement_of(phase), constants))
    keys, group_of_row = np.unique(np.column_stack(size_classes)[rows], axis=0, return_inverse=True)
    groups = {}
    for number, key in enumerate(keys.tolist()):
        members = np.flatnonzero(group_of_row.ravel() == number)
        groups[tuple(key)] = RequestGroup(
            num_requests=len(members),
            mix=_mean_mix(StepMix(*(column[members] for column in mixes))),
            over_formula=float(np.median(ratios[members])),
            context_tokens=float(np.median(contexts[rows[members]])),
        )
    return groups


def _size_class(sizes: Floats, smallest: float, ratio: float) -> np.ndarray:
    """Return a whole number for each size, which grows by one whenever the size grows by `ratio`."""
    classes: np.ndarray = np.rint(np.log(np.maximum(sizes / smallest, 1)) / np.log(ratio)).astype(int)
    return classes


def _mean_mix(mixes: StepMix) -> StepMix:
    """Return the mean of several mixes. The tokens in a prefill step are averaged over steps, and not over mixes."""
    mean = StepMix(*(float(np.mean(column)) for column in mixes))
    if not mean.prefill_steps:
        return mean
    return mean._replace(prefill_tokens=float(np.average(mixes.prefill_tokens, weights=mixes.prefill_steps)))
