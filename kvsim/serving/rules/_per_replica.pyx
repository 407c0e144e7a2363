"""The simulator's implementation of `PerReplica`, whose members are documented in `kvsim.policy.rule_views`.

A numpy array would give the same answers more slowly. Between two arrivals, a large cluster pushes numpy's code out of
the processor's cache, and each numpy operation then takes half as long as simulating a whole request.
"""

cimport cython
from libc.math cimport INFINITY, fabs, isnan
from libcpp.algorithm cimport find, sort
from libcpp.pair cimport pair
from libcpp.vector cimport vector

cdef double ROUNDING_MARGIN = 1e-9

cdef enum:
    # A compiler may not reorder a floating-point reduction. Keeping this many partial results lets it vectorise one.
    STRIDE = 8

# An operand is either one number for all the replicas, or an array with a number for each.
ctypedef const double* Numbers
ctypedef fused Left:
    double
    Numbers
ctypedef fused Right:
    double
    Numbers


cdef SimulatedPerReplica zeros(size_t num_replicas):
    """Return a `SimulatedPerReplica` that is 0 for each of that many replicas."""
    cdef SimulatedPerReplica result = SimulatedPerReplica.__new__(SimulatedPerReplica)
    result.values.resize(num_replicas)
    return result


cdef inline double with_rounding_margin(double cost) noexcept:
    """Return slightly more than `cost`, since a lower bound may have been rounded differently from the exact cost."""
    return cost + ROUNDING_MARGIN * (1 + fabs(cost))


cdef inline double item(Left operand, size_t index) noexcept:
    """Return an operand's value for one replica."""
    if Left is double:
        return operand
    else:
        return operand[index]


cdef int calculate(Left left, char operation, Right right, double* result, size_t count) except -1:
    """Write `left <operation> right` into `result`. Each operation has its own loop, so that it is vectorised."""
    cdef size_t index
    if operation == c"+":
        for index in range(count):
            result[index] = item(left, index) + item(right, index)
    elif operation == c"-":
        for index in range(count):
            result[index] = item(left, index) - item(right, index)
    elif operation == c"*":
        for index in range(count):
            result[index] = item(left, index) * item(right, index)
    else:
        for index in range(count):
            if item(right, index) == 0:
                raise ZeroDivisionError("division by zero")
        for index in range(count):
            result[index] = item(left, index) / item(right, index)
    return 0


@cython.final
cdef class SimulatedPerReplica:
    """One number for each replica, with arithmetic that works replica by replica."""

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
        cdef const double* values = self.values.data()
        cdef size_t index
        return [index for index in range(self.values.size()) if values[index] >= limit]

    def least(self, exact=None):
        # The replica with the lowest bound gives a first cost to beat.
        cdef size_t first = self.index_of(self.extreme(False))
        cdef double best_cost = self.values[first] if exact is None else exact(first)
        cdef list best_indices = [first]

        # Only replicas whose bound is within that cost can match it. Trying the lowest bounds first rules out the most.
        cdef vector[pair[double, size_t]] rivals
        cdef const double* bounds = self.values.data()
        cdef double limit = with_rounding_margin(best_cost)
        cdef size_t index
        for index in range(self.values.size()):
            if bounds[index] <= limit and index != first:
                rivals.push_back(pair[double, size_t](bounds[index], index))
        sort(rivals.begin(), rivals.end())

        cdef pair[double, size_t] rival
        cdef double cost
        for rival in rivals:
            if rival.first > with_rounding_margin(best_cost):
                break
            cost = rival.first if exact is None else exact(rival.second)
            if cost < best_cost:
                best_cost = cost
                best_indices = []
            if cost == best_cost:
                best_indices.append(rival.second)
        best_indices.sort()
        return best_indices

    cdef double extreme(self, bint greatest) except? -1:
        """Return the greatest value, or else the least. Raise if any value is NaN."""
        cdef const double* values = self.values.data()
        cdef size_t count = self.values.size()
        if not count:
            raise ValueError("there are no replicas")

        # The greatest value is found as the least of the negated values.
        cdef double sign = -1 if greatest else 1
        cdef double[STRIDE] minima, totals
        cdef double value
        cdef size_t group, index
        for index in range(STRIDE):
            minima[index] = INFINITY
            totals[index] = 0
        for group in range(count // STRIDE):
            for index in range(STRIDE):
                value = sign * values[STRIDE * group + index]
                minima[index] = minima[index] if minima[index] < value else value
                totals[index] += value

        # Combine the partial results, and then the values that did not fill a group.
        cdef double minimum = INFINITY
        cdef double total = 0
        for index in range(STRIDE):
            minimum = min(minimum, minima[index])
            total += totals[index]
        for index in range(count - count % STRIDE, count):
            minimum = min(minimum, sign * values[index])
            total += values[index]

        # Any NaN shows in the total, which is cheaper than a test of each value.
        if isnan(total):
            for index in range(count):
                if isnan(values[index]):
                    raise ValueError(f"replica {index} has NaN, which cannot be ranked")
        return sign * minimum

    cdef size_t index_of(self, double value) noexcept:
        """Return the index of the first replica with this value."""
        return find(self.values.begin(), self.values.end(), value) - self.values.begin()

    cdef SimulatedPerReplica combined(self, other, char operation, bint swapped):
        """Return `self <operation> other`, or `other <operation> self` if `swapped`."""
        cdef size_t count = self.values.size()
        cdef SimulatedPerReplica result = zeros(count)
        cdef Numbers values = self.values.data()
        cdef Numbers other_values
        cdef double number
        if type(other) is SimulatedPerReplica:
            if len(other) != len(self):
                raise ValueError(f"cannot combine values for {count} replicas with values for {len(other)}")
            other_values = (<SimulatedPerReplica>other).values.data()
            if swapped:
                calculate(other_values, operation, values, result.values.data(), count)
            else:
                calculate(values, operation, other_values, result.values.data(), count)
            return result
        number = other
        if swapped:
            calculate(number, operation, values, result.values.data(), count)
        else:
            calculate(values, operation, number, result.values.data(), count)
        return result
