cimport cython
from libcpp.vector cimport vector


@cython.final
cdef class SimulatedPerReplica:
    cdef vector[double] values

    cdef double extreme(self, bint greatest) except? -1
    cdef size_t index_of(self, double value) noexcept
    cdef SimulatedPerReplica combined(self, other, char operation, bint swapped)


cdef SimulatedPerReplica zeros(size_t num_replicas)
