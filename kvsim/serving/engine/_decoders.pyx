"""The decode batch. `_decoders.pxd` explains it."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t


@cython.final
cdef class DecodeBatch:
    def __init__(self, Traffic traffic, StepCosts costs, uint32_t block_size, int32_t passing):
        self.traffic, self.costs, self.block_size, self.passing = traffic, costs, block_size, passing

    cdef int64_t stretch(self, int64_t most, int64_t start, int64_t until, int64_t* end) noexcept:
        """How many steps from `start`, at least one, it takes to reach `until`. Each is rounded by itself."""
        cdef Batch first = self.batch()
        cdef int64_t ps = self.costs.picoseconds(&first)
        cdef int64_t growth = self.costs.kv_read * self.size + self.costs.span_read * self.within
        cdef int64_t count = 1, now = start + ps // 1000000
        while count < most and now < until:
            ps += growth
            now += <unsigned long long>ps // 1000000
            count += 1
        end[0] = now
        return count
