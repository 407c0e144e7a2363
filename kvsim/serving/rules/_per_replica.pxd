cimport cython
from libcpp.vector cimport vector


@cython.final
cdef class PerReplica:
    cdef vector[double] values

    cdef size_t extreme(self, double sign) except? 0
    cdef PerReplica combined(self, other, char operation, bint swapped)


cdef PerReplica zeros(size_t replicas)
