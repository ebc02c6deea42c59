# One stream: a ring, its selector, and the frame logs of the writers that feed it.
# Needs: arrays, pages, storage/, selection/.

cdef enum:
    COUNTER_BITS = 48  # an index is stream << 48 | counter
    LONGEST_WALK = 64  # links followed to find a step, before the index of episodes is worth its memory


@cython.final
cdef class Stream:
    cdef Layout layout
    cdef PriorityRules rules
    cdef tuple stackings
    cdef list shifts, pools  # of the chunks of each key
    cdef bint compress
    cdef object files
    cdef int64_t number
    cdef double share
    cdef readonly Ring ring
    cdef Selector selector
    cdef EpisodeIndex episodes  # None until hindsight or a far neighbour needs it
    cdef list writers
    cdef list logs  # writer by writer, key by key
    # The same without the cost of counting references, which an add of many envs would feel.
    cdef void** writer_items
    cdef void** log_items
    cdef Py_ssize_t n_writers
    cdef dict writer_by_source
    cdef list writers_by_env  # of all streams
    cdef readonly int64_t n_rewarded
    cdef readonly int64_t past_terminals  # the index after that of the newest terminal step, or 0
    cdef float largest_reward  # in size, of all time
    # Working values of one call to add
    cdef int64_t incoming
    cdef double priority_for_new
    # Working values of one draw
    cdef double plain_share, rewarded_share

    def __cinit__(self, Layout layout not None, PriorityRules rules not None, tuple stackings not None,
                  bint compress, files, int64_t number, int64_t capacity, double share,
                  int64_t expected_writers, int64_t oldest, list writers_by_env not None, dict pools not None):
        cdef Stacking stacking
        cdef int shift
        self.layout = layout
        self.rules = rules
        self.stackings = stackings
        self.compress = compress
        self.files = files
        self.number = number
        self.share = share
        self.shifts = []
        self.pools = []
        for stacking in stackings:
            shift = chunk_shift(stacking.frame_bytes, capacity // max(expected_writers, 1), compress)
            size = stacking.frame_bytes << shift
            self.shifts.append(shift)
            is_pooled = size > 0 and not compress and files is None
            self.pools.append(pools.setdefault(size, Pool(size)) if is_pooled else None)
        self.ring = Ring(capacity, layout.row_bytes, oldest)
        self.selector = Selector(rules, capacity)
        self.writers_by_env = writers_by_env
        self.writers = []
        self.logs = []
        self.writer_by_source = {}

    cdef inline void* env_writer(self, int env) except NULL:
        """Envs mostly join in order, which spares the lookup."""
        if env + LOOKAHEAD < self.n_writers:
            prefetch(self.writer_items[env + LOOKAHEAD])
            prefetch_log(self.log_at(env + LOOKAHEAD, 0))
        if env < self.n_writers and (<Writer>self.writer_items[env]).source == env:
            return self.writer_items[env]
        return self.writer_of(env)

    cdef void* writer_of(self, int source) except NULL:
        writer = self.writer(source)
        return <void*>writer

    cpdef Writer writer(self, int source):
        cdef Writer writer = self.writer_by_source.get(source)
        if writer is not None:
            return writer
        if not <int>BULK_LOADS - MOST_ACTORS <= source < MOST_ENVS:
            raise ValueError(f"there is no env or actor {source}")
        writer = Writer()
        writer.source = source
        writer.number = len(self.writers)
        writer.open_step = writer.newest_slot = writer.known_step = -1
        writer.logs = [FrameLog(stacking, self.compress, self.files, pool, shift)
                       for stacking, pool, shift in zip(self.stackings, self.pools, self.shifts)]
        writer.ring = self.ring
        self.logs[writer.number * self.layout.n_keys:] = writer.logs
        self.log_items = <void**>PySequence_Fast_ITEMS(self.logs)
        if source >= 0:
            self.writers_by_env.extend([[] for _ in range(len(self.writers_by_env), source + 1)])
            self.writers_by_env[source].append(writer)
        self.writers.append(writer)
        self.writer_items = <void**>PySequence_Fast_ITEMS(self.writers)
        self.n_writers = len(self.writers)
        self.writer_by_source[source] = writer
        return writer

    cdef inline void* log_at(self, Py_ssize_t writer, Py_ssize_t key) noexcept:
        check_bounds(writer, self.n_writers)
        return self.log_items[writer * self.layout.n_keys + key]

    cdef inline int64_t index_of(self, int64_t slot) noexcept:
        return self.number << COUNTER_BITS | (self.ring.oldest + self.ring.older_than(slot))

    cdef inline int reserve(self, int64_t incoming) except -1:
        cdef int64_t room = min(self.ring.count + incoming, self.ring.capacity)
        if room > self.ring.rows.size:
            room = min(room + room // 32, self.ring.capacity)
            self.selector.reserve(room)
            self.ring.rows.reserve(room)
        return 0

    cdef inline void evict(self) noexcept:
        cdef Row* row = self.ring.row(self.ring.oldest_slot)
        cdef Py_ssize_t key
        for key in range(self.layout.n_keys):
            (<FrameLog>self.log_at(row.writer, key)).release(references_in(row)[key])
        self.n_rewarded -= self.rules.is_rewarded(row.reward)
        self.selector.remove(self.ring.oldest_slot)
        self.ring.pop()

    cdef inline void prefetch_evictions(self) noexcept:
        """The logs of thousands of envs do not fit in the cache."""
        prefetch_log(self.log_at(self.ring.row(self.ring.moved(self.ring.oldest_slot, 2 * LOOKAHEAD)).writer, 0))
        cdef Row* row = self.ring.row(self.ring.moved(self.ring.oldest_slot, LOOKAHEAD))
        (<FrameLog>self.log_at(row.writer, 0)).prefetch_release(references_in(row)[0])

    cdef inline void make_room(self) noexcept:
        """Do all of a call's evictions first: its new steps get the largest priority left after them."""
        while self.ring.count and self.ring.count + self.incoming > self.ring.capacity:
            if min(self.ring.count, self.ring.count + self.incoming - self.ring.capacity) > 2 * LOOKAHEAD:
                self.prefetch_evictions()
            self.evict()
        self.priority_for_new = self.selector.priority_for_new()
        self.incoming = 0

    cdef inline int64_t append(self, Writer writer, bint follows, float reward, uint8_t ending, double priority,
                               const int64_t* references, list columns, Py_ssize_t step) noexcept:
        cdef Py_ssize_t i, nbytes
        if self.ring.count == self.ring.capacity:
            self.evict()
        cdef int64_t slot = self.ring.push(writer.open_step if follows else -1)
        cdef Row* row = self.ring.row(slot)
        cdef bint rewarded = self.rules.is_rewarded(reward)
        row.reward = reward
        row.ending = ending
        row.writer = writer.number
        for i in range(self.layout.n_keys):
            references_in(row)[i] = references[i]
        for i in range(len(columns)):
            nbytes = self.layout.offsets[i + 1] - self.layout.offsets[i]
            memcpy(<uint8_t*>row + self.layout.offsets[i], (<View>columns[i]).data + step * nbytes, nbytes)
        writer.open_step = self.ring.oldest + self.ring.count - 1 if ending == GOES_ON else -1
        if ending == TERMINATED:
            self.past_terminals = self.index_of(slot) + 1
        self.n_rewarded += rewarded
        self.largest_reward = max(self.largest_reward, fabsf(reward))
        self.selector.insert(slot, rewarded, priority)
        return slot

    cdef inline int index_episodes(self) except -1:
        if self.episodes is None:
            self.episodes = EpisodeIndex(self.ring)
        if self.episodes.indexed < self.ring.oldest + self.ring.count:
            self.episodes.catch_up()
        return 0

    cdef inline int64_t neighbour(self, int64_t slot, int64_t offset) except -2:
        """The slot of the step that is `offset` later in this one's episode, or -1 if that is not held."""
        cdef int64_t reached = slot, _
        cdef bint is_near = -LONGEST_WALK <= offset <= LONGEST_WALK
        if is_near or self.episodes is None:
            for _ in range(max(offset, -offset) if is_near else LONGEST_WALK):
                reached = self.ring.next_step(reached) if offset > 0 else self.ring.previous_step(reached)
                if reached < 0:
                    return -1
            if is_near:
                return reached
        self.index_episodes()
        return self.episodes.neighbour(slot, offset)

    cdef void set_reward(self, int64_t slot, float reward) noexcept:
        cdef Row* row = self.ring.row(slot)
        cdef int change = self.rules.is_rewarded(reward) - self.rules.is_rewarded(row.reward)
        cdef double priority = self.selector.priorities.get(slot)
        row.reward = reward
        self.largest_reward = max(self.largest_reward, fabsf(reward))
        self.n_rewarded += change
        if change and self.rules.balanced:
            self.selector.remove(slot)
            self.selector.insert(slot, change > 0, priority)

    cdef void end_at(self, int64_t slot, uint8_t ending) noexcept:
        cdef Row* row = self.ring.row(slot)
        if row.ahead:
            self.ring.cut_after(slot)
            self.episodes = None
            (<Writer>self.writers[row.writer]).known_step = -1
        elif (<Writer>self.writers[row.writer]).open_step == self.ring.oldest + self.ring.older_than(slot):
            (<Writer>self.writers[row.writer]).open_step = -1
        row.ending = ending
        if ending == TERMINATED:
            self.past_terminals = max(self.past_terminals, self.index_of(slot) + 1)

    cdef Stream successor(self):
        """An empty stream that can take this one's place: all of this one's indices then count as evicted."""
        cdef Stream successor = Stream(
            self.layout, self.rules, self.stackings, self.compress, self.files, self.number, self.ring.capacity,
            self.share, 1, self.ring.oldest + self.ring.count, self.writers_by_env, {},
        )
        successor.shifts = self.shifts
        successor.pools = self.pools
        return successor

    cdef void keep_first(self, list lengths) noexcept:
        """Become what a successor with copies of the first episodes, of these lengths, would be.

        It must have evicted nothing. The frames of the other episodes stay until `cut_frames`.
        """
        cdef int64_t slot, length, count = 0, last_terminal = -1
        for length in lengths:
            count += length
            if self.ring.row(count - 1).ending == TERMINATED:
                last_terminal = count - 1
        for slot in range(count, self.ring.count):
            self.n_rewarded -= self.rules.is_rewarded(self.ring.row(slot).reward)
            self.selector.remove(slot)
        self.selector.expire_ranks()
        if self.episodes is not None:
            self.episodes.keep_first(count)
        self.ring.keep_first(count)
        self.past_terminals = 0 if last_terminal < 0 else self.index_of(last_terminal) + 1

    cdef int cut_frames(self) except -1:
        """Free the frames after those of the newest transition, in a stream that has one writer."""
        cdef Row* newest = self.ring.row(self.ring.slot_of(self.ring.oldest + self.ring.count - 1))
        cdef Py_ssize_t key
        cdef FrameLog log
        for key in range(self.layout.n_keys):
            log = <FrameLog>self.log_at(newest.writer, key)
            log.cut(log.next_position_of(references_in(newest)[key]) + log.depth)
        return 0

    cdef void release_frames(self) noexcept:
        """Give chunks back to the pools and files that outlive it. It is of no use afterwards."""
        cdef FrameLog log
        for log in self.logs:
            log.release(reference_to(log.end - log.depth - 1, 0, False))  # as for a transition at the log's very end

    def set_share(self, double share):
        if not 0 <= share <= 1:
            raise ValueError("a stream's share must be between 0 and 1")
        self.share = share

    def frame_bytes_per_step(self):
        """As seen so far, by a stream that has evicted nothing. What has not been compressed yet counts as nothing."""
        cdef double total = 0, frames, sealed_frames, sealed_bytes
        cdef Py_ssize_t key
        cdef Writer writer
        cdef FrameLog log = None
        if not self.ring.count:
            return 0.0
        for key in range(self.layout.n_keys):
            frames = sealed_frames = sealed_bytes = 0
            for writer in self.writers:
                log = writer.logs[key]
                frames += max(log.end - log.depth, 0)
                sealed_frames += log.sealed_frames
                sealed_bytes += log.sealed_bytes
            total += frames * (sealed_bytes / max(sealed_frames, 1) if self.compress else log.frame_bytes)
        return total / self.ring.count

    @property
    def first_index(self):
        return self.number << COUNTER_BITS | self.ring.oldest

    cdef int64_t nbytes(self) except -1:
        """Without the pools, which streams share."""
        cdef int64_t total = self.ring.rows.nbytes() + self.selector.nbytes()
        cdef Writer writer
        cdef FrameLog log
        for writer in self.writers:
            for log in writer.logs:
                total += log.nbytes()
        return total + (0 if self.episodes is None else self.episodes.nbytes())

    # Checkpoints. A stream is restored in the order of these methods, and thrown away if one fails.

    @property
    def sources(self):
        """The writers that have transitions here."""
        cdef Writer writer
        return [writer.source for writer in self.writers if self.ring.count and writer.logs[0].n_blocks]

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
        self.ring.evicted = evicted
        self.ring.oldest_slot = evicted % self.ring.capacity
        self.incoming = count

    def restore_rows(self, const int32_t[::1] sources, const uint8_t[::1] follows, const uint8_t[::1] endings,
                     const float[::1] rewards, const double[::1] priorities, const int64_t[:, ::1] references, columns):
        cdef Py_ssize_t i, key, count = sources.shape[0]
        cdef Writer writer
        cdef list views = [exactly(column, field.dtype, count * field.nbytes)
                           for column, field in zip(columns, self.layout.columns, strict=True)]
        lengths = {follows.shape[0], endings.shape[0], rewards.shape[0], priorities.shape[0], references.shape[0]}
        if lengths != {count} or count > self.incoming or references.shape[1] != self.layout.n_keys:
            raise ValueError("a block of transitions has the wrong size")
        for i in range(count):
            writer = self.writer_by_source.get(sources[i])
            if (
                writer is None or follows[i] > (writer.open_step >= 0) or endings[i] > CUT or not isfinite(rewards[i])
                or bits_of(priorities[i]) > bits_of(self.rules.largest_priority)
            ):
                raise ValueError("a transition has an impossible writer, link, ending, reward or priority")
            for key in range(self.layout.n_keys):
                (<FrameLog>writer.logs[key]).check_reference(
                    references[i, key],
                    -1 if writer.newest_slot < 0 else references_in(self.ring.row(writer.newest_slot))[key],
                )
            writer.newest_slot = self.append(
                writer, follows[i], rewards[i], endings[i], priorities[i], &references[i, 0], views, i
            )
            self.incoming -= 1

    def finish_restore(self, list rankings not None):
        cdef Writer writer
        cdef Group group
        cdef Py_ssize_t key
        for writer in self.writers:
            if writer.newest_slot < 0:
                raise ValueError("there are frames that no transition refers to")
            for key in range(self.layout.n_keys):
                # A copy that failed leaves frames after its stream's last episode.
                (<FrameLog>writer.logs[key]).restore_tail(
                    references_in(self.ring.row(writer.newest_slot))[key],
                    writer.source == BULK_LOADS and writer.open_step < 0
                )
            writer.park_if_idle()
        if self.incoming or len(rankings) != len(self.rankings):
            raise ValueError("transitions or rankings are missing")
        for group, (ascending, writes) in zip(self.selector.groups(), rankings):
            group.ranking = Ranking(ascending)
            group.writes_since_ranking = writes
            self.selector.reweigh(group)
