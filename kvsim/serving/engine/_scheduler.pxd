# What every scheduler has: a queue, the running requests, and the moves between them. A subclass adds `schedule`.
#
# All that run are in the decode batch, but for those whose prefill ends with this step, and at most one whose
# prefill goes on. docs/simulate.md has the rules.

from libc.stdint cimport int32_t, int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.engine._decoders cimport DecodeBatch
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.workload._traffic cimport Job, Traffic


# What a scheduler tells routers and admission rules, and asks them. With neither, it has none.
cdef class Listener:
    cdef bint chooses
    cdef int64_t ask_again     # after a refusal
    cdef int32_t choose(self, bint idle) except -2
    cdef int queued(self, int32_t job) except -1
    cdef int started(self, int32_t job) except -1
    cdef int answering(self, int32_t job) except -1
    cdef int finished(self, int32_t job) except -1


cdef class Scheduler:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef KvMemory memory
    cdef DecodeBatch decoders
    cdef Listener listener
    cdef int64_t budget, most_running

    cdef deque[int32_t] waiting     # the preempted come first
    cdef int32_t running, last_admitted
    cdef int32_t prefilling         # or -1
    cdef vector[int32_t] sampling   # the requests whose prefill ends with this step
    cdef int64_t to_compute

    # Of the step that is being formed.
    cdef bint preempted
    cdef int64_t ask_again          # when an admission rule's answer lapses

    # For the replica.
    cdef bint enqueue(self, int32_t number) except -1
    cdef int schedule(self, Batch* batch) except -1
    cdef int end_steps(self, int64_t steps) except -1

    # For `schedule`.
    cdef int32_t next_waiting(self) except -2
    cdef int admit(self, int32_t number, Batch* batch) except -1
    cdef int give(self, int32_t number, int64_t tokens, Batch* batch) except -1
    cdef int preempt(self, int32_t number) except -1

    cdef int sample(self, int32_t number) except -1
    cdef int finish(self, int32_t number) except -1
    cdef int release(self, Job* job, bint preempted) except -1
    cdef void count_to_compute(self, Job* job) noexcept
