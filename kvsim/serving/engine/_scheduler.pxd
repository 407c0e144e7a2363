# What every scheduler has: a queue, the running requests, and the moves between them. A subclass adds `schedule`.
#
# A running request is in the decode batch, unless its prefill ends with this step, or it is the one whose prefill
# goes on, or it is *parked*: holding its slots until a transfer lands. docs/engine.md has the rules.

from libc.stdint cimport int32_t, int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.engine._decoders cimport DecodeBatch
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.workload._traffic cimport Agenda, Job, Traffic


# What a scheduler tells routers and admission rules, and asks them. With neither, it has none.
cdef class Listener:
    cdef bint chooses
    cdef bint forgets          # whether it is the last to hear of a request
    cdef int64_t ask_again     # after a refusal
    cdef int32_t choose(self, bint idle) except -2
    cdef int queued(self, int32_t job) except -1
    cdef int started(self, int32_t job) except -1
    cdef int answering(self, int32_t job) except -1
    cdef int finished(self, int32_t job) except -1
    cdef void publish_load(self) noexcept


# What passes between prefill and decode workers. `_handover.pyx` has each engine's.
cdef class Handover:
    cdef bint may_prefill(self, int32_t job) except -1
    cdef int prefilled(self, int32_t job) except -1
    cdef int landed(self, int32_t job) except -1
    cdef int finished(self, int32_t job) except -1


cdef class Scheduler:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef KvMemory memory
    cdef DecodeBatch decoders
    cdef Listener listener
    cdef Handover handover          # None where one replica does both
    cdef bint only_prefills
    cdef int64_t budget, most_running

    cdef deque[int32_t] waiting
    cdef int32_t running, last_admitted
    cdef int32_t prefilling         # or -1
    cdef vector[int32_t] sampling   # the requests whose prefill ends with this step
    cdef Agenda parked              # by when they land
    cdef deque[int32_t] landed
    cdef int32_t handed_over        # to decode workers, and not yet finished there
    cdef int64_t link_free          # transfers come one after another
    cdef int64_t departures         # how often slots or a sequence came free
    cdef int64_t to_compute

    # Of the step that is under way.
    cdef Batch batch
    cdef bint preempted
    cdef bint steady                # it is the decode batch and no more, so later steps may be the same
    cdef bint decodes
    cdef int64_t ask_again          # when an admission rule's answer lapses, or a transfer lands

    # For the replica.
    cdef bint enqueue(self, int32_t number) except -1
    cdef int form_step(self) except -1
    cdef int end_steps(self, int64_t steps) except -1

    # For a subclass.
    cdef int schedule(self) except -1
    cdef int end_decodes(self) except -1
    cdef bint allocate_decode(self, Job* job) except -1
    cdef bint continue_prefill(self) except -1
    cdef bint resume_landed(self) except -1
    cdef int32_t next_waiting(self) except -2
    cdef int admit(self, int32_t number) except -1
    cdef int preempt(self, int32_t number, bint to_the_head) except -1
    cdef int finish(self, int32_t number) except -1

    # For a handover.
    cdef int64_t receive(self, Job* job) except -1
    cdef int64_t transfer(self, int64_t start, int64_t microseconds) noexcept
    cdef int park(self, int32_t number, int64_t until) except -1
    cdef int sample(self, int32_t number) except -1
    cdef void join(self, int32_t number) noexcept

    cdef inline void publish_load(self) noexcept:
        """Call this after any change to its queue, its running requests or its slots, before a router is asked."""
        if self.listener is not None:
            self.listener.publish_load()

    cdef int give(self, int32_t number, int64_t tokens) except -1
    cdef void leave(self, Job* job) noexcept
    cdef void count_to_compute(self, Job* job) noexcept
