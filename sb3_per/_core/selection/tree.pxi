# Sum and maximum trees over float64 leaves.
# Needs: arrays, pages.

cdef enum:
    FANOUT = 8  # a node's children fill one cache line
    FANOUT_BITS = 3
    MAX_LEVELS = 13  # enough for 2**32 leaves
    MAX_PENDING = 256

# No sum of 2**32 leaves of this size overflows.
cdef double LARGEST_LEAF = 1e290


cdef inline Py_ssize_t parents_of(Py_ssize_t nodes) noexcept nogil:
    return (nodes + FANOUT - 1) >> FANOUT_BITS


@cython.final
cdef class Tree:
    """Non-negative leaves whose ancestors hold their sum, or their maximum.

    A parent is always recomputed from its children, so no error builds up, and the tree depends
    only on its leaves: neither on the order of writes nor on how much room it has.
    """

    cdef list owned_levels  # leaves first
    cdef void* levels[MAX_LEVELS]  # the same, for speed
    cdef int top
    cdef Py_ssize_t size, limit
    cdef bint keeps_maximum
    # Parents of leaves written since the last read: repairing them together overlaps cache misses.
    cdef uint32_t pending[MAX_PENDING]
    cdef int n_pending

    def __cinit__(self, Py_ssize_t size=1, bint keeps_maximum=False, Py_ssize_t limit=1):
        """It can grow to `limit` leaves."""
        self.keeps_maximum, self.limit, self.owned_levels = keeps_maximum, max(size, limit), []
        if not 1 <= size <= self.limit <= 2**31:
            raise ValueError(f"a tree cannot have {size} leaves")
        self.reserve(size)

    cdef int reserve(self, Py_ssize_t size) except -1:
        """Make room for `size` leaves, or fail with nothing changed."""
        cdef Py_ssize_t width = size, widest = self.limit
        cdef int top = 0
        while True:
            if top == len(self.owned_levels):
                self.owned_levels.append(Pages(sizeof(double), parents_of(widest) * FANOUT))
                self.levels[top] = <void*>self.owned_levels[top]
            (<Pages>self.levels[top]).reserve(parents_of(width) * FANOUT)
            if top and width == 1:
                break
            width, widest, top = parents_of(width), parents_of(widest), top + 1
        while self.top < top:
            self.node(self.top + 1, 0)[0] = self.root()
            self.top += 1
        self.size = max(self.size, size)
        return 0

    cdef inline double* node(self, int level, Py_ssize_t number) noexcept nogil:
        return <double*>((<Pages>self.levels[level]).origin_for(number) + number * sizeof(double))

    cdef inline double get(self, Py_ssize_t slot) noexcept nogil:
        return self.node(0, slot)[0]

    cdef inline void set(self, Py_ssize_t slot, double value) noexcept nogil:
        cdef uint32_t parent = <uint32_t>(slot >> FANOUT_BITS)
        self.node(0, slot)[0] = value
        if self.n_pending == 0 or self.pending[self.n_pending - 1] != parent:
            if self.n_pending == MAX_PENDING:
                self.settle()
            prefetch(self.node(1, parent))
            self.pending[self.n_pending] = parent
            self.n_pending += 1

    cdef inline double combine(self, const double* c) noexcept nogil:
        if self.keeps_maximum:
            return max(max(max(c[0], c[1]), max(c[2], c[3])), max(max(c[4], c[5]), max(c[6], c[7])))
        return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))

    cdef void settle(self) noexcept nogil:
        cdef int level, i, changed, count = self.n_pending
        cdef Py_ssize_t node
        cdef double value
        cdef double* parent
        for level in range(1, self.top + 1):
            changed = 0
            for i in range(count):
                node = self.pending[i]
                value, parent = self.combine(self.node(level - 1, node * FANOUT)), self.node(level, node)
                # An unchanged node, which includes one met twice, leaves its parent alone.
                self.pending[changed] = <uint32_t>(node >> FANOUT_BITS)
                changed += value != parent[0]
                parent[0] = value
            count = changed
        self.n_pending = 0

    cdef inline double root(self) noexcept nogil:
        if self.n_pending:
            self.settle()
        return self.node(self.top, 0)[0]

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
                children = self.node(level, slots[i] * FANOUT)
                target, running, child = targets[i], 0, 0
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
                    prefetch(self.node(level - 1, node * FANOUT))

    cdef Py_ssize_t nbytes(self) noexcept:
        cdef Py_ssize_t level, total = sizeof(self.pending)
        for level in range(self.top + 1):
            total += (<Pages>self.levels[level]).nbytes()
        return total

    cdef int check(self, const int64_t[::1] slots) except -1:
        cdef Py_ssize_t i
        for i in range(slots.shape[0]):
            if not 0 <= slots[i] < self.size:
                raise IndexError(f"index {slots[i]} is outside a tree of capacity {self.size}")
        return 0

    def total(self):
        return self.root()

    def read(self, const int64_t[::1] slots):
        cdef View values = blank(slots.shape[0], FLOAT64)
        cdef Py_ssize_t i
        self.check(slots)
        for i in range(slots.shape[0]):
            (<double*>values.data)[i] = self.get(slots[i])
        return values.array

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
