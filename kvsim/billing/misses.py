"""A cause for every input token that a provider says it did not read from its cache."""

import numpy as np

from kvsim.trace.trace import UNKNOWN, Follows, Trace

_REWRITES = {"compaction": Follows.COMPACTION, "changed_model": Follows.MODEL_CHANGE, "changed_prefix": Follows.NOTHING}


def missed_tokens(trace: Trace, seen: np.ndarray, unexpired: np.ndarray, written: np.ndarray) -> dict[str, np.ndarray]:
    """By cause and request. `seen` is what any earlier prompt held, and `unexpired` what a replay hits.

    Each level is at most the one before and none is under the reported hits, so the causes sum to the misses.
    """
    prompt, previous = trace.input_tokens, trace.turns[0]
    read = np.minimum(trace.reported_hit_tokens, prompt)
    before = np.where(previous >= 0, prompt[previous], 0)
    # A chain leaves out its part-filled last block, which is no sign of a rewrite.
    rewritten = seen < before // trace.block_size * trace.block_size
    continued = np.where(rewritten, before, seen)
    left_uncached = (previous >= 0) & (read[previous] != UNKNOWN) & (unexpired <= before)
    stored = np.where(left_uncached, (read + written)[previous], unexpired)
    levels = np.maximum(np.minimum.accumulate([prompt, continued, seen, unexpired, stored, read]), read)
    new, changed, expiry, never_written, unexplained = -np.diff(levels, axis=0)
    return {
        "new": new,
        "expiry": expiry,
        **{cause: changed * (trace.follows == mark) for cause, mark in _REWRITES.items()},
        "never_written": never_written,
        "unexplained": unexplained,
    }
