"""The output of `kvsim explain`."""

from kvsim import text
from kvsim.diagnosis.explain import Explanation, Miss
from kvsim.provenance import Provenance
from kvsim.report.terminal import provenance_line, say


def print_explanation(meta: Provenance, found: Explanation, most: int = 8) -> None:
    gap = found.idle_gap_seconds
    say(
        f"Request {found.request} ({found.session}) arrived at {found.arrival_seconds:,.1f} s, "
        + ("as its agent's first" if gap is None else f"after an idle gap of {text.duration(gap)}")
        + f". It hit {found.hit_blocks:,} of {found.blocks:,} blocks under {found.policy}, "
        f"in a cache of {text.capacity(found.capacity_blocks)} blocks."
    )
    say()
    misses = found.misses
    hidden = misses[most:-2]
    for miss in misses:
        if miss not in hidden:
            say(f"Blocks {miss.start:,} to {miss.stop - 1:,} {_cause(miss)}", "- ")
        elif miss is hidden[0]:
            say(f"Blocks {miss.start:,} to {hidden[-1].stop - 1:,} left earlier still; --json lists each.", "- ")
    if found.overflow_blocks:
        say(f"Its last {found.overflow_blocks:,} blocks did not fit beside the requests in flight.", "- ")
    say("" if misses else "It missed nothing.")
    say(provenance_line(meta))


def _cause(miss: Miss) -> str:
    left, rank = miss.removal, miss.rank
    if miss.cause == "new":
        return "were new: no cache could have had them."
    if miss.cause == "lost_checkpoint":
        return "were cached, but of no use without a checkpoint that an unlimited cache would still have had."
    if miss.cause == "no_checkpoint":
        return "were cached, but no earlier request had kept a checkpoint there to resume from."
    if not left:
        return "were never cached: they overflowed when earlier requests brought them."
    idle = text.duration(left.idle_seconds)
    when = f"at {left.at_seconds:,.1f} s, {idle} after request {left.last_used_by} released them"
    if miss.cause == "expired":
        return f"expired {when}."
    sentence = f"were evicted by request {left.by_request} ({left.by_session}) {when}."
    if rank:
        priority = "" if rank.priority is None else f", with priority {float(rank.priority):.4g}"
        sentence += f" They were the policy's first choice of {rank.leaves:,} leaves{priority};"
        sentence += f" LRU's rank for them was {rank.lru_rank:,}."
    return sentence
