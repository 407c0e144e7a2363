"""What agents would have sent to a model with a shorter context: on reaching it, they compact.

A compaction drops the middle of a prompt. The last blocks before it stand for the summary: they follow the head as
new blocks, and whatever continues them in the trace continues the summary. Each request is rewritten from itself and
from earlier ones alone.

The model must write that summary. So a request for it is added just before the compacted one, which waits for its
answer. `Trace.is_summary` marks the added requests.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvsim.trace.builder import Chain, ChainBuilder
from kvsim.trace.chains import Chains, Nodes
from kvsim.trace.trace import ASKS_FOR_SUMMARY, OPTIONAL_COLUMNS, UNKNOWN, Stop, Trace

_SUMMARY_TOKENS = 4096
# About the system prompt and tools of a coding agent.
_MOST_OPENING_TOKENS = 20_000


def summary_blocks(limit: int, block_size: int) -> int:
    return max(min(_SUMMARY_TOKENS, limit // 8) // block_size, 1)


def awaited_summaries(trace: Trace) -> np.ndarray:
    """By request, return the row of the summary that it waits for, or -1."""
    if not trace.is_summary.any():
        return np.full(len(trace), -1, np.int32)
    previous = trace.turns[0]
    waits = (previous >= 0) & trace.is_summary[previous] & (trace.arrival[previous] == trace.arrival)
    return np.where(waits, previous, -1)


def requests_after_summaries(trace: Trace) -> np.ndarray:
    """By request, return the row of the request that waits for it, if it is a summary; or else -1."""
    summary = awaited_summaries(trace)
    waiting = np.flatnonzero(summary >= 0)
    after = np.full(len(trace), -1, np.int32)
    after[summary[waiting]] = waiting
    return after


class Compacted(NamedTuple):
    """By request of the new trace: whether it is the first after a compaction, and whether its answer was cut."""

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
    # What each summary is asked about: the chain and the tokens of the prompt that no longer fits.
    contexts: list[Chain] = []
    context_tokens: list[int] = []

    def without(gap: _Gap, request: int, base: int | None, shared: int) -> Chain:
        """Return the request's chain less the gap. It has `shared` recorded blocks in common with `base`, if any."""
        dropped, length = gap.stop - gap.start, built[request][1]
        source, kept = (built[request], gap.start) if base is None else (built[base], shared - dropped)
        return builder.extend(source, kept, max(length - dropped, min(length, gap.start)))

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
                contexts.append(without(gap, request, base if continues else None, shared) if gap else built[request])
                context_tokens.append(prompts[request] - (size * (gap.stop - gap.start) if gap else 0))
                gap, continues, compacts[request] = _Gap(min(head, full - summary), full - summary), False, True
        if not gap:
            continue
        built[request] = without(gap, request, base if continues else None, shared)
        prompts[request] -= size * (gap.stop - gap.start)
        gaps[request] = agents_gaps[agent] = gap

    prompt = np.minimum(prompts, max(limit - 1, 1))
    cut_short = prompt + outputs > limit
    output = np.where(cut_short, limit - prompt, trace.output_tokens)

    # A context that leaves no room for the summary loses its end, so that what remains is still cached.
    places = np.flatnonzero(compacts)
    summary_tokens = max(min(size * summary, limit // 2), 1)
    prompt = np.insert(prompt, places, np.minimum(context_tokens, max(limit - summary_tokens, 1)))
    lanes_and_lengths = np.insert(np.array(built, np.int32), places, np.reshape(contexts, (-1, 2)), axis=0)
    rebuilt = Chains(*builder.arrays(), *lanes_and_lengths.T.copy())
    rewritten = replace(
        _with_summaries_before(trace, places),
        chains=rebuilt.cut(np.minimum(rebuilt.length, prompt // size)).balanced(),
        partial=np.zeros(len(prompt), bool),
        input_tokens=prompt,
        output_tokens=np.insert(output, places, summary_tokens),
    )
    return Compacted(rewritten, np.insert(compacts, places, False), np.insert(cut_short, places, False))


def _with_summaries_before(trace: Trace, places: np.ndarray) -> Trace:
    """Return the trace with a row for a summary before each of these requests. Its sizes are still the request's.

    On record, a summary comes and ends with its request. So in a closed loop it takes over the pause before the
    request, and whatever waits for the summary has to wait for the request anyway.
    """
    rows = np.insert(np.arange(len(trace)), places, places)
    # Nothing of the request's own outcome may show in its summary, which finishes before it is sent.
    of_a_summary: dict[str, ArrayLike] = {
        "follows": ASKS_FOR_SUMMARY,
        "stop": Stop.UNKNOWN,
        "hint": np.where(np.isnan(trace.hint[places]), np.nan, 0),
        "reported_hit_tokens": UNKNOWN,
        **{name: OPTIONAL_COLUMNS[name] for name in ("tool", "written_tokens", "written_5m_tokens")},
    }
    columns = {name: np.insert(getattr(trace, name), places, value) for name, value in of_a_summary.items()}
    # Durations are stated, so that an answer that is cut leaves the pause after it as it was.
    return trace.take(rows, duration=(trace.end - trace.arrival)[rows], **columns)
