# Works out how long a step takes. `StepTime` (hardware/step_time.py) explains each coefficient, under the same name.

cimport cython
from libc.stdint cimport int64_t, uint64_t


# The sums over a step's requests that its time depends on. A *chunk* is several tokens of one prefill. A single token
# of a prefill costs what a decode does, and is counted as one.
cdef struct Batch:
    int64_t num_requests
    int64_t num_tokens
    int64_t num_chunks
    int64_t decode_context         # the tokens that the decodes attend to, their new ones included
    int64_t decode_span_context    # the same, with each request's capped at the attention span
    int64_t chunk_attention_ps


@cython.final
cdef class StepCosts:
    cdef const int64_t[::1] decode_step_ps, prefill_step_ps, expert_step_ps
    cdef int64_t request_ps, kv_read_ps, attention_pair_ps, prefix_read_ps, transfer_token_ps
    cdef int64_t span, span_read_ps, span_pair_ps
    cdef int64_t graph_tokens

    cdef inline void add_decode(self, Batch* batch, int64_t num_new_tokens, int64_t num_computed_tokens) noexcept:
        cdef int64_t context = num_computed_tokens + num_new_tokens
        batch.num_requests += 1
        batch.num_tokens += num_new_tokens
        batch.decode_context += context
        batch.decode_span_context += min(context, self.span)

    cdef inline void add_prefill(self, Batch* batch, int64_t num_new_tokens, int64_t num_computed_tokens) noexcept:
        if num_new_tokens == 1:
            self.add_decode(batch, num_new_tokens, num_computed_tokens)
            return
        batch.num_requests += 1
        batch.num_tokens += num_new_tokens
        batch.num_chunks += 1
        batch.chunk_attention_ps += self.attention_pair_ps * attention_pairs(num_new_tokens, num_computed_tokens)
        batch.chunk_attention_ps += self.prefix_read_ps * num_computed_tokens
        if self.span:
            batch.chunk_attention_ps += self.span_pair_ps * self.span_pairs(num_new_tokens, num_computed_tokens)

    cdef inline int64_t span_pairs(self, int64_t num_new_tokens, int64_t num_computed_tokens) noexcept:
        """Return a chunk's query-key pairs in the layers where a token attends to at most `span` others."""
        cdef int64_t num_within_span = min(max(self.span - num_computed_tokens, 0), num_new_tokens)
        return attention_pairs(num_within_span, num_computed_tokens) + (num_new_tokens - num_within_span) * self.span

    cdef inline int64_t batch_ps(self, const Batch* batch) noexcept:
        """Return the time of one rank's step, without the experts that ranks share."""
        cdef int64_t ps = (self.request_ps * batch.num_requests + self.kv_read_ps * batch.decode_context
                           + self.span_read_ps * batch.decode_span_context + batch.chunk_attention_ps)
        if batch.num_chunks:
            return ps + look_up(&self.prefill_step_ps[0], self.prefill_step_ps.shape[0], batch.num_tokens)
        return ps + look_up(&self.decode_step_ps[0], self.decode_step_ps.shape[0], batch.num_tokens)

    cdef inline int64_t experts_ps(self, int64_t num_tokens) noexcept:
        """Return the time of the experts that ranks share, for the tokens of all those ranks."""
        if self.expert_step_ps is None:
            return 0
        return look_up(&self.expert_step_ps[0], self.expert_step_ps.shape[0], num_tokens)

    cdef inline double prefill_token_ps(self, int64_t num_new_tokens, int64_t num_computed_tokens) noexcept:
        """Return what each of these tokens of a prefill would add, on average, to a step that is already large."""
        cdef Py_ssize_t last = self.prefill_step_ps.shape[0] - 1
        cdef double slope_ps = self.prefill_step_ps[last] - self.prefill_step_ps[last - 1]
        cdef double context = num_computed_tokens + (num_new_tokens + 1) / 2.0
        return slope_ps + self.attention_pair_ps * context + self.span_pair_ps * min(context, <double>self.span)


cdef inline Batch empty_batch() noexcept:
    return Batch(0, 0, 0, 0, 0, 0)


cdef inline int64_t to_microseconds(uint64_t picoseconds) noexcept:
    """Round a duration down to whole microseconds."""
    return picoseconds // 1000000


cdef inline int64_t attention_pairs(int64_t num_new_tokens, int64_t num_computed_tokens) noexcept:
    """Return a chunk's query-key pairs under causal attention."""
    return num_new_tokens * num_computed_tokens + num_new_tokens * (num_new_tokens + 1) // 2


cdef inline int64_t look_up(const int64_t* table, int64_t length, int64_t index) noexcept:
    """Return an entry of a table that goes on past its end with its last slope."""
    cdef int64_t last = length - 1
    if index <= last:
        return table[index]
    return table[last] + (index - last) * (table[last] - table[last - 1])
