"""Says what would explain a gap between measured and simulated, from the pattern that the gap has in the log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim import text
from kvsim.diagnosis.measured.figures import FEWEST_TIMED_REQUESTS, Figure, first_with_gap, time_gap
from kvsim.diagnosis.measured.pairs import Pairs, replayed_outcomes
from kvsim.diagnosis.measured.sessions import ShortSession
from kvsim.ingest.scrapes import ServerMetrics
from kvsim.policy.loader import builtin
from kvsim.replay.replay import replay
from kvsim.stats import nearest_rank, total
from kvsim.trace.measured import allowed_hit_tokens, most_hit_tokens
from kvsim.trace.trace import SECOND, Provider, Trace

# A pattern explains a gap if it accounts for this share of it.
_EXPLAINED_SHARE = 0.8
# Lost hits are confined to some sessions if those send at most this share of the requests...
_FEW_SESSIONS_SHARE = 0.5
# ...and to one period if at most this share of the requests arrives in it.
_SHORT_PERIOD_SHARE = 0.2
# A replay misses on the same requests as the server if, of the hits that either loses, both lose this share.
_MIN_OVERLAP = 0.6
# Bisection finds a cache's size to within this factor.
_SIZE_PRECISION = 1.05
# Scrapes are of other traffic than the trace if their mean prompts differ by more than this factor.
_MAX_PROMPT_RATIO = 1.25


@dataclass(frozen=True, kw_only=True)
class GapExplanation:
    """Something that would account for a gap. It fits the evidence, and is not proven by it."""

    cause: str
    words: str


def explain_gaps(
    figures: Sequence[Figure],
    trace: Trace,
    pairs: Pairs | None,
    metrics: ServerMetrics | None,
    sessions: Sequence[ShortSession],
) -> list[GapExplanation]:
    """Return what would explain the gaps among the figures: first those in hits, and then those in times."""
    if all(figure.gap == "none" for figure in figures):
        return []
    explanations = _from_scrapes(figures, trace, metrics) if metrics else []

    computes_more = first_with_gap(figures, "computed_tokens", "higher")
    computes_less = first_with_gap(figures, "computed_tokens", "lower")
    if computes_more and computes_more.source == "log" and pairs:
        explanations += _lost_hits(pairs, sessions)
    elif computes_more and not explanations:
        explanations.append(
            GapExplanation(
                cause="lost_hits",
                words="The server loses hits that the prompts allow. It may get traffic that the trace lacks, its "
                "router may send a session to several replicas, or clients may change the start of their prompts. A "
                "log with each request's cached tokens would tell these apart.",
            )
        )
    if computes_less:
        explanations.append(_extra_hits(pairs if computes_less.source == "log" else None))

    # Lost hits make everything slower, and extra hits make it faster. Such a gap in times needs no other cause.
    if not computes_more and (explanation := _slower(figures, pairs)):
        explanations.append(explanation)
    if not computes_less and first_with_gap(figures, "seconds", "lower"):
        explanations.append(
            GapExplanation(
                cause="faster_server",
                words="The server is faster than the simulated one. Check the GPU, --replicas, --weight-dtype and "
                "--speculative-tokens. If they are right, `kvsim calibrate` fits the step times to your server.",
            )
        )
    return explanations


def _from_scrapes(figures: Sequence[Figure], trace: Trace, metrics: ServerMetrics) -> list[GapExplanation]:
    """Return the explanations that the scrapes themselves give."""
    words_by_cause = {}
    if metrics.is_caching_off:
        words_by_cause["caching_off"] = "The server's metrics say that its prefix caching is turned off."
    for figure in figures:
        if figure.name == "cache_tokens" and figure.gap != "none":
            words_by_cause["cache_size"] = (
                f"The server's cache holds {text.compact(figure.measured)} tokens, and the simulated one "
                f"{text.compact(figure.simulated)}. Without --capacity, the server's size is simulated."
            )
    mean_prompt = float(trace.input_tokens.mean())
    scraped_prompt = metrics.input_tokens / metrics.requests if metrics.requests else mean_prompt
    if max(scraped_prompt, mean_prompt) > _MAX_PROMPT_RATIO * min(scraped_prompt, mean_prompt):
        words_by_cause["other_traffic"] = (
            f"The scrapes seem to be of other traffic than the trace: their mean prompt has {scraped_prompt:,.0f} "
            f"tokens, and the trace's {mean_prompt:,.0f}. Take a scrape at each end of the log's period."
        )
    if first_with_gap(figures, "preemptions", "higher"):
        words_by_cause["preemptions"] = (
            "The server preempts more than the simulation, so its running requests do not fit in its cache. It has "
            "more of them at once than were simulated, or longer answers."
        )
    if first_with_gap(figures, "preemptions", "lower"):
        words_by_cause["preemptions"] = (
            "The server preempts less than the simulation. It has a lighter load, or a lower --max-num-seqs."
        )
    return [GapExplanation(cause=cause, words=words) for cause, words in words_by_cause.items()]


def _lost_hits(pairs: Pairs, sessions: Sequence[ShortSession]) -> list[GapExplanation]:
    """Return why the server computed more: because it lost earlier prompts, or earlier answers, or both."""
    trace = pairs.trace
    if not pairs.sum_with_hits(trace.reported_hit_tokens):
        words = (
            "The log reports no hit at all. Either prefix caching is off, or the log has 0 where the server said "
            "nothing: vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report."
        )
        return [GapExplanation(cause="caching_off", words=words)]

    lost_tokens = np.maximum(pairs.extra_tokens, 0)
    lost_prompt_tokens = np.where(_misses_earlier_prompts(pairs), lost_tokens, 0)
    share_in_prompts = lost_prompt_tokens.sum() / lost_tokens.sum()
    explanations = []
    if share_in_prompts > 1 - _EXPLAINED_SHARE:
        explanations.append(_lost_prompts(pairs, lost_prompt_tokens, sessions))
    if share_in_prompts < _EXPLAINED_SHARE:
        words = (
            f"{1 - share_in_prompts:.0%} of the lost hits are on each agent's previous answer. A server cannot hit an "
            "answer that comes back changed, as when its reasoning is dropped. --no-output-reuse simulates that."
        )
        explanations.append(GapExplanation(cause="answers_not_reused", words=words))
    return explanations


def _misses_earlier_prompts(pairs: Pairs) -> np.ndarray:
    """Return, by request, whether the server missed over a block of what earlier prompts had sent."""
    trace = pairs.trace
    return np.less(trace.reported_hit_tokens + trace.block_size, allowed_hit_tokens(trace))


def _lost_prompts(pairs: Pairs, lost_tokens: np.ndarray, sessions: Sequence[ShortSession]) -> GapExplanation:
    """Return the first cause whose pattern fits the tokens that each request lost."""
    explanation = (
        _smaller_cache(pairs, lost_tokens)
        or _one_period(pairs, lost_tokens)
        or _some_sessions(pairs, lost_tokens, sessions)
    )
    return explanation or GapExplanation(
        cause="scattered_misses",
        words="The lost hits are spread over sessions and over time, and a smaller cache would lose other ones. A "
        "router that sends a session's requests to several replicas does that, and so does text that changes near "
        "the start of every prompt, where the log does not show it.",
    )


def _smaller_cache(pairs: Pairs, lost_tokens: np.ndarray) -> GapExplanation | None:
    """Find the LRU cache that computes as much as the server did. Return it if it misses on the same requests."""
    scenario = pairs.scenario
    lru = builtin("lru")
    measured = pairs.sum_with_hits(pairs.measured.computed_tokens)

    def computed_with(capacity: int) -> np.ndarray:
        return replayed_outcomes(scenario, replay(scenario.schedule, lru, capacity).hit_blocks).computed_tokens

    too_small = 1
    large_enough = max(scenario.schedule.distinct_blocks, 1)
    while large_enough > _SIZE_PRECISION * too_small + 1:
        middle = max(round(math.sqrt(too_small * large_enough)), too_small + 1)
        if pairs.sum_with_hits(computed_with(middle)) >= measured:
            too_small = middle
        else:
            large_enough = middle

    # Whether answers are reused is a question of its own.
    least_computed = np.maximum(pairs.simulated.computed_tokens, pairs.trace.input_tokens - pairs.allowed_hit_tokens)
    also_lost = np.where(pairs.has_hits, np.maximum(computed_with(too_small) - least_computed, 0), 0)
    if np.minimum(lost_tokens, also_lost).sum() < _MIN_OVERLAP * np.maximum(lost_tokens, also_lost).sum():
        return None
    size = text.compact(too_small * pairs.trace.block_size)
    words = f"One LRU cache of about {size} tokens would lose as many hits, and mostly on the same requests."
    if (pairs.trace.provider != Provider.UNKNOWN).any():
        words += " So the provider drops idle prompts sooner than was replayed."
    else:
        words += " So the cache is smaller than was simulated (--capacity), or holds traffic that is not in this log."
    return GapExplanation(cause="smaller_cache", words=words)


def _one_period(pairs: Pairs, lost_tokens: np.ndarray) -> GapExplanation | None:
    """Return an explanation if most of the loss is in one short period, and strikes most sessions that are in it."""
    trace = pairs.trace
    # The shortest span of requests that starts at each request, and holds most of the loss.
    running_total = np.append(0, np.cumsum(lost_tokens))
    ends = np.searchsorted(running_total, running_total[:-1] + _EXPLAINED_SHARE * running_total[-1])
    lengths = np.where(ends <= len(trace), ends - np.arange(len(trace)), len(trace))
    first = int(lengths.argmin())
    period = slice(first, first + int(lengths[first]))
    sessions_in_period = len(np.unique(trace.session[period]))
    sessions_struck = len(np.unique(trace.session[period][lost_tokens[period] > trace.block_size]))
    if lengths[first] > _SHORT_PERIOD_SHARE * len(trace) or sessions_struck <= max(sessions_in_period / 2, 1):
        return None
    start, end = (text.duration(arrival / SECOND) for arrival in trace.arrival[period][[0, -1]])
    return GapExplanation(
        cause="one_period",
        words=f"Most of the hits were lost between {start} and {end} into the log, by most sessions at once. A restart "
        "does that, and so does a burst of traffic that is not in this log. --since and --until can leave it out.",
    )


def _some_sessions(pairs: Pairs, lost_tokens: np.ndarray, sessions: Sequence[ShortSession]) -> GapExplanation | None:
    """Return an explanation if most of the loss is in a minority of the sessions."""
    trace = pairs.trace
    in_short_session = np.isin(trace.session, [session.number for session in sessions])
    share_of_loss = lost_tokens[in_short_session].sum() / lost_tokens.sum()
    if share_of_loss < _EXPLAINED_SHARE or total(in_short_session & pairs.has_hits) > _FEW_SESSIONS_SHARE * total(
        pairs.has_hits
    ):
        return None
    words = (
        f"{share_of_loss:.0%} of the hits lost on earlier prompts are in {len(sessions):,} of the {trace.sessions:,} "
        "sessions. Their clients may change the start of each prompt, with a timestamp, reordered tools or a new cache "
        "salt. Or their requests lack the session id by which a router keeps them on one replica."
    )
    measured_ttft, simulated_ttft = pairs.times("ttft_seconds", ~in_short_session)
    if len(measured_ttft) >= FEWEST_TIMED_REQUESTS:
        measured, simulated = (text.duration(nearest_rank(ttft, 90)) for ttft in (measured_ttft, simulated_ttft))
        words += f" In the other sessions, p90 TTFT is {measured} measured and {simulated} simulated."
    return GapExplanation(cause="some_sessions", words=words)


def _extra_hits(pairs: Pairs | None) -> GapExplanation:
    """Return why the server computed less than the simulation. Without a log's hits, only the usual cause is known."""
    larger_cache = GapExplanation(
        cause="larger_cache",
        words="The server keeps prompts that the simulation loses. It may have a larger cache, host memory "
        "(--host-memory), or a router that keeps each session on one replica (--router).",
    )
    if pairs is None:
        return larger_cache
    trace = pairs.trace
    reported = np.where(pairs.has_hits, trace.reported_hit_tokens, 0)
    gained = np.maximum(-pairs.extra_tokens, 0)
    never_sent = np.clip(reported - most_hit_tokens(trace), 0, gained).sum()
    answers = np.clip(reported - allowed_hit_tokens(trace), 0, gained).sum() - never_sent
    kept = gained.sum() - never_sent - answers
    if never_sent >= max(answers, kept):
        return GapExplanation(
            cause="warm_cache",
            words="The server hit tokens that no earlier request in this log had sent. Its cache was warm before the "
            "log began, or prompts share more than the log shows.",
        )
    if answers >= kept:
        return GapExplanation(
            cause="reused_answers",
            words="The server also hits each agent's previous answer. --output-reuse simulates that.",
        )
    return larger_cache


