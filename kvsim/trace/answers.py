"""Finds the answers that come back: those that their agent's next prompt contains.

An engine caches an answer as it writes it, so that prompt can hit the answer's blocks. docs/engine.md has the rule.
"""

import numpy as np

from kvsim.trace.chains import Chains
from kvsim.trace.table import UNKNOWN, RequestTable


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
