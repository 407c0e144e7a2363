"""Rewrites a trace as agents would have sent it to a model with a shorter context: on reaching it, they compact.

A compaction drops the middle of a prompt, and keeps its *head*: the system prompt and the tools. The prompt's last
blocks stand for the summary. They follow the head as new blocks, and whatever continues them in the trace continues
the summary. Each request is rewritten from itself and from earlier ones alone.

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
_MAX_OPENING_TOKENS = 20_000


def summary_blocks(limit: int, block_size: int) -> int:
    """Return the blocks of a summary under a context of `limit` tokens, of which it takes at most an eighth."""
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
    """A compacted trace, with two arrays by its requests."""

    trace: Trace
    compacts: np.ndarray
    """Whether the request is the first after a compaction."""
    cut_short: np.ndarray
    """Whether its output was cut to fit the limit."""


class _Gap(NamedTuple):
    """The blocks `start:stop` of a recorded prompt, which compactions have dropped."""

    start: int
    stop: int

    @property
    def blocks(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class _HeadFinder:
    """Finds the head that a compacted prompt keeps: its system prompt and tools, as far as earlier requests show."""

    trace: Trace
    chains: Chains

    @cached_property
    def _tree(self) -> tuple[Nodes, np.ndarray, np.ndarray]:
        """Return the tree, and by node the first request through it and the first from a second session."""
        reuse = self.chains.reuse
        count = len(self.trace)
        crosses_sessions = self.trace.session[reuse.request] != self.trace.session[reuse.earlier]
        sharers = reuse.request[crosses_sessions]
        shared_prefixes = self.chains.take(sharers).cut(reuse.stop[crosses_sessions])
        nodes = self.chains.followed_by(shared_prefixes).nodes()
        first_request = nodes.least(np.append(np.arange(count), sharers))
        shared_since = nodes.least(np.append(np.full(count, count), sharers))
        return nodes, first_request, shared_since

    def head_blocks(self, request: int, context_blocks: int) -> int:
        """Return the length of a request's head: the prefix that it shares with another session so far."""
        nodes, first_request, shared_since = self._tree
        node = child = nodes.of_chain[request]
        while node and shared_since[node] > request:
            child = node
            node = nodes.parent[node]
        if node:
            return min(int(nodes.depth[node]), context_blocks // 2)
        # Many traces hide what sessions share. There, the conversation's opening prompt stands for it.
        opening_blocks = self.chains.shared_length(request, first_request[child]) if child else 0
        return min(opening_blocks, context_blocks // 4, _MAX_OPENING_TOKENS // self.trace.block_size)


class _Compactor:
    """Rewrites a trace's prompts one by one, in order. Its lists are by request, and hold the results."""

    def __init__(self, trace: Trace, chains: Chains, limit: int) -> None:
        self.builder = ChainBuilder(chains.lane_parent, chains.lane_start)
        self.chains: list[Chain] = list(zip(chains.lane.tolist(), chains.length.tolist(), strict=True))
        self.prompt_tokens: list[int] = trace.input_tokens.tolist()
        self.output_tokens: list[int] = np.maximum(trace.output_tokens, 1).tolist()
        self.compacts = np.zeros(len(trace), bool)
        # By compaction: the prompt that no longer fits, which the model is asked to summarize.
        self.summarized_chains: list[Chain] = []
        self.summarized_tokens: list[int] = []

        self._limit = limit
        self._block_size = trace.block_size
        self._summary_blocks = summary_blocks(limit, trace.block_size)
        self._heads = _HeadFinder(trace, chains)
        self._agent = trace.agent.tolist()
        # A request's *base* is the earlier one with which it shares its longest prefix, or -1.
        self._base = chains.reuse.deepest(chains.reuse.earlier, -1).tolist()
        self._shared_blocks = chains.reuse.seen_blocks.tolist()
        self._gap_of_request: dict[int, _Gap] = {}
        self._latest_gap_of_agent: dict[int, _Gap] = {}

    def rewrite(self, request: int) -> None:
        """Drop from a prompt what earlier compactions dropped. If it is still too long, compact it again."""
        excess_tokens = self.prompt_tokens[request] + self.output_tokens[request] - self._limit
        gap = self._gap_of_request.get(self._base[request])
        continues_base = gap is not None and self._shared_blocks[request] > gap.stop
        if not continues_base:
            if excess_tokens <= 0:
                return
            gap = self._gap_of_rewritten_prompt(request, base_has_gap=gap is not None)

        if excess_tokens > self._dropped_tokens(gap) and (wider_gap := self._wider_gap(request, gap)):
            self.summarized_chains.append(self._chain_without(gap, request, continues_base))
            self.summarized_tokens.append(self.prompt_tokens[request] - self._dropped_tokens(gap))
            self.compacts[request] = True
            gap = wider_gap
            continues_base = False
        if gap:
            self.chains[request] = self._chain_without(gap, request, continues_base)
            self.prompt_tokens[request] -= self._dropped_tokens(gap)
            self._gap_of_request[request] = gap
            self._latest_gap_of_agent[self._agent[request]] = gap

    def _gap_of_rewritten_prompt(self, request: int, base_has_gap: bool) -> _Gap | None:
        """Return the agent's latest gap if it has rewritten this prompt, or else None.

        Such a prompt is a miss on record too, so it counts as no new compaction.
        """
        full_blocks = self.prompt_tokens[request] // self._block_size
        was_rewritten = base_has_gap or 2 * self._shared_blocks[request] < full_blocks
        gap = self._latest_gap_of_agent.get(self._agent[request])
        return gap if was_rewritten and gap and gap.stop < full_blocks else None

    def _wider_gap(self, request: int, gap: _Gap | None) -> _Gap | None:
        """Return the gap from the prompt's head to its summary, or None if that would drop nothing more."""
        head_blocks = self._heads.head_blocks(request, self._limit // self._block_size)
        summary_start = self.prompt_tokens[request] // self._block_size - self._summary_blocks
        if summary_start <= (gap.stop if gap else head_blocks):
            return None
        return _Gap(min(head_blocks, summary_start), summary_start)

    def _dropped_tokens(self, gap: _Gap | None) -> int:
        return self._block_size * gap.blocks if gap else 0

    def _chain_without(self, gap: _Gap | None, request: int, continues_base: bool) -> Chain:
        """Return a request's chain less the gap. Past the gap, only what it shares with its base is not new."""
        recorded = self.chains[request]
        if gap is None:
            return recorded
        _, recorded_length = recorded
        length = max(recorded_length - gap.blocks, min(recorded_length, gap.start))
        if continues_base:
            base = self.chains[self._base[request]]
            return self.builder.extend(base, self._shared_blocks[request] - gap.blocks, length)
        return self.builder.extend(recorded, gap.start, length)


def compact(trace: Trace, chains: Chains, limit: int) -> Compacted:
    """Return the trace rewritten so that no request has over `limit` tokens, its output included.

    `chains` are the prompts' full blocks.
    """
    compactor = _Compactor(trace, chains, limit)
    for request in range(len(trace)):
        compactor.rewrite(request)

    # What is still too long is cut: the prompt to leave room for one token, and then the output.
    prompt_tokens = np.minimum(compactor.prompt_tokens, max(limit - 1, 1))
    cut_short = prompt_tokens + compactor.output_tokens > limit
    output_tokens = np.where(cut_short, limit - prompt_tokens, trace.output_tokens)

    # Insert the requests for summaries. One that leaves no room for its answer loses its end, so that the rest hits.
    places = np.flatnonzero(compactor.compacts)
    summary_tokens = max(min(trace.block_size * summary_blocks(limit, trace.block_size), limit // 2), 1)
    summarized_tokens = np.minimum(compactor.summarized_tokens, max(limit - summary_tokens, 1))
    prompt_tokens = np.insert(prompt_tokens, places, summarized_tokens)
    summarized_chains = np.reshape(compactor.summarized_chains, (-1, 2))
    lanes, lengths = np.insert(np.array(compactor.chains, np.int32), places, summarized_chains, axis=0).T.copy()
    new_chains = Chains(*compactor.builder.arrays(), lanes, lengths)
    new_trace = replace(
        _with_summaries_before(trace, places),
        chains=new_chains.cut(np.minimum(lengths, prompt_tokens // trace.block_size)).balanced(),
        partial=np.zeros(len(prompt_tokens), bool),
        input_tokens=prompt_tokens,
        output_tokens=np.insert(output_tokens, places, summary_tokens),
    )
    return Compacted(
        trace=new_trace,
        compacts=np.insert(compactor.compacts, places, False),
        cut_short=np.insert(cut_short, places, False),
    )


def _with_summaries_before(trace: Trace, places: np.ndarray) -> Trace:
    """Return the trace with a row for a summary before each of these requests. Its sizes are still the request's.

    On record, a summary comes and ends with its request. So in a closed loop it takes over the pause before the
    request, and whatever waits for the summary has to wait for the request anyway.
    """
    rows = np.insert(np.arange(len(trace)), places, places)
    # Nothing of the request's own outcome may show in its summary, which finishes before it is sent.
    summary_values: dict[str, ArrayLike] = {
        "follows": ASKS_FOR_SUMMARY,
        "stop": Stop.UNKNOWN,
        "hint": np.where(np.isnan(trace.hint[places]), np.nan, 0),
        "reported_hit_tokens": UNKNOWN,
        **{name: OPTIONAL_COLUMNS[name] for name in ("tool", "written_tokens", "written_5m_tokens", "ttft")},
    }
    columns = {name: np.insert(getattr(trace, name), places, value) for name, value in summary_values.items()}
    # Durations are stated, so that an answer that is cut leaves the pause after it as it was.
    return trace.take(rows, duration=(trace.end - trace.arrival)[rows], **columns)
