# Ranks, looked up in a sorted snapshot of the priorities.
# Needs: arrays, tree.

cdef inline uint64_t bits_of(double value) noexcept nogil:
    """Non-negative doubles sort as their bit patterns do."""
    cdef uint64_t bits
    memcpy(&bits, &value, sizeof(bits))
    return bits


@cython.final
@cython.internal
cdef class Ranking:
    """The priorities of one group at one moment. Rank 1 is the largest; ties share their mean rank."""

    cdef double[::1] ascending
    # Where each range of bit patterns begins in `ascending`: a search costs two cache misses.
    cdef int32_t[::1] buckets
    cdef Py_ssize_t count
    cdef uint64_t lowest, highest
    cdef int shift

    def __cinit__(self, double[::1] ascending):
        cdef Py_ssize_t i, bucket = 0, n_buckets
        self.ascending = ascending
        self.count = ascending.shape[0]
        for i in range(self.count):
            if not bits_of(ascending[max(i - 1, 0)]) <= bits_of(ascending[i]) <= bits_of(LARGEST_LEAF):
                raise ValueError("a ranking must be sorted, finite and not negative")
        if self.count:
            self.lowest = bits_of(ascending[0])
            self.highest = bits_of(ascending[self.count - 1])
        while (self.highest - self.lowest) >> self.shift > <uint64_t>self.count // 2:
            self.shift += 1
        n_buckets = ((self.highest - self.lowest) >> self.shift) + 1
        self.buckets = np.full(n_buckets + 1, self.count, INT32)
        for i in range(self.count):
            while bucket <= <Py_ssize_t>((bits_of(ascending[i]) - self.lowest) >> self.shift):
                self.buckets[bucket] = <int32_t>i
                bucket += 1

    cdef inline Py_ssize_t bucket_of(self, double priority) noexcept nogil:
        return (min(max(bits_of(priority), self.lowest), self.highest) - self.lowest) >> self.shift

    cdef inline void prefetch_bucket(self, double priority) noexcept nogil:
        prefetch(&self.buckets[self.bucket_of(priority)])

    cdef inline void prefetch_values(self, double priority) noexcept nogil:
        if self.count:
            prefetch(&self.ascending[self.buckets[self.bucket_of(priority)]])

    cdef inline Py_ssize_t first_from(self, uint64_t bits, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
        cdef Py_ssize_t i, middle, found
        while high - low > 8:
            middle = (low + high) >> 1
            if bits_of(self.ascending[middle]) < bits:
                low = middle + 1
            else:
                high = middle
        found = low
        for i in range(low, high):
            found += bits_of(self.ascending[i]) < bits
        return found

    cdef double rank(self, double priority) noexcept nogil:
        cdef Py_ssize_t bucket = self.bucket_of(priority), end = self.buckets[bucket + 1]
        cdef Py_ssize_t first = self.first_from(bits_of(priority), self.buckets[bucket], end)
        cdef Py_ssize_t past = first + (first < end and self.ascending[first] == priority)
        if past < end and self.ascending[past] == priority:
            past = self.first_from(bits_of(priority) + 1, past, end)
        return (self.count - past) + (max(past - first, 1) + 1) / 2.0

    cdef Py_ssize_t nbytes(self) noexcept:
        return self.count * sizeof(double) + self.buckets.shape[0] * sizeof(int32_t)
