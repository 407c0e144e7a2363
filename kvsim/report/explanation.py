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
            say(f"Blocks {miss.start:,} to {miss.stop - 1:,} {_cause(miss)}", "- ")
        elif miss is skipped[0]:
            last_block = skipped[-1].stop - 1
            say(f"Blocks {miss.start:,} to {last_block:,} left earlier still; --json says when and why.", "- ")
    if explanation.overflow_blocks:
        say(f"Its last {explanation.overflow_blocks:,} blocks did not fit beside the requests in flight.", "- ")
    say("" if misses else "It missed nothing.")
    say(provenance_line(meta))


def _cause(miss: Miss) -> str:
    """Return why a span of blocks was missed, as the rest of a sentence that begins "Blocks 3 to 7"."""
    if miss.cause == "new":
        return "were new: no cache could have had them."
    if miss.cause == "lost_checkpoint":
        return "were cached, but of no use without a checkpoint that an unlimited cache would still have had."
    if miss.cause == "no_checkpoint":
        return "were cached, but no earlier request had kept a checkpoint there to resume from."
    removal = miss.removal
    if not removal:
        return "were never cached: they overflowed the cache when earlier requests sent them."
    idle_time = text.duration(removal.idle_seconds)
    when = f"at {removal.at_seconds:,.1f} s, {idle_time} after request {removal.last_used_by} released them"
    if miss.cause == "expired":
        return f"expired {when}."
    cause = f"were evicted by request {removal.by_request} ({removal.by_session}) {when}."
    if rank := miss.rank:
        cause += f" They were the policy's first choice of the {rank.leaves:,} leaves that it could evict"
        if rank.priority is not None:
            cause += f", with priority {float(rank.priority):.4g}"
        cause += f"; LRU's rank for them was {rank.lru_rank:,}."
    return cause
