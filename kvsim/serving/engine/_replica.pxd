# One engine. docs/simulate.md has its rules.
#
# A request is admitted only while budget is left, so all that run but the last admitted are *decoding*: each gets one
# token in every step. They are kept as two sums, and a request is touched only when it needs a slot, fills a block or
# finishes. Steps in which none does are a *stretch*, and pass in one go.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Arrival
from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.workload._traffic cimport Agenda, Job, Traffic


# What a replica tells routers and admission rules, and asks them. With neither, it has none.
cdef class Listener:
    cdef bint chooses
    cdef int64_t ask_again     # after a refusal
    cdef int32_t choose(self, bint idle) except -2
    cdef int queued(self, int32_t job) except -1
    cdef int started(self, int32_t job) except -1
    cdef int finished(self, int32_t job) except -1


@cython.final
cdef class Replica:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef Cache cache, host, disk
    cdef Listener listener
    cdef int32_t number, block_size, most_running
    cdef int64_t budget

    cdef deque[int32_t] waiting     # the preempted come first
    cdef int32_t running, last_admitted
    cdef int32_t prefilling         # or -1
    cdef int64_t decoding, decoded  # how many, and the sum of their `computed`
    cdef Agenda due                 # by step and then by admission: twice the step, plus 1 for a finish
    cdef vector[int32_t] sampling   # the requests whose prefill ends with this step
    cdef int64_t to_compute

    cdef int64_t steps, stretch, began, wake
    cdef int64_t busy_us, prefill_us, loading_us

    cdef int enqueue(self, int32_t job) except -1
    cdef int start(self) except -1
    cdef int end(self) except -1
    cdef int64_t steps_until(self, int64_t most, int64_t time, int64_t* end) noexcept

    cdef int admit_waiting(self, Batch* batch) except -1
    cdef int admit(self, int32_t number, Batch* batch) except -1
    cdef int give(self, int32_t number, int64_t tokens, Batch* batch) except -1
    cdef bint grow_decoders(self) except -1
    cdef int plan_decoder(self, int32_t number, int64_t step) except -1
    cdef int64_t next_due(self) noexcept
    cdef int sample(self, int32_t number) except -1
    cdef int32_t store(self, Cache tier, Job* job) except -1
    cdef int preempt_last(self) except -1
    cdef int finish(self, int32_t number) except -1
    cdef int release(self, int32_t number, bint preempted) except -1
    cdef void count_to_compute(self, Job* job) noexcept
    cdef Arrival arrival_of(self, Job* job) noexcept
