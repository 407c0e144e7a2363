cimport cython
from libcpp.vector cimport vector


@cython.final
cdef class PerReplica:
    cdef vector[double] values

    cdef double extreme(self, bint greatest) except? -1
    cdef size_t index_of(self, double value) noexcept
    cdef PerReplica combined(self, other, char operation, bint swapped)


cdef PerReplica zeros(size_t replicas)
