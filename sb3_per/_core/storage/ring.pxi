# The transitions of one stream, oldest to newest, linked along their episodes.
# Needs: pages.

cpdef enum Ending:
    GOES_ON
    TERMINATED
    TIMED_OUT
    CUT  # by end_episodes() or at the end of a bulk load


cdef struct Row:  # followed by one frame reference per observation key, then by the columns
    float reward
    uint32_t back  # distance to the episode's previous step; 0 if none
    uint32_t ahead  # distance to its next step; 0 if none
    uint16_t writer
    uint8_t ending
    uint8_t is_new_end  # it ends an episode that keeping streams have not been offered


cdef int check_first_counter(int64_t counter) except -1:
    if not 0 <= counter < 2**47:
        raise ValueError("a stream's first index is out of range")
    return 0


cdef inline int64_t* references_in(Row* row) noexcept nogil:
    return <int64_t*>(row + 1)


@cython.final
cdef class Ring:
    """Each transition has a counter for life and a slot while it is held. Slots fill from 0."""

    cdef Pages rows
    cdef readonly int64_t capacity, count
    cdef readonly int64_t oldest  # counter of the oldest transition
    cdef readonly int64_t evicted  # since the ring was last empty
    cdef int64_t oldest_slot
    cdef int64_t new_ends_from  # no transition with a lower counter is a new end

    def __cinit__(self, int64_t capacity, Py_ssize_t row_bytes, int64_t oldest):
        if not 0 < capacity < 2**31:
            raise ValueError("a stream's capacity is out of range")
        check_first_counter(oldest)
        self.capacity = capacity
        self.oldest = oldest
        self.new_ends_from = INT64_MAX
        self.rows = Pages(row_bytes, capacity)

    cdef inline Row* row(self, int64_t slot) noexcept nogil:
        return <Row*>self.rows.at(slot)

    cdef inline int64_t moved(self, int64_t slot, int64_t distance) noexcept nogil:
        slot += distance
        return slot - self.capacity if slot >= self.capacity else slot

    cdef inline int64_t slot_of(self, int64_t counter) noexcept nogil:
        return self.moved(self.oldest_slot, counter - self.oldest)

    cdef inline int64_t older_than(self, int64_t slot) noexcept nogil:
        """How many of the transitions held came before this one."""
        return self.moved(slot, self.capacity - self.oldest_slot)

    cdef inline int64_t next_step(self, int64_t slot) noexcept nogil:
        cdef uint32_t ahead = self.row(slot).ahead
        return self.moved(slot, ahead) if ahead else -1

    cdef inline int64_t previous_step(self, int64_t slot) noexcept nogil:
        cdef uint32_t back = self.row(slot).back
        return self.moved(slot, self.capacity - back) if 0 < back <= self.older_than(slot) else -1

    cdef bint has_history(self, int64_t slot, Py_ssize_t length) noexcept nogil:
        while length > 1 and slot >= 0:
            slot = self.previous_step(slot)
            length -= 1
        return slot >= 0

    cdef inline int64_t push(self, int64_t previous) noexcept nogil:
        """Take the next slot, linked to the transition with counter `previous` if that is held."""
        cdef int64_t counter = self.oldest + self.count, slot = self.slot_of(counter)
        cdef Row* row = self.row(slot)
        row.back = row.ahead = row.is_new_end = 0
        if previous >= self.oldest:
            row.back = <uint32_t>(counter - previous)
            self.row(self.slot_of(previous)).ahead = row.back
        self.count += 1
        return slot

    cdef int64_t first_step(self, int64_t slot) noexcept nogil:
        """The oldest that is held of this one's episode."""
        while self.previous_step(slot) >= 0:
            slot = self.previous_step(slot)
        return slot

    cdef inline void mark_end(self, int64_t counter) noexcept nogil:
        if counter >= self.oldest:
            self.row(self.slot_of(counter)).is_new_end = True
            self.new_ends_from = min(self.new_ends_from, counter)

    cdef inline int64_t take_new_end(self) noexcept nogil:
        """The slot of the oldest one, or -1."""
        cdef int64_t counter, slot
        for counter in range(max(self.new_ends_from, self.oldest), self.oldest + self.count):
            slot = self.slot_of(counter)
            if self.row(slot).is_new_end:
                self.row(slot).is_new_end = False
                self.new_ends_from = counter + 1
                return slot
        self.new_ends_from = INT64_MAX
        return -1

    cdef void cut_after(self, int64_t slot) noexcept:
        """Its next step, which must exist, then begins an episode."""
        self.row(self.next_step(slot)).back = 0
        self.row(slot).ahead = 0

    cdef void keep_first(self, int64_t count) noexcept:
        """Drop all later transitions, and give these new counters. The ring must have evicted nothing."""
        self.oldest += self.count
        self.count = count

    cdef inline void pop(self) noexcept nogil:
        self.oldest_slot = self.moved(self.oldest_slot, 1)
        self.oldest += 1
        self.evicted += 1
        self.count -= 1
