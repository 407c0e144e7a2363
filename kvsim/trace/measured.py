"""Compares the cache hits that a log reports with those that its prompts allow.

A gap is judged by the tokens that had to be computed, because those are what a server pays for. Hit rates of 99% and
95% look alike, but the second is five times the prefill.
"""

import numpy as np

from kvsim.trace.table import UNKNOWN, RequestTable

Tokens = int | np.ndarray

# Two counts of computed tokens disagree if one is over this many times the other.
MAX_COMPUTED_RATIO = 1.25
_WARNING_OPENING = "The log reports hits on "


def allowed_hit_tokens(trace: RequestTable) -> np.ndarray:
    """Return, by request, the prompt tokens in whole blocks that an earlier prompt had already sent."""
    allowed: np.ndarray = trace.whole_chains.reuse.seen_blocks.astype(np.int64) * trace.block_size
    return allowed


def most_hit_tokens(trace: RequestTable) -> np.ndarray:
    """Return, by request, the most that a server could hit if it also reuses the agent's previous answer."""
    previous, _ = trace.turns
    previous_answer = np.where(previous < 0, 0, trace.output_tokens[previous])
    most: np.ndarray = np.minimum(allowed_hit_tokens(trace) + previous_answer, trace.input_tokens)
    return most


def computes_far_more(computed: Tokens, other_computed: Tokens, rounding_tokens: Tokens) -> np.ndarray:
    """Return whether one count of computed tokens exceeds another by more than chance and rounding explain.

    Arrays of counts are compared entry by entry.
    """
    return np.greater(computed, MAX_COMPUTED_RATIO * other_computed + rounding_tokens)


def hit_gap_warnings(trace: RequestTable) -> list[str]:
    """Return a warning if the hits that the log reports are far from those of an unlimited cache, and else none.

    The log's own counts are the only check that does not rest on the assumptions made in reading it.
    """
    has_report = trace.reported_hit_tokens != UNKNOWN
    prompts = trace.input_tokens[has_report]
    input_tokens = int(prompts.sum())
    if not input_tokens:
        return []
    reported = input_tokens - int(np.minimum(trace.reported_hit_tokens[has_report], prompts).sum())
    unlimited = input_tokens - int(allowed_hit_tokens(trace)[has_report].sum())
    least_possible = input_tokens - int(most_hit_tokens(trace)[has_report].sum())
    # The server's blocks may end elsewhere than the trace's, which costs each request up to a block.
    rounding_tokens = len(prompts) * trace.block_size
    if computes_far_more(reported, unlimited, rounding_tokens):
        causes = "lost that much, or the log hides what tells prompts apart and hits are overcounted"
    elif computes_far_more(least_possible, reported, rounding_tokens):
        causes = "was warm before the log began, or the log hides what prompts share and hits are undercounted"
    else:
        return []
    return [
        f"{_WARNING_OPENING}{1 - reported / input_tokens:.1%} of input tokens, and an unlimited replay on "
        f"{1 - unlimited / input_tokens:.1%}: {reported:,} computed tokens against {unlimited:,}. "
        f"Either its cache {causes}."
    ]


def is_hit_gap_warning(warning: str) -> bool:
    """Return whether a warning is the one that `hit_gap_warnings` gives."""
    return _WARNING_OPENING in warning