def _slower(figures: Sequence[Figure], pairs: Pairs | None) -> GapExplanation | None:
    """Return why the server's times are longer although it computes no more, or None if they are not longer."""
    if first_with_gap(figures, "tpot", "higher"):
        return GapExplanation(
            cause="slower_steps",
            words="The server writes its answers more slowly. Check the GPU, --tensor-parallel-size and "
            "--weight-dtype, and whether it serves traffic that is not in this log. If all are right, `kvsim "
            "calibrate` fits the step times to your server.",
        )
    if not first_with_gap(figures, "seconds", "higher"):
        return None
    if pairs and first_with_gap(figures, "ttft", "higher"):
        measured, simulated = (nearest_rank(ttft, 10) or 0 for ttft in pairs.times("ttft_seconds"))
        if time_gap("ttft_seconds", measured, simulated) == "higher":
            return GapExplanation(
                cause="fixed_delay",
                words=f"Even the quickest tenth of the requests wait {text.duration(measured - simulated)} longer for "
                "a first token. That points to time outside the engine, in a network, gateway or tokenizer, or to a "
                "queue that never empties. `kvsim calibrate` fits your server's times.",
            )
    return GapExplanation(
        cause="queueing",
        words="Requests wait longer on the server. It may serve traffic that is not in the trace, have a lower "
        "--max-num-seqs or fewer --replicas, or be slower than estimated, which `kvsim calibrate` corrects.",
    )
