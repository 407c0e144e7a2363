"""Reconstructs which prompts share a prefix, for logs that have token counts but neither ids nor text.

An agent's prompt is taken to extend its previous prompt, unless it is shorter or follows a compaction. A table may have
millions of requests, so a request here is a row of a Builder, and not an object.
"""

from libc.stdint cimport int32_t, int64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.trace.builder import EMPTY_CHAIN, ChainBuilder
from kvsim.trace.trace import Follows

cdef enum:
    NO_ROW = -1

# If a subagent's first call hit this share of the main agent's latest prompt, it is a fork of that prompt. The call
# that writes a compaction's summary is one such fork.
cdef double FORK_SHARE = 0.9

# A row by a pair of numbers, which `pair_of` packs into one.
ctypedef unordered_map[int64_t, int32_t] RowsByPair


cdef inline int64_t pair_of(int64_t first, int64_t second) noexcept:
    return first * (<int64_t>1 << 32) + second


cdef inline int32_t row_under(RowsByPair& rows, int64_t first, int64_t second) noexcept:
    """Return the row that is kept under a pair of numbers, or NO_ROW."""
    cdef int64_t pair = pair_of(first, second)
    return rows[pair] if rows.count(pair) else NO_ROW


cdef class ChainReconstruction:
    """Gives each request of a Builder its chain, from the requests that arrived before it."""

    cdef readonly int64_t block_size
    cdef readonly object lanes
    cdef object builder
    cdef object row_counts
    # The Builder's columns. A request without a session has a negative one.
    cdef int64_t[:] input_tokens, reported_hit_tokens, session, agent, kind, lifetime, lane, length
    cdef int64_t kind_of_main_agents
    # By row: a number for its model, salt and so on; and how often its agent had compacted its history.
    cdef const int64_t[::1] cache_key
    cdef vector[int64_t] num_compactions
    # By row: the request that the log says it continues, or NO_ROW.
    cdef vector[int32_t] continued
    # By row: the lane of its chain without the partly filled last block, which is all that a later prompt can share.
    cdef vector[int32_t] whole_lane
    # The latest request by agent and cache key, and that of a main agent by session and cache key.
    cdef RowsByPair latest, latest_of_main_agent
    # The latest request in any session, by cache key and by whether a main agent sent it. Such requests are likely to
    # have the same system prompt.
    cdef RowsByPair latest_of_kind
    cdef vector[int32_t] latest_on_any_model
    cdef list calls
    cdef dict row_of_call

    def __init__(self, builder, const int64_t[::1] cache_key, list calls, int64_t block_size, row_counts):
        """`calls` has each row's Call, and the rows are then in order of arrival. Or it is empty."""
        self.block_size = block_size
        self.lanes = ChainBuilder()
        self.builder = builder
        self.row_counts = row_counts
        self.input_tokens = builder.column("input_tokens")
        self.reported_hit_tokens = builder.column("reported_hit_tokens")
        self.session = builder.column("session")
        self.agent = builder.column("agent")
        self.kind = builder.column("kind")
        self.lifetime = builder.column("lifetime")
        self.lane = builder.column("lane")
        self.length = builder.column("length")
        self.kind_of_main_agents = builder.kinds.get(False, -1)
        self.cache_key = cache_key
        self.num_compactions.resize(len(builder), 0)
        self.continued.resize(len(builder), NO_ROW)
        self.whole_lane.resize(len(builder), 0)
        self.latest_on_any_model.resize(len(builder.agents), NO_ROW)
        self.calls = calls
        self.row_of_call = {call: row for row, call in enumerate(calls)}
        for row, call in enumerate(calls):
            self.num_compactions[row] = call.num_compactions
            self.link(call, call.continues)

    def link(self, call, earlier):
        """Take a call to continue another, provided that the other came before it and went to the same model."""
        row = self.row_of_call[call]
        if self.row_of_call.get(earlier, row) < row and earlier.model == call.model:
            self.continued[row] = self.row_of_call[earlier]

    def previous(self, call):
        """Return the call that this one continues, or None."""
        cdef int32_t previous = self.previous_row(self.row_of_call[call])
        return None if previous == NO_ROW else self.calls[previous]

    def from_counts(self, call):
        """Return a chain for a call of which only the token counts are known."""
        return self.chain_from_counts(self.row_of_call[call])

    def build(self, const int32_t[::1] order, chain_from_text):
        """Set each request's chain, `lifetime` and `follows`, in this order of the rows, which is that of arrival.

        `chain_from_text` returns the chain of a Call that has a `prompt`.
        """
        cdef int32_t row
        cdef int64_t whole_blocks
        cdef Py_ssize_t position
        for position in range(order.shape[0]):
            row = order[position]
            if self.calls and self.calls[row].prompt:
                chain = chain_from_text(self.calls[row])
                whole_blocks = self.input_tokens[row] // self.block_size
                whole_chain = self.lanes.extend(chain, whole_blocks, whole_blocks)
            else:
                chain = self.chain_from_counts(row)
                whole_chain = chain
            self.lane[row], self.length[row] = chain
            self.whole_lane[row] = whole_chain[0]
            self.remember(row)

    cdef int32_t previous_row(self, int32_t row) noexcept:
        """Return the request that this one continues: the one that the log names, or else its agent's latest."""
        if self.continued[row] != NO_ROW:
            return self.continued[row]
        return row_under(self.latest, self.agent[row], self.cache_key[row])

    cdef tuple chain_from_counts(self, int32_t row):
        """Return a chain for a request from its token counts.

        The provider's hit count says what its cache held, not what the prompts share. So it is used only where nothing
        else is known: for how much a first prompt or a rewritten prompt shares with an earlier one.
        """
        cdef int64_t shared_blocks = max(self.reported_hit_tokens[row], 0) // self.block_size
        cdef int32_t base = self.previous_row(row)
        if base == NO_ROW:
            base = self.base_of_first_request(row, shared_blocks)
        elif self.num_compactions[base] != self.num_compactions[row]:
            self.row_counts["prompts after a compaction"] += 1
        elif self.input_tokens[row] < self.input_tokens[base]:
            self.row_counts["prompts that shrank"] += 1
        else:
            shared_blocks = self.whole_blocks(base)
        base_chain = EMPTY_CHAIN if base == NO_ROW else (self.whole_lane[base], self.whole_blocks(base))
        return self.lanes.extend(base_chain, shared_blocks, self.whole_blocks(row))

    cdef inline int64_t whole_blocks(self, int32_t row) noexcept:
        return self.input_tokens[row] // self.block_size

    cdef int32_t base_of_first_request(self, int32_t row, int64_t reported_blocks) noexcept:
        """Return the earlier request whose prompt explains the hits of an agent's first, or NO_ROW if none does."""
        cdef int32_t main = row_under(self.latest_of_main_agent, self.session[row], self.cache_key[row])
        if main != NO_ROW and 0 < FORK_SHARE * self.whole_blocks(main) <= reported_blocks:
            return main
        cdef int32_t similar = row_under(self.latest_of_kind, self.kind[row], self.cache_key[row])
        return similar if similar != NO_ROW and self.whole_blocks(similar) >= reported_blocks else NO_ROW

    cdef remember(self, int32_t row):
        """Record a request as the latest, and set its `lifetime` and `follows` from its agent's previous one."""
        cdef int64_t key = self.cache_key[row]
        cdef int32_t previous = self.previous_row(row)
        if previous != NO_ROW and not self.lifetime[row]:
            self.lifetime[row] = self.lifetime[previous]
        cdef int32_t before = self.latest_on_any_model[self.agent[row]]
        if before != NO_ROW and self.num_compactions[before] < self.num_compactions[row]:
            self.builder.set_optional("follows", row, Follows.COMPACTION)
        elif before != NO_ROW and self.cache_key[before] != key:
            self.builder.set_optional("follows", row, Follows.MODEL_CHANGE)

        self.latest_of_kind[pair_of(self.kind[row], key)] = row
        if self.session[row] >= 0:
            self.latest[pair_of(self.agent[row], key)] = row
            self.latest_on_any_model[self.agent[row]] = row
            if self.kind[row] == self.kind_of_main_agents:
                self.latest_of_main_agent[pair_of(self.session[row], key)] = row
