"""What agents would have sent to a model with a shorter context: on reaching it, they compact.

A compaction drops the middle of a prompt. The last blocks before it stand for the summary: they follow the head as
new blocks, and whatever continues them in the trace continues the summary. Each request is rewritten from itself and
from earlier ones alone.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvsim.trace.builder import ChainBuilder
from kvsim.trace.chains import Chains, Nodes
from kvsim.trace.trace import Trace

_SUMMARY_TOKENS = 4096
# About the system prompt and tools of a coding agent.
_MOST_OPENING_TOKENS = 20_000


def summary_blocks(limit: int, block_size: int) -> int:
    return max(min(_SUMMARY_TOKENS, limit // 8) // block_size, 1)


class Compacted(NamedTuple):
    """By request: whether it is the first after a compaction, and whether its answer was cut at the limit."""

    trace: Trace
    compacts: np.ndarray
    cut_short: np.ndarray


class _Gap(NamedTuple):
    """The recorded blocks `start:stop` are gone."""

    start: int
    stop: int


@dataclass(frozen=True)
class _Heads:
    """Finds what a prompt keeps: its system prompt and tools, as far as earlier requests show them."""

    trace: Trace
    chains: Chains

    @cached_property
    def _tree(self) -> tuple[Nodes, np.ndarray, np.ndarray]:
        """The nodes, the first request through each, and the first at which two sessions had been through it."""
        reuse, session, count = self.chains.reuse, self.trace.session, len(self.trace)
        crosses = session[reuse.request] != session[reuse.earlier]
        meetings = reuse.request[crosses]
        nodes = self.chains.followed_by(self.chains.take(meetings).cut(reuse.stop[crosses])).nodes()
        first = nodes.least(np.append(np.arange(count), meetings))
        return nodes, first, nodes.least(np.append(np.full(count, count), meetings))

    def blocks(self, request: int, context_blocks: int) -> int:
        nodes, first, shared_since = self._tree
        node = below = nodes.of_chain[request]
        while node and shared_since[node] > request:
            node, below = nodes.parent[node], node
        if node:
            return min(int(nodes.depth[node]), context_blocks // 2)
        # Many traces hide what sessions share. There, the conversation's opening prompt stands for it.
        opening = self.chains.shared_length(request, first[below]) if below else 0
        return min(opening, context_blocks // 4, _MOST_OPENING_TOKENS // self.trace.block_size)


def compact(trace: Trace, chains: Chains, limit: int) -> Compacted:
    """`chains` are the prompts' full blocks. No request of the result has over `limit` tokens with its answer."""
    size, heads, builder = trace.block_size, _Heads(trace, chains), ChainBuilder()
    builder.parent.extend(chains.lane_parent.tolist())
    builder.start.extend(chains.lane_start.tolist())
    built = list(zip(chains.lane.tolist(), chains.length.tolist(), strict=True))
    prompts, outputs = trace.input_tokens.tolist(), np.maximum(trace.output_tokens, 1).tolist()
    compacts, summary = np.zeros(len(trace), bool), summary_blocks(limit, size)
    gaps: dict[int, _Gap] = {}
    agents_gaps: dict[int, _Gap] = {}
    earlier = chains.reuse.deepest(chains.reuse.earlier, -1).tolist(), chains.reuse.seen_blocks.tolist()
    for request, (base, shared, agent) in enumerate(zip(*earlier, trace.agent.tolist(), strict=True)):
        gap, excess = gaps.get(base), prompts[request] + outputs[request] - limit
        continues = gap is not None and shared > gap.stop
        if not continues and excess <= 0:
            continue
        full = prompts[request] // size
        if not continues:
            # A prompt that its agent rewrote is a miss on record too, and no new compaction.
            gap = agents_gaps.get(agent) if gap or 2 * shared < full else None
            gap = gap if gap and gap.stop < full else None
        if not gap or excess > size * (gap.stop - gap.start):
            head = heads.blocks(request, limit // size)
            if full - summary > (gap.stop if gap else head):
                gap, continues, compacts[request] = _Gap(min(head, full - summary), full - summary), False, True
        if not gap:
            continue
        dropped, length = gap.stop - gap.start, built[request][1]
        source, kept = (built[base], shared - dropped) if continues else (built[request], gap.start)
        built[request] = builder.extend(source, kept, max(length - dropped, min(length, gap.start)))
        prompts[request] -= size * dropped
        gaps[request] = agents_gaps[agent] = gap

    prompt = np.minimum(prompts, max(limit - 1, 1))
    cut_short = prompt + outputs > limit
    output = np.where(cut_short, limit - prompt, trace.output_tokens)
    rebuilt = Chains(*builder.arrays(), *np.array(built, np.int32).T.copy())
    rewritten = trace.take(
        slice(None),
        chains=rebuilt.cut(np.minimum(rebuilt.length, prompt // size)).balanced(),
        partial=np.zeros(len(trace), bool),
        input_tokens=prompt,
        output_tokens=output,
        # An answer that is cut leaves the pause after it as it was.
        duration=trace.end - trace.arrival,
    )
    return Compacted(rewritten, compacts, cut_short)
