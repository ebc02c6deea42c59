# One batch: how many rows each group gets, which ones, and with what weights.
# Needs: arrays, storage/, selection/, stream, transitions.

cdef enum:
    MOST_REDRAWS = 16  # of a window that is too short, before all are scanned


@cython.final
@cython.freelist(2)
@cython.internal
cdef class Draw:
    cdef list streams  # those that take part
    cdef PriorityRules rules
    cdef BitGenerator* generator
    cdef bint uniform
    cdef Py_ssize_t length  # every window must have this many steps
    cdef int64_t newest  # only so many of each stream's transitions take part; 0 for all
    cdef set barren  # the groups that have no such window, once one has been met
    cdef Py_ssize_t count
    cdef Scratch slots, probabilities

    cdef inline int64_t size_of(self, Ring ring) noexcept:
        return self.newest if 0 < self.newest < ring.count else ring.count

    cdef inline bint takes_part(self, Ring ring, int64_t slot) noexcept:
        return ring.older_than(slot) >= ring.count - self.size_of(ring)

    cdef int narrow(self, Stream stream) except -1:
        cdef Ring ring = stream.ring
        cdef int64_t past = ring.oldest + ring.count
        if self.newest < ring.count:
            stream.selector.narrow(ring.slot_of(past - self.newest), ring.slot_of(past - 1), self.newest)
        return 0

    cdef inline void draw_slots(self, Ring ring, Tree tree, Py_ssize_t count, int64_t* slots,
                                double* probabilities) noexcept:
        cdef int64_t i, size = self.size_of(ring)
        draw_from(tree, size, count, self.generator, slots, probabilities)
        if tree is None and size < ring.count:  # what was drawn are places among the newest
            for i in range(count):
                slots[i] = ring.slot_of(ring.oldest + ring.count - size + slots[i])

    cdef inline bint can_give(self, Group group):
        return group is not None and group.count > 0 and (self.barren is None or group not in self.barren)

    cdef bint split(self, Stream stream) except -1:
        """Divide a stream's draws between its groups. False if it has nothing to give."""
        cdef bint plain, rewarded
        if self.uniform:
            plain = stream.ring.count > 0 and (self.barren is None or stream.selector.plain not in self.barren)
            rewarded = False
        else:
            plain = self.can_give(stream.selector.plain)
            rewarded = self.can_give(stream.selector.rewarded)
        stream.rewarded_share = self.rules.rewarded_share if plain and rewarded else rewarded
        stream.plain_share = 1 - stream.rewarded_share if plain else 0
        return plain or rewarded

    cdef double probability_within(self, Stream stream, int64_t slot) except -1:
        """That a draw from this stream, which has been `split`, takes this slot."""
        cdef Group group = stream.selector.group_of(slot)
        cdef Tree tree = group.tree_to_draw()
        cdef double share = stream.plain_share if group is stream.selector.plain else stream.rewarded_share
        return share * (1.0 / group.count if tree is None else tree.get(slot) / tree.root())

    cdef bint fill(self, Choice* choices) except -1:
        """Draw the batch, with N * P(i) in place of weights. False if a group turned out barren."""
        cdef double total = 0, reached = 0, start, end, offset
        cdef Py_ssize_t n_giving = 0, at = 0, middle, stop
        cdef Stream stream
        for stream in self.streams:
            if self.split(stream):
                n_giving += 1
                total += stream.share
        if n_giving == 0 and self.barren is None:
            raise ValueError("cannot sample: there are no transitions yet, so add some first")
        if n_giving == 0:
            message = f"exact=True found no window of length={self.length}: no stored episode is that long"
            if self.newest:
                message += f" up to one of the newest {self.newest} steps"
            raise ValueError(message)
        # One offset for all groups rounds each count up or down, and leaves its mean exact.
        offset = random_fraction(self.generator)
        for stream in self.streams:
            if stream.plain_share + stream.rewarded_share == 0 or (total > 0 and stream.share == 0):
                continue
            # Summed in the same order as `total`, the last stream's end is exactly 1.
            start = reached / (total or n_giving)
            reached += stream.share if total > 0 else 1
            end = reached / (total or n_giving)
            stop = self.rows_up_to(end, offset)
            middle = stop
            if stream.rewarded_share > 0:
                middle = min(self.rows_up_to(start + (end - start) * stream.plain_share, offset), stop)
            if not (
                self.take(stream, stream.selector.plain, stream.plain_share, choices + at, middle - at)
                and self.take(stream, stream.selector.rewarded, stream.rewarded_share, choices + middle, stop - middle)
            ):
                return False
            at = stop
        return True

    cdef inline Py_ssize_t rows_up_to(self, double fraction, double offset) noexcept:
        return self.count if fraction >= 1 else min(<Py_ssize_t>(fraction * self.count + offset), self.count)

    cdef bint take(self, Stream stream, Group group, double share, Choice* choices, Py_ssize_t count) except -1:
        cdef int64_t* slots = <int64_t*>self.slots.data
        cdef double* probabilities = <double*>self.probabilities.data
        cdef Py_ssize_t i
        if count == 0:
            return True
        if self.rules.prioritization == RANK and not self.uniform:
            stream.selector.refresh_ranks()
        cdef Tree tree = None if self.uniform else group.tree_to_draw()
        cdef int64_t size = self.size_of(stream.ring)
        self.draw_slots(stream.ring, tree, count, slots, probabilities)
        if self.length > 1 and not self.replace_short_windows(stream.ring, tree, count, slots, probabilities):
            self.find_barren_groups()
            return False
        for i in range(count):
            choices[i] = Choice(stream=<void*>stream, slot=slots[i], weight=size * share * probabilities[i])
        return True

    cdef int find_barren_groups(self) except -1:
        """All at once: starting again for each would take time in the square of their number."""
        cdef Stream stream
        cdef Group group
        self.barren = set()
        for stream in self.streams:
            for group in stream.selector.groups():
                if not self.has_full_window(stream.ring, None if self.uniform else group.tree_to_draw()):
                    self.barren.add(group)
        return 0

    cdef bint has_full_window(self, Ring ring, Tree tree) noexcept:
        cdef int64_t first, slot, length
        for first in range(ring.count):
            if ring.previous_step(first) >= 0:
                continue
            slot = first
            length = 1
            while slot >= 0:
                if length >= self.length and self.takes_part(ring, slot) and (tree is None or tree.get(slot) > 0):
                    return True
                slot = ring.next_step(slot)
                length += 1
        return False

    cdef bint replace_short_windows(self, Ring ring, Tree tree, Py_ssize_t count, int64_t* slots,
                                    double* probabilities) except -1:
        """Redraw within the same group, which keeps the shares. False if it has no full window."""
        cdef Tree full_windows = None
        cdef Py_ssize_t i, redraws
        for i in range(count):
            redraws = 0
            while not ring.has_history(slots[i], self.length):
                if full_windows is None and redraws < MOST_REDRAWS:
                    self.draw_slots(ring, tree, 1, slots + i, probabilities + i)
                    redraws += 1
                    continue
                if full_windows is None:
                    full_windows = self.scan(ring, tree)
                if full_windows.root() == 0:
                    return False
                draw_from(full_windows, ring.count, 1, self.generator, slots + i, probabilities + i)
                probabilities[i] = 1.0 / self.size_of(ring) if tree is None else tree.get(slots[i]) / tree.root()
        return True

    cdef Tree scan(self, Ring ring, Tree tree):
        """`tree` with only the slots that end a full window."""
        cdef Tree full_windows = Tree(ring.count)
        cdef int32_t[::1] lengths = np.empty(ring.count, INT32)
        cdef int64_t age, slot, previous
        for age in range(ring.count):
            slot = ring.slot_of(ring.oldest + age)
            previous = ring.previous_step(slot)
            lengths[slot] = 1 if previous < 0 else lengths[previous] + 1
            if lengths[slot] >= self.length and self.takes_part(ring, slot):
                full_windows.set(slot, 1 if tree is None else tree.get(slot))
        return full_windows

    cdef double smallest_density(self, list streams) except -1:
        """The smallest positive N * P(i) in these streams."""
        cdef double smallest = INFINITY
        cdef Stream stream
        cdef Selector selector
        cdef int64_t count
        for stream in streams:
            selector = stream.selector
            count = self.size_of(stream.ring)
            self.split(stream)
            if self.rules.prioritization == RANK:
                selector.refresh_ranks()
            if stream.plain_share > 0:
                smallest = min(smallest, count * stream.plain_share * selector.plain.smallest_probability())
            if stream.rewarded_share > 0:
                smallest = min(smallest, count * stream.rewarded_share * selector.rewarded.smallest_probability())
        return smallest

    cdef int weigh(self, Choice* choices, double beta, list all_streams) except -1:
        cdef double density_at_one = 1
        cdef Py_ssize_t i
        if self.uniform or beta == 0:
            for i in range(self.count):
                choices[i].weight = 1
            return 0
        if self.rules.normalize_by_buffer:
            density_at_one = self.smallest_density(all_streams)
        elif self.rules.normalize_by_batch:
            density_at_one = INFINITY
            for i in range(self.count):
                density_at_one = min(density_at_one, choices[i].weight)
        for i in range(self.count):
            choices[i].weight = pow(max(density_at_one, DBL_MIN) / max(choices[i].weight, DBL_MIN), beta)
        return 0

    cdef void shuffle(self, Choice* choices) noexcept:
        cdef Py_ssize_t i, other
        for i in range(self.count - 1, 0, -1):
            other = min(<Py_ssize_t>(random_fraction(self.generator) * (i + 1)), i)
            choices[i], choices[other] = choices[other], choices[i]
