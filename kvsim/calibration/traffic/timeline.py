"""Works out from the times of a log's requests what the server was doing while each one waited or decoded.

A log does not show the engine's steps. But it shows when every request decoded, and so how large the batch was at any
moment, and which prompts were computed meanwhile. That gives each request's TTFT and TPOT as a mix of steps. The log
does not say which rank served a request either, so the others are taken to be spread evenly.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvsim.calibration.server import MeasuredServer
from kvsim.calibration.step_mix import StepMix
from kvsim.hardware.roofline import Floats

# With fewer tokens, a TPOT is mostly the jitter of the stream.
_MIN_OUTPUT_FOR_A_TPOT = 8
# An arrival at a busy engine waits for half of the step under way, and for the one that is already scheduled.
_STEPS_BEFORE_A_PREFILL = 1.5


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """What became of each request, as measured or as simulated. Times are in seconds."""

    arrival: Floats
    first_token: Floats
    finish: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats

    @property
    def ttft(self) -> Floats:
        """Each request's time to its first token."""
        return self.first_token - self.arrival

    @property
    def tpot(self) -> Floats:
        """Each request's mean time between tokens, or NaN if its answer is too short to tell."""
        tpot = (self.finish - self.first_token) / np.maximum(self.output_tokens - 1, 1)
        return np.where((self.output_tokens >= _MIN_OUTPUT_FOR_A_TPOT) & (tpot > 0), tpot, np.nan)

    @property
    def num_waiting_ahead(self) -> np.ndarray:
        """How many earlier requests had no token yet when each one arrived."""
        num_earlier = np.argsort(np.argsort(self.arrival, kind="stable"))
        num_answered = np.searchsorted(np.sort(self.first_token), self.arrival, side="right")
        return np.asarray(num_earlier - num_answered)

    @property
    def context_tokens(self) -> Floats:
        """Each request's context halfway through its answer."""
        return self.prompt_tokens + self.output_tokens / 2


class _Decoding:
    """Sums a quantity over the requests that are decoding, at any moment of a timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        event_times = np.concatenate([timeline.first_token, timeline.finish])
        self._event_order = np.argsort(event_times, kind="stable")
        self._event_times = event_times[self._event_order]

    def total_at_arrivals(self, amounts: Floats) -> Floats:
        """Return the sum of `amounts` over the requests that were decoding when each request arrived."""
        num_events_before = np.searchsorted(self._event_times, self._timeline.arrival, side="right")
        return np.maximum(np.append(0, self._totals_after_events(amounts))[num_events_before], 0)

    def mean_total_of_others(self, amounts: Floats) -> Floats:
        """Return the sum of `amounts` over the other decoding requests, averaged over each request's own decoding."""
        timeline = self._timeline
        integral = np.append(0, np.cumsum(self._totals_after_events(amounts)[:-1] * np.diff(self._event_times)))
        at_start = np.interp(timeline.first_token, self._event_times, integral)
        at_end = np.interp(timeline.finish, self._event_times, integral)
        return np.maximum((at_end - at_start) / self._seconds - amounts, 0)

    def total_joining(self, amounts: Floats) -> Floats:
        """Return the sum of `amounts` over the requests that got their first token while each request decoded."""
        timeline = self._timeline
        order = np.argsort(timeline.first_token)
        running_total = np.append(0, np.cumsum(np.broadcast_to(amounts, order.shape)[order]))
        first_tokens = timeline.first_token[order]
        at_start = running_total[np.searchsorted(first_tokens, timeline.first_token, side="right")]
        return running_total[np.searchsorted(first_tokens, timeline.finish, side="right")] - at_start

    @cached_property
    def _seconds(self) -> Floats:
        """How long each request decoded. It is never 0, so that it can divide."""
        return np.maximum(self._timeline.finish - self._timeline.first_token, 1e-9)

    def _totals_after_events(self, amounts: Floats) -> Floats:
        """Return the sum of `amounts` over the decoding requests, just after each first token and each finish."""
        return np.cumsum(np.concatenate([amounts, -amounts])[self._event_order])


def ttft_mixes(timeline: Timeline, server: MeasuredServer) -> StepMix:
    """Return the steps before each request's first token, if it waits for no other prompt."""
    own = server.prefills(prompt_tokens=timeline.prompt_tokens, cached_tokens=timeline.cached_tokens)
    if server.engine.prefill:
        return own
    decoding = _Decoding(timeline)
    batch, context, span_context = (
        decoding.total_at_arrivals(amounts) / server.num_decode_ranks for amounts in _decode_amounts(timeline, server)
    )
    # Below one request to a rank, the batch is the chance that the rank is busy.
    steps_before = _STEPS_BEFORE_A_PREFILL * np.minimum(batch, 1)
    steps_with_decodes = _STEPS_BEFORE_A_PREFILL + own.prefill_steps
    tokens_per_decode = 1 + server.placement.drafts
    return own._replace(
        decode_steps=steps_before,
        decode_tokens=tokens_per_decode * np.maximum(batch, 1),
        prefill_tokens=own.prefill_tokens + tokens_per_decode * batch,
        requests=own.requests + steps_with_decodes * batch,
        kv_reads=steps_with_decodes * context,
        span_reads=steps_with_decodes * span_context,
    )


def step_mixes(timeline: Timeline, server: MeasuredServer) -> StepMix:
    """Return the mean step of each request's rank, over the time in which the request decoded."""
    decoding = _Decoding(timeline)
    batch, context, span_context = (
        amounts + decoding.mean_total_of_others(amounts) / server.num_decode_ranks
        for amounts in _decode_amounts(timeline, server)
    )
    decode_tokens = batch * (1 + server.placement.drafts)
    decodes = StepMix(
        decode_steps=1, decode_tokens=decode_tokens, requests=batch, kv_reads=context, span_reads=span_context
    )
    if server.engine.prefill:
        return decodes

    prefills = server.prefills(prompt_tokens=timeline.prompt_tokens, cached_tokens=timeline.cached_tokens)
    num_steps = np.maximum(timeline.output_tokens - 1, 1) / (server.engine.setup.acceptance_length or 1)
    # A prefill holds up every rank that steps together with its own.
    num_groups = server.engine.setup.replicas if server.placement.ranks_step_together else server.num_decode_ranks

    def per_step(amounts: Floats) -> Floats:
        return decoding.total_joining(amounts) / num_groups / num_steps

    share_with_prefill = np.minimum(per_step(prefills.prefill_steps), 1)
    chunk_tokens = per_step(timeline.prompt_tokens - timeline.cached_tokens) / np.maximum(share_with_prefill, 1e-9)
    return decodes._replace(
        decode_steps=1 - share_with_prefill,
        prefill_steps=share_with_prefill,
        prefill_tokens=chunk_tokens + decode_tokens,
        attention_pairs=per_step(prefills.attention_pairs),
        prefix_reads=per_step(prefills.prefix_reads),
        span_pairs=per_step(prefills.span_pairs),
    )


def _decode_amounts(timeline: Timeline, server: MeasuredServer) -> tuple[Floats, Floats, Floats]:
    """Return what each request adds to a batch: one request, its context, and the part of that within the span."""
    context = timeline.context_tokens
    return np.ones_like(context), context, np.minimum(context, server.placement.shape.span)
