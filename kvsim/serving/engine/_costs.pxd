# A `StepTime`, as the sums that a step's tokens add to.

cimport cython
from libc.stdint cimport int64_t


cdef struct Batch:
    int64_t requests
    int64_t tokens
    int64_t chunks          # the requests that get several tokens of a prefill
    int64_t context         # c + n, of the others
    int64_t spanned         # the same, each at most the span
    int64_t attention_ps    # of the chunks


@cython.final
cdef class StepCosts:
    cdef const int64_t[::1] decode_step, prefill_step, expert_step
    cdef int64_t request, kv_read, attention_pair, prefix_read, span, span_read, span_pair
    cdef int64_t graph_tokens, transfer_token

    cdef inline int64_t chunk_ps(self, int64_t tokens, int64_t computed) noexcept:
        cdef int64_t ps = self.attention_pair * pairs(tokens, computed) + self.prefix_read * computed
        cdef int64_t within = min(max(self.span - computed, 0), tokens)
        return ps + self.span_pair * (pairs(within, computed) + (tokens - within) * self.span)

    cdef inline void add_decode(self, Batch* batch, int64_t tokens, int64_t computed) noexcept:
        batch.requests, batch.tokens = batch.requests + 1, batch.tokens + tokens
        batch.context += computed + tokens
        batch.spanned += min(computed + tokens, self.span)

    cdef inline void add_prefill(self, Batch* batch, int64_t tokens, int64_t computed) noexcept:
        if tokens == 1:
            self.add_decode(batch, tokens, computed)
        else:
            batch.requests, batch.tokens, batch.chunks = batch.requests + 1, batch.tokens + tokens, batch.chunks + 1
            batch.attention_ps += self.chunk_ps(tokens, computed)

    cdef inline int64_t experts_ps(self, int64_t tokens) noexcept:
        """Of ranks that step together, for the tokens of them all."""
        if self.expert_step is None:
            return 0
        return looked_up(&self.expert_step[0], self.expert_step.shape[0] - 1, tokens)

    cdef inline int64_t picoseconds(self, const Batch* batch) noexcept:
        cdef int64_t ps = (self.request * batch.requests + self.kv_read * batch.context + batch.attention_ps
                           + self.span_read * batch.spanned)
        if not batch.chunks:
            return ps + looked_up(&self.decode_step[0], self.decode_step.shape[0] - 1, batch.tokens)
        return ps + looked_up(&self.prefill_step[0], self.prefill_step.shape[0] - 1, batch.tokens)

    cdef inline double computing_ps(self, int64_t tokens, int64_t computed) noexcept:
        """What each of these tokens adds to a full step."""
        cdef Py_ssize_t last = self.prefill_step.shape[0] - 1
        cdef double each = self.prefill_step[last] - self.prefill_step[last - 1]
        cdef double context = computed + (tokens + 1) / 2.0
        return each + self.attention_pair * context + self.span_pair * min(context, <double>self.span)


cdef inline int64_t pairs(int64_t tokens, int64_t computed) noexcept:
    return tokens * computed + tokens * (tokens + 1) // 2


cdef inline int64_t looked_up(const int64_t* table, int64_t last, int64_t size) noexcept:
    return table[size] if size <= last else table[last] + (size - last) * (table[last] - table[last - 1])
