# One stream: a ring, its selector, and the frame logs of the actors that feed it.

cpdef enum Source:  # an env is its own number
    ROLLOUTS = -1
    BULK_LOADS = -2
    MOST_ENVS = 65_000  # an actor's number must fit in Row.actor

cdef enum:
    COUNTER_BITS = 48  # an index is stream << 48 | counter


@cython.final
cdef class Actor:
    """Whatever sends consecutive steps: an env, `add_rollout` or `add_from`."""

    cdef int source
    cdef uint16_t number
    cdef readonly list logs  # one per observation key
    cdef FrameLog first_log  # most have only one: this saves two hops per step
    cdef int64_t open_step  # counter of its newest step if that did not end the episode, else -1
    cdef int64_t newest_slot  # while a checkpoint is being read

    cdef inline FrameLog log(self, Py_ssize_t key):
        return <FrameLog>self.logs[key] if key else self.first_log


@cython.final
cdef class Stream:
    cdef Layout layout
    cdef Rules rules
    cdef tuple stackings, codecs
    cdef object shelf
    cdef int64_t number, expected_actors
    cdef double share
    cdef readonly Ring ring
    cdef Selector selector
    cdef list actors
    cdef dict actor_by_source
    cdef readonly int64_t n_rewarded
    # Working values of one call to add
    cdef int64_t incoming
    cdef double priority_for_new
    # Working values of one draw
    cdef double plain_share, rewarded_share

    def __cinit__(self, Layout layout not None, Rules rules not None, tuple stackings not None, tuple codecs not None,
                  shelf, int64_t number, int64_t capacity, double share, int64_t expected_actors, int64_t oldest):
        self.layout, self.rules, self.stackings, self.codecs, self.shelf = layout, rules, stackings, codecs, shelf
        self.number, self.share, self.expected_actors = number, share, max(expected_actors, 1)
        self.ring = Ring(capacity, layout.row_bytes, oldest)
        self.selector = Selector(rules)
        self.actors, self.actor_by_source = [], {}

    cdef inline Actor env_actor(self, int env):
        """Envs mostly join in order, which spares the lookup."""
        if env < len(self.actors) and (<Actor>self.actors[env]).source == env:
            return <Actor>self.actors[env]
        return self.actor(env)

    cpdef Actor actor(self, int source):
        cdef Actor actor = self.actor_by_source.get(source)
        if actor is not None:
            return actor
        if not BULK_LOADS <= source < MOST_ENVS:
            raise ValueError(f"there is no env {source}")
        actor = Actor()
        actor.source, actor.number, actor.open_step, actor.newest_slot = source, len(self.actors), -1, -1
        actor.logs = [FrameLog(stacking, codec, self.shelf, self.ring.capacity // self.expected_actors)
                      for stacking, codec in zip(self.stackings, self.codecs)]
        actor.first_log = actor.logs[0]
        self.actors.append(actor)
        self.actor_by_source[source] = actor
        return actor

    cdef inline FrameLog log_of(self, Row* row, Py_ssize_t key):
        return (<Actor>self.actors[row.actor]).log(key)

    cdef inline int64_t index_of(self, int64_t slot) noexcept:
        return self.number << COUNTER_BITS | (self.ring.oldest + self.ring.older_than(slot))

    cdef inline int reserve(self, int64_t incoming) except -1:
        cdef int64_t room = self.ring.room_for(incoming)
        if room > self.ring.rows.shape[0]:
            self.selector.reserve(room)
            self.ring.reserve(room)
        return 0

    cdef inline void evict(self) noexcept:
        cdef Row* row = self.ring.row(self.ring.oldest_slot)
        cdef Py_ssize_t key
        for key in range(self.layout.n_keys):
            self.log_of(row, key).release(references_in(row)[key])
        self.n_rewarded -= self.rules.is_rewarded(row.reward)
        self.selector.remove(self.ring.oldest_slot)
        self.ring.pop()

    cdef inline void make_room(self) noexcept:
        """Do all of a call's evictions first: its new steps get the largest priority left after them."""
        while self.ring.count and self.ring.count + self.incoming > self.ring.capacity:
            self.evict()
        self.priority_for_new = self.selector.priority_for_new()
        self.incoming = 0

    cdef inline int64_t append(self, Actor actor, bint follows, float reward, uint8_t ending, double priority,
                               const int64_t* references, list columns, Py_ssize_t step) noexcept:
        cdef Py_ssize_t i, nbytes
        if self.ring.count == self.ring.capacity:
            self.evict()
        cdef int64_t slot = self.ring.push(actor.open_step if follows else -1)
        cdef Row* row = self.ring.row(slot)
        cdef bint rewarded = self.rules.is_rewarded(reward)
        row.reward, row.ending, row.actor = reward, ending, actor.number
        for i in range(self.layout.n_keys):
            references_in(row)[i] = references[i]
        for i in range(len(columns)):
            nbytes = self.layout.offsets[i + 1] - self.layout.offsets[i]
            memcpy(<uint8_t*>row + self.layout.offsets[i], (<View>columns[i]).data + step * nbytes, nbytes)
        actor.open_step = self.ring.oldest + self.ring.count - 1 if ending == GOES_ON else -1
        self.n_rewarded += rewarded
        self.selector.insert(slot, rewarded, priority)
        return slot

    cdef void end_episode(self, Actor actor) noexcept:
        if actor.open_step >= self.ring.oldest:
            self.ring.row(self.ring.slot_of(actor.open_step)).ending = CUT
        actor.open_step = -1

    @property
    def first_index(self):
        return self.number << COUNTER_BITS | self.ring.oldest

    @property
    def nbytes(self):
        cdef int64_t total = self.ring.rows.shape[0] * self.ring.rows.shape[1] + self.selector.nbytes()
        cdef Actor actor
        cdef FrameLog log
        for actor in self.actors:
            for log in actor.logs:
                total += log.nbytes()
        return total

    # Checkpoints. A stream is restored in the order of these methods, and thrown away if one fails.

    @property
    def sources(self):
        """The actors that have transitions here."""
        return [(<Actor>actor).source for actor in self.actors if (<Actor>actor).first_log.n_blocks]

    @property
    def rankings(self):
        """For each ranked group: its snapshot, and the writes since it was taken."""
        cdef Group group
        return [(np.asarray(group.ranking.ascending), group.writes_since_ranking)
                for group in self.selector.groups() if group.ranking is not None]

    def begin_restore(self, int64_t count, int64_t evicted):
        if not 0 <= evicted <= self.ring.oldest or not 0 <= count <= self.ring.capacity or self.ring.count or (
            evicted and count < self.ring.capacity
        ):
            raise ValueError("a stream's counts contradict each other")
        if count:
            self.reserve(count)
        self.ring.evicted, self.ring.oldest_slot = evicted, evicted % self.ring.capacity
        self.incoming = count

    def restore_rows(self, const int32_t[::1] sources, const uint8_t[::1] follows, const uint8_t[::1] endings,
                     const float[::1] rewards, const double[::1] priorities, const int64_t[:, ::1] references, columns):
        cdef Py_ssize_t i, key, count = sources.shape[0]
        cdef Actor actor
        cdef list views = [exactly(column, field.dtype, count * field.nbytes)
                           for column, field in zip(columns, self.layout.columns, strict=True)]
        lengths = {follows.shape[0], endings.shape[0], rewards.shape[0], priorities.shape[0], references.shape[0]}
        if lengths != {count} or count > self.incoming or references.shape[1] != self.layout.n_keys:
            raise ValueError("a block of transitions has the wrong size")
        for i in range(count):
            actor = self.actor_by_source.get(sources[i])
            if (
                actor is None or follows[i] > (actor.open_step >= 0) or endings[i] > CUT or not isfinite(rewards[i])
                or bits_of(priorities[i]) > bits_of(self.rules.largest_priority)
            ):
                raise ValueError("a transition has an impossible actor, link, ending, reward or priority")
            for key in range(self.layout.n_keys):
                actor.log(key).check_reference(
                    references[i, key],
                    -1 if actor.newest_slot < 0 else references_in(self.ring.row(actor.newest_slot))[key],
                )
            actor.newest_slot = self.append(
                actor, follows[i], rewards[i], endings[i], priorities[i], &references[i, 0], views, i
            )
            self.incoming -= 1

    def finish_restore(self, list rankings not None):
        cdef Actor actor
        cdef Group group
        cdef Py_ssize_t key
        for actor in self.actors:
            if actor.newest_slot < 0:
                raise ValueError("there are frames that no transition refers to")
            for key in range(self.layout.n_keys):
                actor.log(key).restore_tail(references_in(self.ring.row(actor.newest_slot))[key])
        if self.incoming or len(rankings) != len(self.rankings):
            raise ValueError("transitions or rankings are missing")
        for group, (ascending, writes) in zip(self.selector.groups(), rankings):
            group.ranking, group.writes_since_ranking = Ranking(ascending), writes
            self.selector.reweigh(group)
