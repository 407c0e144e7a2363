"""The output of `kvsim explain`."""

from kvsim import text
from kvsim.diagnosis.explain import Explanation, Miss
from kvsim.provenance import Provenance
from kvsim.report.terminal import provenance_line, say

# Of a long list of missed spans of blocks, only the first and the last few are explained.
_NUM_FIRST_MISSES = 8
_NUM_LAST_MISSES = 2


def print_explanation(meta: Provenance, explanation: Explanation) -> None:
    """Print what one request hit, and why it missed each of its other blocks."""
    if explanation.idle_gap_seconds is None:
        arrival = "as its agent's first request"
    else:
        arrival = f"after an idle gap of {text.duration(explanation.idle_gap_seconds)}"
    say(
        f"Request {explanation.request} ({explanation.session}) arrived at {explanation.arrival_seconds:,.1f} s, "
        f"{arrival}. It hit {explanation.hit_blocks:,} of {explanation.blocks:,} blocks under {explanation.policy}, "
        f"in a cache of {text.capacity(explanation.capacity_blocks)} blocks."
    )
    say()
    misses = explanation.misses
    skipped = misses[_NUM_FIRST_MISSES:-_NUM_LAST_MISSES]
    for miss in misses:
        if miss not in skipped:
            say(f"{_span(miss)}: {_cause(miss)}", "- ")
        elif miss is skipped[0]:
            last_block = skipped[-1].stop - 1
            say(f"Blocks {miss.start:,} to {last_block:,}: lost earlier still; --json says when and why.", "- ")
    if explanation.overflow_blocks:
        say(f"Its last {explanation.overflow_blocks:,} blocks did not fit beside the requests in flight.", "- ")
    say("" if misses else "It missed nothing.")
    say(provenance_line(meta))


def _span(miss: Miss) -> str:
    last_block = miss.stop - 1
    return f"Block {last_block:,}" if miss.start == last_block else f"Blocks {miss.start:,} to {last_block:,}"


def _cause(miss: Miss) -> str:
    """Return why a span of blocks was missed, in words that follow "Blocks 3 to 7:"."""
    if miss.cause == "new":
        return "new, so no cache could have helped."
    if miss.cause == "lost_checkpoint":
        return "cached, but of no use without a checkpoint that an unlimited cache would still have had."
    if miss.cause == "no_checkpoint":
        return "cached, but no earlier request had kept a checkpoint there to resume from."
    removal = miss.removal
    if not removal:
        return "never cached, since the earlier requests with this prefix overflowed the cache."
    idle_time = text.duration(removal.idle_seconds)
    when = f"at {removal.at_seconds:,.1f} s, {idle_time} after request {removal.last_used_by} had finished"
    if miss.cause == "expired":
        return f"expired {when}."
    cause = f"evicted by request {removal.by_request} ({removal.by_session}) {when}."
    rank = miss.rank
    if rank and rank.leaves == 1:
        cause += " No other leaf could be evicted."
    elif rank:
        cause += f" Of the {rank.leaves:,} leaves that could be evicted, the policy chose this one first"
        if rank.priority is not None:
            cause += f", with priority {float(rank.priority):.4g}"
        cause += f"; LRU's rank for it was {rank.lru_rank:,}."
    return cause
