"""Defines `StepTime`, which tells the simulated engine how long a step takes.

It comes either from the formula in roofline.py, or from a `--timing` file that timing_file.py reads.
"""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import NDArray

# The picoseconds in a second.
PICOSECONDS = 10**12


@dataclass(frozen=True, eq=False)
class StepTime:
    """The terms that add up to the time of an engine step, in whole picoseconds.

    A step's time is one entry from a table, chosen by the step's total tokens, plus some terms for each request in
    the step. The engine rounds the sum down to microseconds. A table has at least two entries, and continues past its
    end with the slope of its last two.

    Below, a request computes n new tokens after c tokens of context. For a decode, n is 1 plus the number of drafts.
    For a prefill, n is the size of the chunk.
    """

    decode_step_ps: NDArray[np.int64]
    """The table for a step in which every request decodes."""
    prefill_step_ps: NDArray[np.int64]
    """The table for a step with at least one prefill chunk."""

    _: KW_ONLY
    source: str = ""
    """A statement of where these times came from, and how far off they may be. Every output prints it."""

    # The terms for each request in a step.
    request_ps: int = 0
    """Every request pays this once."""
    kv_read_ps: int = 0
    """A decode pays this for each token that it attends to, so c + n times."""
    attention_pair_ps: int = 0
    """A chunk pays this for each pair of a query and a key, so n × c + n × (n + 1) / 2 times."""
    prefix_read_ps: int = 0
    """A chunk pays this for each token of its context, so c times."""

    # The terms for layers whose attention is limited: a sliding window, or the top k of sparse attention.
    span: int = 0
    """The most tokens that such a layer attends to. It is 0 if the model has no such layers."""
    span_read_ps: int = 0
    """A decode pays this min(c + n, span) times."""
    span_pair_ps: int = 0
    """A chunk pays this min(c + i, span) times for its i-th token, with i from 1 to n."""

    # The terms for data-parallel ranks that step together.
    expert_step_ps: NDArray[np.int64] | None = None
    """The table for the routed experts and the exchange of tokens with them, by the total tokens of all ranks.

    Its entry is added to the slowest rank's time, and the other two tables then leave the experts out.
    """
    graph_tokens: int = 0
    """If all ranks only decode, and none has more tokens than this, they pad their batches to the largest one."""

    # The delay outside the engine, between a request's arrival and its joining the queue.
    front_ps: int = 0
    """Every request is delayed by this much."""
    front_token_ps: int = 0
    """Tokenizing takes this long for each token of a prompt. Prompts queue for the API servers' threads."""
    handover_ps: int = 0
    """With prefill workers, every request is delayed by this much more."""
    schedules_ahead: bool = False
    """True if each step is scheduled while the one before it runs, so that an arrival misses the next step too."""

    # The time to load one token's KV cache onto the GPUs. Each is None if it is unknown.
    host_token_ps: int | None = None
    """The time to load a token from host memory."""
    disk_token_ps: int | None = None
    """The time to load a token from disk."""
    transfer_token_ps: int | None = None
    """The time to pull a token from a prefill worker. The rank's steps go on meanwhile."""
    pool_token_ps: int | None = None
    """The time to pull a token from the pool that replicas share. The rank's steps go on meanwhile."""

    def without_front_end(self) -> "StepTime":
        """Return these times for requests that join the queue at the instant of their arrival."""
        return replace(self, front_ps=0, front_token_ps=0, handover_ps=0, schedules_ahead=False)

    def scaled(self, prefill: float, decode: float) -> "StepTime":
        """Return these times with the prefill terms and the decode terms multiplied by the two factors.

        The shared experts serve both phases, so they take the mean of the factors.
        """
        expert_step_ps = None
        if self.expert_step_ps is not None:
            expert_step_ps = _scale_table(self.expert_step_ps, (prefill + decode) / 2)
        return replace(
            self,
            prefill_step_ps=_scale_table(self.prefill_step_ps, prefill),
            attention_pair_ps=round(self.attention_pair_ps * prefill),
            prefix_read_ps=round(self.prefix_read_ps * prefill),
            span_pair_ps=round(self.span_pair_ps * prefill),
            decode_step_ps=_scale_table(self.decode_step_ps, decode),
            request_ps=round(self.request_ps * decode),
            kv_read_ps=round(self.kv_read_ps * decode),
            span_read_ps=round(self.span_read_ps * decode),
            expert_step_ps=expert_step_ps,
        )


def _scale_table(table: NDArray[np.int64], factor: float) -> NDArray[np.int64]:
    """Return a table of times multiplied by a factor, and rounded to whole picoseconds."""
    return np.rint(table * factor).astype(np.int64)
