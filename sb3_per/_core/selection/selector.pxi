# Priorities, and the draws they steer, for the slots of one stream.
# Needs: arrays, pages, tree, ranking, rules.

cdef enum:
    ALWAYS_FRESH_RANKS = 256  # a group this small is ranked anew after any write
    RANK_LAG_DIVISOR = 4  # a larger one after count / 4 writes


@cython.final
@cython.internal
cdef class Group:
    """Slots that compete for one share of the batch. Each tree is None unless the rules need it."""

    cdef Tree masses  # priority ** alpha
    cdef Tree members  # 1 for each member: even draws among scattered slots
    cdef Tree rarities  # 1 / mass: the root gives the buffer's largest weight
    cdef Ranking ranking
    cdef int64_t count, writes_since_ranking
    cdef int64_t hidden  # members that `count` leaves out while the selector is narrowed
    cdef double last_priority, last_mass  # new steps mostly repeat one priority

    def __cinit__(self, PriorityRules rules, Py_ssize_t capacity):
        if rules.prioritization != UNIFORM:
            self.masses = Tree(limit=capacity)
            if rules.normalize_by_buffer:
                self.rarities = Tree(keeps_maximum=True, limit=capacity)
        if rules.balanced and (rules.prioritization == UNIFORM or rules.epsilon == 0):
            self.members = Tree(limit=capacity)
        if rules.prioritization == RANK:
            self.ranking = Ranking(np.empty(0))
        self.last_priority = -1

    cdef list trees(self):
        return [tree for tree in (self.masses, self.members, self.rarities) if tree is not None]

    cdef inline void enter(self, Py_ssize_t slot) noexcept:
        self.count += 1
        if self.members is not None:
            self.members.set(slot, 1)

    cdef inline void leave(self, Py_ssize_t slot) noexcept:
        self.count -= 1
        if self.masses is not None:
            self.set_mass(slot, 0)
        if self.members is not None:
            self.members.set(slot, 0)

    cdef inline void weigh(self, Py_ssize_t slot, double priority, double alpha) noexcept:
        if self.masses is None:
            return
        if priority != self.last_priority:
            self.last_priority = priority
            if self.ranking is not None:
                self.last_mass = max(pow(self.ranking.rank(priority), -alpha), DBL_MIN)
            else:
                self.last_mass = max(pow(priority, alpha), DBL_MIN if priority > 0 else 0.0)
        self.set_mass(slot, self.last_mass)

    cdef inline void set_mass(self, Py_ssize_t slot, double mass) noexcept:
        self.masses.set(slot, mass)
        if self.rarities is not None:
            self.rarities.set(slot, 1 / mass if mass > 0 else 0)

    cdef inline Tree tree_to_draw(self):
        """None if slots 0 .. count - 1 are equally likely."""
        if self.masses is not None and self.masses.root() > 0:
            return self.masses
        return self.members

    cdef double smallest_probability(self) noexcept:
        if self.masses is not None and self.masses.root() > 0:
            return 1 / self.rarities.root() / self.masses.root()
        return 1.0 / self.count

    cdef bint ranks_are_stale(self) noexcept:
        return self.writes_since_ranking > (self.count // RANK_LAG_DIVISOR if self.count > ALWAYS_FRESH_RANKS else 0)


@cython.final
@cython.internal
cdef class Selector:
    """Between calls, the slots in use are 0 .. count - 1."""

    cdef PriorityRules rules
    cdef Tree priorities
    cdef Group plain, rewarded  # without reward balance, `plain` holds every slot
    cdef Pages is_rewarded  # with reward balance only

    def __cinit__(self, PriorityRules rules, Py_ssize_t capacity):
        self.rules = rules
        self.priorities = Tree(keeps_maximum=True, limit=capacity)
        self.plain = Group(rules, capacity)
        self.rewarded = Group(rules, capacity) if rules.balanced else None
        self.is_rewarded = Pages(1, capacity)

    cdef tuple groups(self):
        return (self.plain,) if self.rewarded is None else (self.plain, self.rewarded)

    cdef inline int64_t count(self) noexcept:
        return self.plain.count + (0 if self.rewarded is None else self.rewarded.count)

    cdef inline void* group_at(self, Py_ssize_t slot) noexcept:
        """Without the cost of a reference to it."""
        if self.rewarded is not None and self.is_rewarded.at(slot)[0]:
            return <void*>self.rewarded
        return <void*>self.plain

    cdef inline Group group_of(self, Py_ssize_t slot):
        return <Group>self.group_at(slot)

    cdef int reserve(self, Py_ssize_t size) except -1:
        cdef Group group
        cdef Tree tree
        self.priorities.reserve(size)
        for group in self.groups():
            for tree in group.trees():
                tree.reserve(size)
        if self.rewarded is not None:
            self.is_rewarded.reserve(size)
        return 0

    cdef inline void insert(self, Py_ssize_t slot, bint rewarded, double priority) noexcept:
        if self.rewarded is not None:
            self.is_rewarded.at(slot)[0] = rewarded
        (<Group>self.group_at(slot)).enter(slot)
        self.update(slot, priority)

    cdef inline void update(self, Py_ssize_t slot, double priority) noexcept:
        self.priorities.set(slot, priority)
        (<Group>self.group_at(slot)).weigh(slot, priority, self.rules.alpha)
        (<Group>self.group_at(slot)).writes_since_ranking += 1

    cdef inline void remove(self, Py_ssize_t slot) noexcept:
        self.priorities.set(slot, 0)
        (<Group>self.group_at(slot)).leave(slot)
        # A group can lose members without gaining any, which ages its ranks all the same.
        (<Group>self.group_at(slot)).writes_since_ranking += self.rewarded is not None

    cdef inline void prefetch_update(self, Py_ssize_t slot, double priority) noexcept:
        prefetch(&self.priorities.nodes[slot])
        if self.rewarded is not None:
            prefetch(self.is_rewarded.at(slot))
        if self.plain.ranking is not None:
            self.plain.ranking.prefetch_bucket(priority)

    cdef inline void prefetch_rank(self, Py_ssize_t slot, double priority) noexcept:
        self.group_of(slot).ranking.prefetch_values(priority)

    cdef int narrow(self, Py_ssize_t first, Py_ssize_t last, int64_t count) except -1:
        """Until `widen`, draws see only the `count` slots from `first` to `last`."""
        cdef Group group
        cdef Tree tree
        for group in self.groups():
            for tree in group.trees():
                tree.narrow(first, last)
            if self.rewarded is not None:  # without `members` all have mass, and a draw asks only if there are any
                count = group.masses.root() > 0 if group.members is None else <int64_t>group.members.root()
            group.hidden = group.count - count
            group.count = count
        return 0

    cdef int widen(self) except -1:
        cdef Group group
        cdef Tree tree
        for group in self.groups():
            for tree in group.trees():
                tree.widen()
            group.count += group.hidden
            group.hidden = 0
        return 0

    cdef inline double priority_for_new(self) noexcept:
        return self.priorities.root() if self.count() else min(1.0, self.rules.cap)

    cdef void reweigh(self, Group group) noexcept:
        """Bring a group's masses in line with alpha and its ranking."""
        cdef Py_ssize_t slot, count = self.count()
        if group.masses is None:
            return
        group.last_priority = -1
        for slot in range(count):
            if group.ranking is not None and slot + 2 * LOOKAHEAD < count:
                group.ranking.prefetch_bucket(self.priorities.get(slot + 2 * LOOKAHEAD))
                group.ranking.prefetch_values(self.priorities.get(slot + LOOKAHEAD))
            if self.rewarded is None or self.group_of(slot) is group:
                group.weigh(slot, self.priorities.get(slot), self.rules.alpha)

    cdef int rank(self, Group group) except -1:
        cdef double[::1] priorities = np.empty(group.count)
        cdef Py_ssize_t slot, taken = 0
        for slot in range(self.count()):
            if self.rewarded is None or self.group_of(slot) is group:
                priorities[taken] = self.priorities.get(slot)
                taken += 1
        np.asarray(priorities).sort()
        group.ranking = Ranking(priorities)
        group.writes_since_ranking = 0
        self.reweigh(group)
        return 0

    cdef void expire_ranks(self) noexcept:
        """Have the next draw rank every group anew."""
        self.plain.writes_since_ranking = 2**32
        if self.rewarded is not None:
            self.rewarded.writes_since_ranking = 2**32

    cdef int refresh_ranks(self) except -1:
        if self.plain.ranks_are_stale():
            self.rank(self.plain)
        if self.rewarded is not None and self.rewarded.ranks_are_stale():
            self.rank(self.rewarded)
        return 0

    cdef Py_ssize_t nbytes(self):
        cdef Py_ssize_t total = self.priorities.nbytes() + self.is_rewarded.nbytes()
        cdef Group group
        cdef Tree tree
        for group in self.groups():
            for tree in group.trees():
                total += tree.nbytes()
            if group.ranking is not None:
                total += group.ranking.nbytes()
        return total
