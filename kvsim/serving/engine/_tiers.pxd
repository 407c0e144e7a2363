cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.cache._writers cimport Writer
from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.workload._traffic cimport Job, full_blocks_in


# How much of a request's prefix is cached, in blocks. The GPU fills it in, and each tier may add to it.
cdef struct CacheHit:
    int32_t num_resident    # on the GPU, once the loads are done
    int32_t num_computed    # that it need not compute. For a hybrid model this ends at a checkpoint, and may be fewer.
    int32_t num_matched     # for a hybrid model: the longest match in any cache, with a checkpoint or without
    int64_t wait_us         # for the loads that go on beside the engine's steps


cdef inline int32_t max_hit_blocks(const Job* job, int32_t block_size) noexcept:
    """Return the most blocks that a request can skip. Its last token is always computed, to get the logits."""
    return full_blocks_in(job.num_tokens - 1, block_size)


@cython.final
cdef class TierCache:
    cdef Cache cache
    cdef Writer writer              # writes requests to the cache, and makes room for them
    cdef Checkpoints checkpoints    # None unless the model is a hybrid
    cdef TierCache below            # the next slower tier, or None
    cdef StepCosts costs
    cdef int32_t number             # its index in `TIERS`, and in a job's arrays
    cdef int32_t block_size
    cdef int64_t token_ps           # to load one token
    cdef bint skipped_if_slower     # whether blocks are computed again where that is faster than loading them
    cdef bint loads_beside_steps    # if not, a load makes the step longer
    cdef bint keeps_answers         # if not, it keeps prompts only
    cdef int64_t num_slots_loaded   # in the step that is being scheduled

    cdef int load(self, int64_t now, Job* job, CacheHit* hit) except -1
    cdef int64_t take_loading_us(self) noexcept
    cdef int store(self, int64_t now, Job* job, Arrival arrival, const vector[int32_t]& positions) except -1
    cdef int free(self, int64_t now, Job* job, Outcome outcome, int32_t num_gpu_blocks) except -1
    cdef int share_answer(self, int64_t now, Job* job) except -1

    # Private.
    cdef bint is_worth_loading(self, int64_t start, int64_t stop, int64_t num_slots) noexcept
    cdef int pin_checkpoints(self, Job* job, const vector[int32_t]& positions, int32_t num_blocks,
                             int64_t num_spare_slots) except -1
