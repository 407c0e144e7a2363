"""Finds the answers that come back: those that their agent's next prompt contains.

An engine caches an answer as it writes it, so that prompt can hit the answer's blocks. docs/engine.md has the rule.
"""

import numpy as np

from kvsim.trace.builder import rebuilt_chains
from kvsim.trace.chains import Chains
from kvsim.trace.table import UNKNOWN, RequestTable

# The formats of the logs that engines write themselves.
_ENGINE_LOGS = ("vllm", "sglang", "dynamo", "recording")


def blocks_with_answer(trace: RequestTable) -> np.ndarray:
    """Return, by request, the full blocks of its prompt and answer. An answer's last token is never computed."""
    computed_tokens = trace.input_tokens + np.maximum(trace.output_tokens, 1) - 1
    return (computed_tokens // trace.block_size).astype(np.int32)


def repeated_answer_ends(trace: RequestTable, chains: Chains) -> np.ndarray:
    """Return, by request, the depth to which its prompt is its agent's previous prompt and answer.

    That is 0 unless it covers a block of the answer. `chains` are the prompts' full blocks. Each entry depends only on
    its request and the previous one.
    """
    previous, _ = trace.turns
    previous_prompt = trace.input_tokens[previous]
    previous_output = np.maximum(trace.output_tokens[previous], 1)
    # A prompt that grew by less than the answer has dropped something, such as the model's thinking.
    by_lengths = np.where(trace.input_tokens >= previous_prompt + previous_output, previous_output, 0)
    repeated_tokens = np.where(trace.repeated_output_tokens == UNKNOWN, by_lengths, trace.repeated_output_tokens)
    end = np.minimum((previous_prompt + repeated_tokens) // trace.block_size, blocks_with_answer(trace)[previous])
    end = np.minimum(end, chains.length)

    previous_length = chains.length[previous]
    continues_prompt = chains.cut(np.minimum(previous_length, chains.length)).lane == chains.lane[previous]
    comes_back = (previous >= 0) & (repeated_tokens > 0) & continues_prompt & (end > previous_length)
    return np.where(comes_back, end, 0).astype(np.int32)


def chains_with_answers(trace: RequestTable, repeated_answer_end: np.ndarray) -> Chains:
    """Return each request's full blocks, with those of its answer, as a cache that holds answers would name them.

    Every answer gets new blocks, so that no chain depends on a later request. A prompt that repeats an answer takes
    those blocks, unless it shares still more with an earlier prompt.
    """
    reuse = trace.whole_chains.reuse
    repeats_answer = (repeated_answer_end > 0) & (repeated_answer_end >= reuse.seen_blocks)
    bases = np.where(repeats_answer, trace.turns[0], reuse.deepest(reuse.earlier, -1)).tolist()
    shared_blocks = np.maximum(repeated_answer_end, reuse.seen_blocks).tolist()
    length = np.maximum(blocks_with_answer(trace), trace.whole_chains.length)
    return rebuilt_chains(bases, shared_blocks, length)


def shows_output_reuse(trace: RequestTable) -> bool:
    """Return whether the cache behind a log reused answers: it is an engine's own, or its hit counts show that."""
    if all(source.format in _ENGINE_LOGS for source in trace.sources):
        return True
    if not (trace.reported_hit_tokens > 0).any():
        return False
    chains = trace.whole_chains
    seen_tokens = chains.reuse.seen_blocks.astype(np.int64) * trace.block_size
    # The log's cache may have smaller blocks than the trace, so the whole previous prompt is no evidence.
    without_answer = np.maximum(seen_tokens, trace.input_tokens[trace.turns[0]])
    with_answer = repeated_answer_ends(trace, chains).astype(np.int64) * trace.block_size
    # Only a request that hit all of the earlier prompts could have gone on to hit an answer.
    could_hit = (with_answer > without_answer) & (trace.reported_hit_tokens >= seen_tokens)
    answer_tokens = (with_answer - without_answer)[could_hit]
    hit_answer_tokens = np.clip((trace.reported_hit_tokens - without_answer)[could_hit], 0, answer_tokens)
    return bool(hit_answer_tokens.sum() > answer_tokens.sum() / 2)
