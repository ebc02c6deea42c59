# Sum and maximum trees over float64 leaves.
# Needs: arrays.

cdef enum:
    FANOUT = 8  # a node's children fill one cache line
    FANOUT_BITS = 3
    MAX_LEVELS = 13  # enough for 2**32 leaves
    MAX_PENDING = 256
    MOST_LEAVES_COPIED = 16384

# No sum of 2**32 leaves of this size overflows.
cdef double LARGEST_LEAF = 1e290


@cython.final
cdef class Tree:
    """Non-negative leaves whose ancestors hold their sum, or their maximum.

    A parent is always recomputed from its children, so no error builds up, and the tree depends
    only on its leaves: neither on the order of writes nor on how much room it has.
    """

    cdef double[::1] nodes  # level by level, leaves first
    cdef Py_ssize_t starts[MAX_LEVELS]
    cdef int top
    cdef Py_ssize_t size, room, limit
    cdef bint keeps_maximum
    # Parents of leaves written since the last read: repairing them together overlaps cache misses.
    cdef uint32_t pending[MAX_PENDING]
    cdef int n_pending
    # While it is narrowed: the two leaves at its ends, and the children of their ancestors as they were.
    cdef bint is_narrowed
    cdef Py_ssize_t ends[2]
    cdef double hidden[MAX_LEVELS][2][FANOUT]

    def __cinit__(self, Py_ssize_t size=1, bint keeps_maximum=False, Py_ssize_t limit=1):
        """It can grow to `limit` leaves."""
        if not 1 <= size <= max(size, limit) < 2**32:
            raise ValueError(f"a tree cannot have {size} leaves")
        self.keeps_maximum = keeps_maximum
        self.limit = max(size, limit)
        self.reserve(size)

    cdef int reserve(self, Py_ssize_t size) except -1:
        """Make room for `size` leaves, or fail with nothing changed.

        A large tree takes all its addresses at once, which the system backs with memory only as they are written.
        Pages, as in the ring, would slow each step of a descent.
        """
        cdef Py_ssize_t doubled = min(max(size, 2 * self.room), self.limit)
        if size > self.room:
            try:
                self.move_to(doubled if size <= MOST_LEAVES_COPIED else self.limit)
            except MemoryError:  # the limit is beyond this system, and may never be reached
                self.move_to(doubled)
        self.size = max(self.size, size)
        return 0

    cdef int move_to(self, Py_ssize_t room) except -1:
        cdef Py_ssize_t starts[MAX_LEVELS]
        cdef Py_ssize_t width = room, slot, kept = self.size
        cdef int top = 0
        cdef double[::1] nodes
        starts[0] = 0
        while top == 0 or width > 1:
            width = (width + FANOUT - 1) >> FANOUT_BITS
            starts[top + 1] = starts[top] + width * FANOUT
            top += 1
        nodes = aligned_zeros(starts[top] + 1)
        if kept:
            nodes, self.nodes = self.nodes, nodes
        else:
            self.nodes = nodes
        memcpy(self.starts, starts, sizeof(starts))
        self.top = top
        self.room = room
        self.n_pending = 0
        for slot in range(kept):
            self.set(slot, nodes[slot])
        return 0

    cdef inline double get(self, Py_ssize_t slot) noexcept nogil:
        return self.nodes[slot]

    cdef inline void set(self, Py_ssize_t slot, double value) noexcept nogil:
        cdef uint32_t parent = <uint32_t>(slot >> FANOUT_BITS)
        self.nodes[slot] = value
        if self.n_pending == 0 or self.pending[self.n_pending - 1] != parent:
            if self.n_pending == MAX_PENDING:
                self.settle()
            prefetch(&self.nodes[self.starts[1] + parent])
            self.pending[self.n_pending] = parent
            self.n_pending += 1

    cdef inline double combine(self, const double* c) noexcept nogil:
        if self.keeps_maximum:
            return max(max(max(c[0], c[1]), max(c[2], c[3])), max(max(c[4], c[5]), max(c[6], c[7])))
        return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))

    cdef void settle(self) noexcept nogil:
        cdef int level, i, changed, count = self.n_pending
        cdef Py_ssize_t node, below, here
        cdef double value
        for level in range(1, self.top + 1):
            below = self.starts[level - 1]
            here = self.starts[level]
            changed = 0
            for i in range(count):
                node = self.pending[i]
                value = self.combine(&self.nodes[below + node * FANOUT])
                # An unchanged node, which includes one met twice, leaves its parent alone.
                self.pending[changed] = <uint32_t>(node >> FANOUT_BITS)
                changed += value != self.nodes[here + node]
                self.nodes[here + node] = value
            count = changed
        self.n_pending = 0

    cdef inline double root(self) noexcept nogil:
        if self.n_pending:
            self.settle()
        return self.nodes[self.starts[self.top]]

    cdef inline double* siblings_of_end(self, int level, int side) noexcept nogil:
        return &self.nodes[self.starts[level] + (self.ends[side] >> FANOUT_BITS * (level + 1)) * FANOUT]

    cdef void narrow(self, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
        """Count only the leaves from `first` to `last`, which may wrap around, until `widen`. Write nothing meanwhile.

        Only the ancestors of those two change. A difference of prefix sums would lose small leaves beside a large one.
        """
        cdef Py_ssize_t parent, node
        cdef int level, side, shift
        cdef bint is_before, is_after, wraps_around = first > last
        self.settle()
        self.is_narrowed = True
        self.ends[0] = first
        self.ends[1] = last
        for level in range(self.top):
            for side in range(2):
                memcpy(self.hidden[level][side], self.siblings_of_end(level, side), FANOUT * sizeof(double))
        for level in range(self.top):
            for side in range(2):
                shift = FANOUT_BITS * level
                parent = self.ends[side] >> (shift + FANOUT_BITS)
                for node in range(parent * FANOUT, (parent + 1) * FANOUT):
                    is_before = node < first >> shift
                    is_after = node > last >> shift
                    if (is_before and is_after) if wraps_around else (is_before or is_after):
                        self.nodes[self.starts[level] + node] = 0
                self.nodes[self.starts[level + 1] + parent] = self.combine(self.siblings_of_end(level, side))

    cdef void widen(self) noexcept nogil:
        cdef int level, side
        if self.is_narrowed:
            for level in range(self.top):
                for side in range(2):
                    memcpy(self.siblings_of_end(level, side), self.hidden[level][side], FANOUT * sizeof(double))
        self.nodes[self.starts[self.top]] = self.combine(self.siblings_of_end(self.top - 1, 0))
        self.is_narrowed = False

    cdef void descend(self, Py_ssize_t count, double* targets, int64_t* slots) noexcept nogil:
        """Find the leaf under each prefix sum, using `targets` up. `root()` must be positive."""
        cdef double before[FANOUT]
        cdef const double* children
        cdef double target, running
        cdef Py_ssize_t i, node
        cdef int level, child, c
        memset(slots, 0, count * sizeof(int64_t))
        before[0] = 0
        for level in range(self.top - 1, -1, -1):
            for i in range(count):
                children = &self.nodes[self.starts[level] + slots[i] * FANOUT]
                target = targets[i]
                running = 0
                child = 0
                for c in range(1, FANOUT):
                    running += children[c - 1]
                    before[c] = running
                    child += running <= target
                # Rounding can carry a target past the last child that has any mass.
                while children[child] == 0 and child > 0:
                    child -= 1
                targets[i] = target - before[child]
                node = slots[i] * FANOUT + child
                slots[i] = node
                if level:
                    prefetch(&self.nodes[self.starts[level - 1] + node * FANOUT])

    cdef Py_ssize_t nbytes(self) noexcept:
        return self.size * sizeof(double) * FANOUT // (FANOUT - 1) + sizeof(self.pending)

    cdef int check(self, const int64_t[::1] slots) except -1:
        cdef Py_ssize_t i
        for i in range(slots.shape[0]):
            if not 0 <= slots[i] < self.size:
                raise IndexError(f"index {slots[i]} is outside a tree of capacity {self.size}")
        return 0

    def total(self):
        return self.root()

    def read(self, const int64_t[::1] slots):
        self.check(slots)
        return np.asarray(self.nodes)[slots]

    def write(self, const int64_t[::1] slots, const double[::1] values):
        cdef Py_ssize_t i
        self.check(slots)
        if values.shape[0] != slots.shape[0]:
            raise ValueError(f"got {values.shape[0]} values for {slots.shape[0]} indices")
        for i in range(values.shape[0]):
            if not 0 <= values[i] <= LARGEST_LEAF:
                raise ValueError(f"values must be between 0 and {LARGEST_LEAF:g}, got {values[i]}")
        for i in range(values.shape[0]):
            self.set(slots[i], values[i])

    def find(self, const double[::1] prefix_sums):
        cdef Py_ssize_t i, count = prefix_sums.shape[0]
        cdef View targets = view_of(np.array(prefix_sums)), slots = blank(count, INT64)
        cdef double total = self.root()
        if total == 0:
            raise ValueError("cannot search a tree whose total is 0: set a positive value first")
        for i in range(count):
            if not 0 <= prefix_sums[i] <= total:
                raise ValueError(f"prefix_sums must be between 0 and the total, {total}, got {prefix_sums[i]}")
        self.descend(count, <double*>targets.data, <int64_t*>slots.data)
        return slots.array
