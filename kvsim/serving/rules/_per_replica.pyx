"""A number for each replica, with arithmetic.

numpy would do, but between two arrivals a large cluster pushes its code out of the processor's cache, and each of its
operations then takes as long as half a simulated request.
"""

cimport cython
from libc.math cimport INFINITY, fabs, isnan
from libcpp.algorithm cimport find, sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

# A bound may be worked out in another order than the exact figure, and so be rounded differently.
cdef double ROUNDING = 1e-9

cdef enum:
    # A compiler may not reorder a floating-point reduction. This many side by side let it use vector instructions.
    STRIDE = 8

# Whether an operand is one number for all replicas, or a number for each.
ctypedef const double* Numbers
ctypedef fused Left:
    double
    Numbers
ctypedef fused Right:
    double
    Numbers


cdef PerReplica zeros(size_t replicas):
    cdef PerReplica made = PerReplica.__new__(PerReplica)
    made.values.resize(replicas)
    return made


cdef inline double item(Left operand, size_t at) noexcept:
    if Left is double:
        return operand
    else:
        return operand[at]


cdef int calculate(Left left, char operation, Right right, double* result, size_t count) except -1:
    """Fill `result`. Each operation has a loop of its own, with no branch in it, so that it is vectorised."""
    cdef size_t at
    if operation == c"+":
        for at in range(count):
            result[at] = item(left, at) + item(right, at)
    elif operation == c"-":
        for at in range(count):
            result[at] = item(left, at) - item(right, at)
    elif operation == c"*":
        for at in range(count):
            result[at] = item(left, at) * item(right, at)
    else:
        for at in range(count):
            if item(right, at) == 0:
                raise ZeroDivisionError("division by zero")
        for at in range(count):
            result[at] = item(left, at) / item(right, at)
    return 0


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
        return self.extreme(False)

    def max(self):
        return self.extreme(True)

    def argmin(self):
        return self.index_of(self.extreme(False))

    def argmax(self):
        return self.index_of(self.extreme(True))

    def at_least(self, double limit):
        """The indices of those that are."""
        cdef const double* values = self.values.data()
        cdef size_t at
        return [at for at in range(self.values.size()) if values[at] >= limit]

    def least(self, exact=None):
        """The indices of the least, in order.

        With `exact(index)`, these are only lower bounds on that, which is asked for where it could be the least.
        """
        cdef size_t first = self.index_of(self.extreme(False)), at
        cdef double best = self.values[first] if exact is None else exact(first), value
        cdef vector[pair[double, size_t]] rivals
        cdef list found = [first]
        cdef const double* values = self.values.data()
        cdef double limit = best + ROUNDING * (1 + fabs(best))
        for at in range(self.values.size()):
            if values[at] <= limit and at != first:
                rivals.push_back(pair[double, size_t](values[at], at))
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

    cdef double extreme(self, bint greatest) except? -1:
        """Return the least value, or the greatest."""
        cdef const double* values = self.values.data()
        cdef size_t count = self.values.size(), whole = count - count % STRIDE, group, at
        cdef double sign = -1 if greatest else 1, best = INFINITY, total = 0, value
        cdef double[STRIDE] bests, totals
        if not count:
            raise ValueError("there are no replicas")
        for at in range(STRIDE):
            bests[at] = INFINITY
            totals[at] = 0
        for group in range(count // STRIDE):
            for at in range(STRIDE):
                value = sign * values[STRIDE * group + at]
                bests[at] = bests[at] if bests[at] < value else value
                totals[at] += value
        for at in range(STRIDE):
            best = min(best, bests[at])
            total += totals[at]
        for at in range(whole, count):
            best = min(best, sign * values[at])
            total += values[at]
        # Any NaN shows in the total, which is cheaper than a test of each value.
        if isnan(total):
            for at in range(count):
                if isnan(values[at]):
                    raise ValueError(f"replica {at} has NaN, which cannot be ranked")
        return sign * best

    cdef size_t index_of(self, double value) noexcept:
        return find(self.values.begin(), self.values.end(), value) - self.values.begin()

    cdef PerReplica combined(self, other, char operation, bint swapped):
        cdef size_t count = self.values.size()
        cdef PerReplica result = zeros(count)
        cdef Numbers own = self.values.data(), others
        cdef double number
        if type(other) is PerReplica:
            if len(other) != len(self):
                raise ValueError(f"one has {count} replicas, and the other {len(other)}")
            others = (<PerReplica>other).values.data()
            if swapped:
                own, others = others, own
            calculate(own, operation, others, result.values.data(), count)
            return result
        number = other
        if swapped:
            calculate(number, operation, own, result.values.data(), count)
        else:
            calculate(own, operation, number, result.values.data(), count)
        return result
