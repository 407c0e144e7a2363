"""A number for each replica, with arithmetic.

numpy would do, but between two arrivals a large cluster pushes its code out of the processor's cache, and each of its
operations then takes as long as half a simulated request.
"""

cimport cython
from libc.math cimport fabs, isnan
from libcpp.algorithm cimport sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

# A bound may be worked out in another order than the exact figure, and so be rounded differently.
cdef double ROUNDING = 1e-9


cdef PerReplica zeros(size_t replicas):
    cdef PerReplica made = PerReplica.__new__(PerReplica)
    made.values.resize(replicas)
    return made


@cython.final
cdef class PerReplica:
    """`+`, `-`, `*` and `/` take a number or another of these."""

    def __repr__(self):
        return f"PerReplica({self.values})"

    def __len__(self):
        return self.values.size()

    def __getitem__(self, Py_ssize_t index):
        return self.values.at(index)

    def __setitem__(self, Py_ssize_t index, double value):
        if not 0 <= index < <Py_ssize_t>self.values.size():
            raise IndexError(f"there is no replica {index}")
        self.values[index] = value

    def __add__(self, other):
        return self.combined(other, c"+", False)

    def __radd__(self, other):
        return self.combined(other, c"+", True)

    def __sub__(self, other):
        return self.combined(other, c"-", False)

    def __rsub__(self, other):
        return self.combined(other, c"-", True)

    def __mul__(self, other):
        return self.combined(other, c"*", False)

    def __rmul__(self, other):
        return self.combined(other, c"*", True)

    def __truediv__(self, other):
        return self.combined(other, c"/", False)

    def __rtruediv__(self, other):
        return self.combined(other, c"/", True)

    def min(self):
        return self.values[self.extreme(1)]

    def max(self):
        return self.values[self.extreme(-1)]

    def argmin(self):
        return self.extreme(1)

    def argmax(self):
        return self.extreme(-1)

    def at_least(self, double limit):
        """The indices of those that are."""
        return [at for at in range(self.values.size()) if self.values[at] >= limit]

    def least(self, exact=None):
        """The indices of the least, in order.

        With `exact(index)`, these are only lower bounds on that, which is asked for where it could be the least.
        """
        cdef size_t first = self.extreme(1), at
        cdef double best = self.values[first] if exact is None else exact(first), value
        cdef vector[pair[double, size_t]] rivals
        cdef list found = [first]
        for at in range(self.values.size()):
            if at != first and self.values[at] <= best + ROUNDING * (1 + fabs(best)):
                rivals.push_back(pair[double, size_t](self.values[at], at))
        sort(rivals.begin(), rivals.end())
        for at in range(rivals.size()):
            if rivals[at].first > best + ROUNDING * (1 + fabs(best)):
                break
            value = rivals[at].first if exact is None else exact(rivals[at].second)
            if value < best:
                best, found = value, []
            if value == best:
                found.append(rivals[at].second)
        found.sort()
        return found

    cdef size_t extreme(self, double sign) except? 0:
        """The first of the least, once they are multiplied by `sign`."""
        cdef size_t best = 0, at
        if self.values.empty():
            raise ValueError("there are no replicas")
        for at in range(self.values.size()):
            if isnan(self.values[at]):
                raise ValueError(f"replica {at} has NaN, which cannot be ranked")
            if sign * self.values[at] < sign * self.values[best]:
                best = at
        return best

    cdef PerReplica combined(self, other, char operation, bint swapped):
        cdef PerReplica result = zeros(self.values.size()), others = other if type(other) is PerReplica else None
        cdef double number = other if others is None else 0, a, b
        cdef size_t at
        if others is not None and others.values.size() != self.values.size():
            raise ValueError(f"one has {self.values.size()} replicas, and the other {others.values.size()}")
        for at in range(self.values.size()):
            a, b = self.values[at], number if others is None else others.values[at]
            if swapped:
                a, b = b, a
            if operation == c"/" and b == 0:
                raise ZeroDivisionError("division by zero")
            result.values[at] = (
                a + b if operation == c"+" else a - b if operation == c"-" else a * b if operation == c"*" else a / b)
        return result
