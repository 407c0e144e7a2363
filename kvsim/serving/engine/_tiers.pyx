"""The caches below a rank's GPU: host memory, disk and the shared pool. Each passes a call on to the next."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._checkpoints cimport Path
from kvsim.serving.engine._costs cimport to_microseconds
from kvsim.serving.workload._traffic cimport MOST_TIERS


@cython.final
cdef class TierCache:
    def __init__(self, *, tier, int32_t number, Writer writer, TierCache below, StepCosts costs, int32_t block_size,
                 bint keeps_answers):
        if number >= MOST_TIERS:
            raise ValueError("a job has no room for another tier: raise MOST_TIERS")
        self.writer = writer
        self.cache = writer.cache
        self.checkpoints = <Checkpoints>writer.cache.hybrid_blocks
        self.below = below
        self.costs = costs
        self.number = number
        self.block_size = block_size
        self.token_ps = tier.token_ps
        self.skipped_if_slower = tier.kind.skipped_if_slower
        self.loads_beside_steps = tier.kind.shared
        self.keeps_answers = keeps_answers

    cdef int load(self, int64_t now, Job* job, CacheHit* hit) except -1:
        """Extend a request's hit with the blocks that this tier and those below it have, and count the loading time."""
        cdef int64_t block_size = self.block_size
        cdef int32_t max_blocks = max_hit_blocks(job, self.block_size)
        self.writer.before_lookup(now)
        # This tier can take the request from block `start` to block `stop`.
        cdef int32_t start = hit.num_computed
        cdef int32_t stop = self.cache.match(now, job.chain, -1)
        cdef int32_t num_checkpoint_slots = 0
        if self.checkpoints is not None:
            stop = min(stop, max_blocks)
            hit.num_matched = max(hit.num_matched, stop)
            stop = self.checkpoints.deepest_checkpoint(Path(job.chain, 0), stop)
            num_checkpoint_slots = self.checkpoints.slots * min(self.checkpoints.width, stop)

        cdef int32_t num_missing_blocks = max(stop - hit.num_resident, 0)
        cdef int32_t num_slots_loaded = 0
        if stop > start and self.is_worth_loading(start, stop, num_missing_blocks + num_checkpoint_slots):
            hit.num_resident += num_missing_blocks
            hit.num_computed = stop
            num_slots_loaded = num_missing_blocks
            if job.scheduled < 0:
                job.tier_hit_tokens[self.number] = block_size * (min(stop, max_blocks) - min(start, max_blocks))
        if self.below is not None:
            self.below.load(now, job, hit)

        # Only the checkpoint at which the request resumes is loaded, and a lower tier may have had a deeper one.
        if stop > start and hit.num_computed == stop:
            num_slots_loaded += num_checkpoint_slots
        # A request that must wait for one load takes its other loads meanwhile.
        if self.loads_beside_steps or hit.wait_us:
            hit.wait_us += to_microseconds(self.token_ps * block_size * num_slots_loaded)
        else:
            self.num_slots_loaded += num_slots_loaded
        return 0

    cdef bint is_worth_loading(self, int64_t start, int64_t stop, int64_t num_slots) noexcept:
        """Return whether to load `num_slots`, in order not to compute the blocks from `start` to `stop`."""
        if not self.skipped_if_slower:
            return True
        cdef double compute_ps = self.costs.prefill_token_ps(self.block_size * (stop - start), self.block_size * start)
        return (stop - start) * compute_ps >= <double>self.token_ps * num_slots

    cdef int64_t take_loading_us(self) noexcept:
        """Return what the loads since the last call add to a step, in this tier and those below it."""
        cdef int64_t loading_us = to_microseconds(self.token_ps * self.block_size * self.num_slots_loaded)
        self.num_slots_loaded = 0
        if self.below is not None:
            loading_us += self.below.take_loading_us()
        return loading_us

    cdef int store(self, int64_t now, Job* job, Arrival arrival, const vector[int32_t]& positions) except -1:
        """Write as much of a prompt as fits, and then its checkpoints, which are at `positions`."""
        cdef int32_t num_blocks = self.writer.blocks_to_write(job.chain, job.admission_id)
        if self.checkpoints is not None:
            self.pin_checkpoints(job, positions, num_blocks, self.writer.slots_beside(num_blocks))
        job.tier_admission_ids[self.number] = self.writer.write(now, job.chain, arrival, num_blocks)
        if self.below is not None:
            self.below.store(now, job, arrival, positions)
        return 0

    cdef int pin_checkpoints(self, Job* job, const vector[int32_t]& positions, int32_t num_blocks,
                             int64_t num_spare_slots) except -1:
        """Pin as many checkpoints within the first `num_blocks` as the spare slots hold, preferring the deepest."""
        cdef int32_t admission_id = self.cache.num_requests    # the one that the cache is about to give
        cdef Path path = Path(job.chain, 0)
        cdef int32_t first_kept = positions.size()
        cdef int32_t index
        self.checkpoints.begin(admission_id, path, 0, 0)
        while first_kept > 0:
            if positions[first_kept - 1] <= num_blocks:
                num_spare_slots -= self.checkpoints.slots_to_pin(path, positions[first_kept - 1])
            if num_spare_slots < 0:
                break
            first_kept -= 1
        for index in range(first_kept, <int32_t>positions.size()):
            if positions[index] <= num_blocks:
                self.checkpoints.pin_checkpoint(admission_id, positions[index])
        return 0

    cdef int free(self, int64_t now, Job* job, Outcome outcome, int32_t num_gpu_blocks) except -1:
        """Release a stored request, in this tier and those below it. It has left `num_gpu_blocks` on the GPU."""
        cdef int32_t admission_id = job.tier_admission_ids[self.number]
        self.writer.repin(now, admission_id, job.chain)
        if self.keeps_answers and not outcome.preempted:
            self.writer.write_answer(now, admission_id, job.admission_id, num_gpu_blocks)
        self.writer.release(now, admission_id, outcome)
        if self.below is not None:
            self.below.free(now, job, outcome, num_gpu_blocks)
        return 0

    cdef int share_answer(self, int64_t now, Job* job) except -1:
        """Let any request hit the answer of a finished one, in each tier that it was written to."""
        cdef int32_t admission_id = job.tier_admission_ids[self.number]
        if self.cache.holdings[admission_id].private_node:
            self.writer.share_answer(now, admission_id, job.admission_id, job.chain_with_answer)
        if self.below is not None:
            self.below.share_answer(now, job)
        return 0
