# All streams together: what the store calls.
# Needs: arrays, storage/, selection/, stream, keeper, batch/.

cdef struct Placement:  # where one step of an add goes
    void* stream  # NULL if the step is skipped
    void* writer
    Py_ssize_t number  # the writer's
    double priority  # negative if it has none of its own
    bint follows


cdef inline void* log_of(Placement* placement, Py_ssize_t key) noexcept:
    return (<Stream>placement.stream).log_at(placement.number, key)


cdef inline void* log_ahead(Placement* placements, Py_ssize_t i, Py_ssize_t count, Py_ssize_t key) noexcept:
    """The logs of thousands of envs do not fit in the cache, so each pass over them prefetches."""
    return log_of(placements + i, key) if i < count and placements[i].stream != NULL else NULL


@cython.final
cdef class Core:
    cdef readonly Layout layout
    cdef readonly PriorityRules rules
    cdef readonly list streams
    cdef tuple stackings
    cdef dict pools  # by the size of their chunks
    cdef readonly object bit_generator
    cdef BitGenerator* generator
    cdef list writers_by_env  # one for each stream that the env has written to
    cdef readonly bint lacks_overlap  # some stacked key mostly fails to share frames
    cdef public int64_t steps_until_review  # counts down, for the store to look at what the steps take
    cdef readonly Outliers outliers
    cdef readonly list keepers
    cdef bint is_offering

    def __cinit__(self, Layout layout not None, PriorityRules rules not None, depths, bint compress, streams,
                  bit_generator, keepers):
        """`streams` holds (files, capacity, share, expected writers, first counter) for each."""
        self.layout = layout
        self.rules = rules
        self.bit_generator = bit_generator
        self.generator = <BitGenerator*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
        self.stackings = tuple([Stacking(field.shape, field.nbytes, depth)
                                for field, depth in zip(layout.observations, depths, strict=True)])
        self.keepers = [<Keeper?>keeper for keeper in keepers]
        self.writers_by_env = []
        self.pools = {}
        self.outliers = Outliers()
        self.streams = [
            Stream(layout, rules, self.stackings, compress, files, number, *settings, self.writers_by_env, self.pools)
            for number, (files, *settings) in enumerate(streams)
        ]

    cdef inline Stream stream(self, Py_ssize_t number):
        if not 0 <= number < len(self.streams):
            raise ValueError(f"there is no stream {number}")
        return <Stream>self.streams[number]

    @property
    def count(self):
        cdef int64_t count = 0
        for stream in self.streams:
            count += (<Stream>stream).ring.count
        return count

    @property
    def nbytes(self):
        pooled = sum([(<Pool>pool).n_cut * (<Pool>pool).chunk_bytes for pool in self.pools.values()])
        return pooled + sum([(<Stream>stream).nbytes() for stream in self.streams])

    # Adding

    def add(self, Steps steps not None, targets, source=None, bint is_offered=True):
        """Store all steps or none. Returns `lacks_overlap`.

        `targets` is one stream's number, or a list of one per step with -1 to skip it.
        The steps come from one `Source`, or else step i from env i.
        Unless `is_offered`, the keepers do not get the episodes that these steps end.
        """
        cdef Scratch placed = scratch(steps.count * sizeof(Placement))
        cdef Scratch references = scratch(steps.count * self.layout.n_keys * sizeof(int64_t))
        cdef Placement* placements = <Placement*>placed.data
        cdef Py_ssize_t stored = 0
        self.place(steps, targets, source, placements)
        try:
            # Steps that would evict an episode before it has been offered go in one by one.
            if self.keepers and source is not None and steps.count > 1 and (
                (<Writer>placements.writer).reach() + steps.count > (<Stream>placements.stream).ring.capacity
            ):
                while stored < steps.count - 1:
                    stored += self.store(steps, stored, stored + 1, placements, <int64_t*>references.data, is_offered)
                    self.offer_ended_episodes()
        finally:  # even if an offer is interrupted
            self.store(steps, stored, steps.count, placements, <int64_t*>references.data, is_offered)
        self.steps_until_review -= steps.count
        self.offer_ended_episodes()
        return self.lacks_overlap

    cdef inline Py_ssize_t store(self, Steps steps, Py_ssize_t start, Py_ssize_t stop, Placement* placements,
                                 int64_t* references, bint is_offered) except -1:
        try:
            self.stage(steps, start, stop, placements, references)
        except BaseException:
            self.roll_back(steps.count, placements)
            raise
        self.commit(steps, start, stop, placements, references, is_offered)
        return stop - start

    cdef int place(self, Steps steps, targets, source, Placement* placements) except -1:
        """Check each step and find its writer. Work left from earlier adds is done here, where it may fail."""
        cdef list numbers = targets if type(targets) is list else None
        cdef Stream stream = self.stream(targets) if numbers is None else None
        cdef void* writer = NULL
        cdef void* log
        cdef Py_ssize_t i, key, number
        if steps.layout is not self.layout or (numbers is not None and (len(numbers) != steps.count or source)):
            raise ValueError("the steps do not match this core")
        for i in range(steps.count):
            placements[i].stream = NULL
            if numbers is not None:
                number = numbers[i]
                if number < 0:
                    continue
                stream = self.stream(number)
            if not isfinite(steps.reward(i)):
                raise ValueError(f"reward must be finite as float32, got {steps.reward(i)} at position {i}")
            if source is None or writer == NULL:
                writer = stream.env_writer(<int>i) if source is None else stream.writer_of(source)
                if source is None and (<Writer>writer).open_step < 0:
                    for other in <list>self.writers_by_env[i]:
                        if <void*>other != writer:
                            (<Writer>other).park_if_idle()
                for key in range(self.layout.n_keys):
                    log = stream.log_at((<Writer>writer).number, key)
                    if (<FrameLog>log).is_parked:
                        (<FrameLog>log).wake()
                    (<FrameLog>log).seal()
            stream.incoming = 0  # a fork in the middle of an add leaves its count
            placements[i] = Placement(
                stream=<void*>stream, writer=writer, number=(<Writer>writer).number, follows=True,
                priority=-1 if steps.errors is None else self.rules.priority_of(steps.error(i)),
            )
        return 0

    cdef int stage(self, Steps steps, Py_ssize_t start, Py_ssize_t stop, Placement* placements,
                   int64_t* references) except -1:
        """Take all the memory that the steps need, and copy their frames into it."""
        cdef Py_ssize_t i, key, nbytes, n_keys = self.layout.n_keys
        cdef const uint8_t* obs
        cdef const uint8_t* next_obs
        cdef void* log
        cdef bint has_obs
        for i in range(start, stop):
            if placements[i].stream != NULL:
                (<Stream>placements[i].stream).incoming += 1
                (<Stream>placements[i].stream).reserve((<Stream>placements[i].stream).incoming)
        # From here on no other thread runs, so a forked child never inherits staged frames.
        for key in range(n_keys):
            obs = (<View>steps.obs[key]).data
            next_obs = (<View>steps.next_obs[key]).data
            nbytes = (<Stacking>self.stackings[key]).nbytes
            for i in range(start - LOOKAHEAD // 2, stop):
                if (log := log_ahead(placements, i + LOOKAHEAD, stop, key)) != NULL:
                    prefetch_log(log)
                if (log := log_ahead(placements, i + LOOKAHEAD // 2, stop, key)) != NULL:
                    (<FrameLog>log).prefetch_end()
                if i < start or placements[i].stream == NULL:
                    continue
                log = log_of(placements + i, key)
                has_obs = (<FrameLog>log).ends_with(obs + i * nbytes)
                placements[i].follows &= has_obs
                references[i * n_keys + key] = (<FrameLog>log).stage(obs + i * nbytes, next_obs + i * nbytes, has_obs)
        return 0

    cdef void roll_back(self, Py_ssize_t count, Placement* placements) noexcept:
        cdef Py_ssize_t i, key
        for i in range(count):
            if placements[i].stream != NULL:
                (<Stream>placements[i].stream).incoming = 0
                for key in range(self.layout.n_keys):
                    (<FrameLog>log_of(placements + i, key)).roll_back()

    cdef void commit(self, Steps steps, Py_ssize_t start, Py_ssize_t stop, Placement* placements,
                     const int64_t* references, bint is_offered) noexcept:
        """Allocates nothing and runs no Python code, so neither an error nor Ctrl-C can split it."""
        cdef Py_ssize_t i, key, n_keys = self.layout.n_keys
        cdef Placement* placement
        cdef void* log
        cdef uint8_t ending
        cdef Ring ring
        cdef list columns = steps.columns
        for i in range(start, stop):
            if (log := log_ahead(placements, i + LOOKAHEAD, stop, 0)) != NULL:
                prefetch_log(log)
                prefetch(placements[i + LOOKAHEAD].writer)
            placement = placements + i
            if placement.stream == NULL:
                continue
            ending = min(steps.endings.data[i], <uint8_t>CUT)
            if (<Stream>placement.stream).incoming:
                (<Stream>placement.stream).make_room()
            if not placement.follows:
                (<Writer>placement.writer).ring.mark_end((<Writer>placement.writer).open_step)
            (<Stream>placement.stream).append(
                <Writer>placement.writer, placement.follows, steps.reward(i), ending,
                (<Stream>placement.stream).priority_for_new if placement.priority < 0 else placement.priority,
                references + i * n_keys, columns, i,
            )
            if ending != GOES_ON and is_offered:
                ring = (<Stream>placement.stream).ring
                ring.mark_end(ring.oldest + ring.count - 1)
            for key in range(n_keys):
                log = log_of(placement, key)
                (<FrameLog>log).commit()
                if ending == GOES_ON and (<FrameLog>log).depth > 1:  # VecNormalize distorts an episode's last stack
                    self.count_overlap((<FrameLog>log).stacking, references[i * n_keys + key])
            if ending != GOES_ON and (<Writer>placement.writer).source >= 0:
                for writer in <list>self.writers_by_env[i]:  # an env has one episode, wherever its steps went
                    (<Writer>writer).end_episode()

    cdef inline void count_overlap(self, Stacking stacking, int64_t reference) noexcept:
        if is_apart(reference):
            stacking.misses += 1
            self.lacks_overlap |= stacking.misses > stacking.overlaps + 2
        else:
            stacking.overlaps += 1

    def seal(self, Py_ssize_t stream, int source):
        """Compress and write out now what the next add from this source would."""
        cdef FrameLog log
        for log in self.stream(stream).writer(source).logs:
            log.seal()

    def end_episodes(self, source=None, bint offers=True):
        """Without `offers`, the keepers get these episodes after the next add."""
        cdef Stream stream
        cdef Writer writer
        for stream in self.streams:
            if source is None:
                for writer in stream.writers:
                    writer.end_episode()
            elif source in stream.writer_by_source:
                stream.writer(source).end_episode()
        if offers:
            self.offer_ended_episodes()

    cdef inline int offer_ended_episodes(self) except -1:
        """If a score's function or a signal handler adds steps meanwhile, their episodes wait for their turn."""
        cdef int64_t slot, first
        cdef Stream source
        if not self.keepers or self.is_offering:
            return 0
        self.is_offering = True
        try:
            for number in range(len(self.streams)):  # not over the list, which would keep replaced streams alive
                source = self.streams[number]
                while (slot := source.ring.take_new_end()) >= 0:
                    first = source.ring.oldest + source.ring.older_than(source.ring.first_step(slot))
                    for keeper in self.keepers:
                        try:
                            self.offer(keeper, self, source, first, (<Keeper>keeper).infos_of(source))
                        except Exception as error:
                            self.steps_until_review = 0
                            (<Keeper>keeper).pass_over(error)
        finally:
            self.is_offering = False
        return 0

    def offer_from(self, Core holder not None, infos):
        """Offer the episode that another core holds in its first stream. `infos` has its steps' by their indices."""
        cdef Stream source = holder.stream(0)
        if holder.layout is not self.layout:
            raise ValueError("the episode does not match this core")
        if not source.ring.count:
            return
        for keeper in self.keepers:
            try:
                self.offer(keeper, holder, source, source.ring.oldest, infos)
            except Exception as error:
                (<Keeper>keeper).pass_over(error)

    cdef int offer(self, Keeper keeper, Core holder, Stream source, int64_t first, infos) except -1:
        """`source` is a stream of `holder`, and `infos` are its own."""
        cdef Stream stream = self.stream(keeper.number)
        cdef int64_t length = 0, slot = source.ring.slot_of(first) if first >= source.ring.oldest else -1
        cdef double score = 0
        while slot >= 0:
            length += 1
            score += source.ring.row(slot).reward
            slot = source.ring.next_step(slot)
        if length > stream.ring.capacity:
            raise ValueError(f"it is longer than the stream's size, {stream.ring.capacity:,}")
        if keeper.generator != NULL:
            score = random_fraction(keeper.generator)
        elif keeper.score_of is not None and length:
            start = source.first_index + first - source.ring.oldest
            score = keeper.score_of(*holder.next_episode(source.number, start, INT64_MAX, {}))
        if isnan(score):
            raise ValueError("its score is NaN")
        if first >= source.ring.oldest:  # steps that a function has added may have evicted it
            successor = keeper.offer(stream, source, first, length, score, infos)
            if successor is not stream:  # a new list, since batches that were drawn keep their streams alive by the old
                self.streams = [successor if one is stream else one for one in self.streams]
        return 0

    # Choosing

    def draw(self, Py_ssize_t count, Py_ssize_t stream, bint uniform, double beta, Py_ssize_t length=1,
             int64_t newest=0):
        """`count` transitions from one stream, or from all if it is -1, that end `length` steps each."""
        if not 0 < count < 2**31 or newest < 0:
            raise ValueError(f"cannot draw {count} transitions")
        if newest and not uniform and self.rules.prioritization == RANK:
            raise ValueError(
                "newest cannot go with prioritization='rank', whose ranks are those in the whole stream: "
                "use another prioritization, or pass uniform=True"
            )
        cdef Transitions transitions = new_transitions(self.streams, self.layout, count, (count,))
        cdef Draw draw = Draw.__new__(Draw)
        draw.streams = self.streams if stream < 0 else [self.stream(stream)]
        draw.rules = self.rules
        draw.generator = self.generator
        draw.count = count
        draw.uniform = uniform
        draw.length = length
        draw.newest = newest
        draw.slots = scratch(count * sizeof(int64_t))
        draw.probabilities = scratch(count * sizeof(double))
        cdef list narrowed = self.streams if newest and not uniform else []
        try:
            for one in narrowed:
                draw.narrow(one)
            while not draw.fill(transitions.choices):
                pass
            transitions.prefetch_rows()
            draw.weigh(transitions.choices, beta, self.streams)
        finally:
            for one in narrowed:
                (<Stream>one).selector.widen()
        draw.shuffle(transitions.choices)
        transitions.tally()
        if not uniform and not newest:  # among a few, some are meant to keep most draws
            self.outliers.watch(transitions, self.rules)
        return transitions

    def choose_goals(self, Transitions drawn not None, Strategy strategy, double share):
        """(which rows get a new goal; for each of those, a step of its episode)"""
        if not 0 <= share <= 1 or len(drawn.shape) != 1:
            raise ValueError("goals need a share of a batch of single steps")
        return choose_goals(drawn, strategy, share, self.generator)

    cdef inline bint find(self, int64_t index, Choice* choice) except -1:
        """False if the transition has been evicted."""
        cdef int64_t number = index >> COUNTER_BITS, counter = index & ((<int64_t>1 << COUNTER_BITS) - 1)
        cdef Ring ring = (<Stream>self.streams[number]).ring if 0 <= number < len(self.streams) else None
        if ring is None or counter >= ring.oldest + ring.count:
            raise UnknownIndexError(f"indices must come from this buffer, which never issued {index}")
        choice.stream = <void*>self.streams[number]
        choice.slot = ring.slot_of(counter)
        choice.weight = 1
        return counter >= ring.oldest

    cdef Transitions look_up(self, indices, bint may_be_missing):
        """Those that are gone, and -1, are missing or else an error."""
        cdef Py_ssize_t i, count = len(indices)
        cdef View view = exactly(indices, INT64, count * sizeof(int64_t))
        cdef Transitions found = new_transitions(self.streams, self.layout, count, (count,))
        cdef int64_t index
        for i in range(count):
            memcpy(&index, view.data + i * sizeof(int64_t), sizeof(int64_t))  # may be unaligned
            if not (may_be_missing and index == -1) and self.find(index, found.choices + i):
                prefetch(row_of(found.choices + i))
            elif may_be_missing:
                found.choices[i].stream = NULL
            else:
                raise IndexError(f"the transition with index {index} is no longer in the buffer")
        return found

    def locate(self, indices):
        return self.look_up(indices, False)

    def neighbours(self, indices, int64_t offset):
        cdef Transitions found = self.look_up(indices, True)
        cdef View out = blank(found.count, INT64)
        cdef Py_ssize_t i
        cdef int64_t slot
        for i in range(found.count):
            slot = -1
            if found.choices[i].stream != NULL:
                slot = (<Stream>found.choices[i].stream).neighbour(found.choices[i].slot, offset)
            (<int64_t*>out.data)[i] = -1 if slot < 0 else (<Stream>found.choices[i].stream).index_of(slot)
        return out.array

    def probabilities(self, indices, Py_ssize_t only_stream=-1):
        """Of being a row of a draw from one stream, or from all if that is -1."""
        cdef Transitions found = self.look_up(indices, True)
        cdef double[::1] out = np.zeros(found.count)
        cdef Draw draw = Draw.__new__(Draw)
        cdef double total = 0
        cdef Py_ssize_t i, n_giving = 0
        cdef Stream stream
        draw.rules = self.rules
        for stream in self.streams:
            if draw.split(stream):
                total += stream.share
                n_giving += 1
            if self.rules.prioritization == RANK:
                stream.selector.refresh_ranks()
        for i in range(found.count):
            if found.choices[i].stream != NULL:
                stream = <Stream>found.choices[i].stream
                out[i] = draw.probability_within(stream, found.choices[i].slot)
                if only_stream < 0:
                    out[i] *= stream.share / total if total > 0 else 1.0 / n_giving
                elif stream.number != only_stream:
                    out[i] = 0
        return np.asarray(out)

    def next_episode(self, Py_ssize_t number, int64_t start, int64_t past, dict given not None):
        """(its steps, its `Ending`) of the first episode that begins from index `start` up to `past`, or None.

        `given` has each source's last step so far, and is kept up to date. Without it, the rest of an episode
        whose start has been evicted since would look like a new one.
        """
        cdef Stream stream = self.stream(number)
        cdef Ring ring = stream.ring
        cdef Writer writer
        cdef int64_t base = <int64_t>number << COUNTER_BITS, counter, first, slot, count = 0, i
        past = min(past - base, ring.oldest + ring.count)
        for counter in range(max(start - base, ring.oldest), past):
            first = ring.slot_of(counter)
            if ring.previous_step(first) < 0:
                writer = stream.writers[ring.row(first).writer]
                if counter > given.get(writer.source, -1):
                    break
        else:
            return None
        slot = first
        while slot >= 0 and ring.oldest + ring.older_than(slot) < past:
            slot = ring.next_step(slot)
            count += 1
        cdef Transitions steps = new_transitions(self.streams, self.layout, count, (count,))
        for i in range(count):
            slot = first if i == 0 else ring.next_step(slot)
            steps.choices[i] = Choice(stream=<void*>stream, slot=slot, weight=1)
        given[writer.source] = counter = ring.oldest + ring.older_than(slot)
        cdef Row* last = ring.row(slot)
        if last.ending == GOES_ON and not last.ahead and writer.open_step != counter:  # the observations jumped
            return steps, CUT
        return steps, last.ending

    # Priorities

    def update(self, indices, errors):
        """Set all priorities or none. Returns False, untried, unless both are plain columns of numbers."""
        cdef View index_view = column_view(indices, INT64)
        cdef View error_view = column_view(errors, FLOAT32) or column_view(errors, FLOAT64)
        if index_view is None or error_view is None:
            return False
        cdef bint is_single = error_view.buffer.itemsize == sizeof(float)
        cdef Py_ssize_t i, count = index_view.buffer.shape[0]
        if error_view.buffer.shape[0] != count:
            raise ValueError(f"errors must have one value per index: got {len(errors)} errors for {count} indices")
        cdef Scratch found = scratch(count * sizeof(Choice))
        cdef Choice* choices = <Choice*>found.data
        cdef Py_ssize_t held = 0
        cdef double error, priority
        for i in range(count):
            error = (<float*>error_view.data)[i] if is_single else (<double*>error_view.data)[i]
            priority = self.rules.priority_of(error)
            if self.find((<int64_t*>index_view.data)[i], choices + held):
                choices[held].weight = priority
                (<Stream>choices[held].stream).selector.prefetch_update(choices[held].slot, priority)
                held += 1
        if self.rules.prioritization == RANK:
            for i in range(held):
                (<Stream>choices[i].stream).selector.prefetch_rank(choices[i].slot, choices[i].weight)
        for i in range(held):
            (<Stream>choices[i].stream).selector.update(choices[i].slot, choices[i].weight)
        return True

    @property
    def largest_priority(self):
        return max([(<Stream>stream).selector.priorities.root() for stream in self.streams])

    def set_alpha(self, double alpha):
        cdef Stream stream
        cdef Group group
        self.rules.set_alpha(alpha, self.largest_priority)
        for stream in self.streams:
            if self.rules.prioritization == RANK:
                stream.selector.expire_ranks()
            else:
                for group in stream.selector.groups():
                    stream.selector.reweigh(group)

    def survey(self, Py_ssize_t most):
        """(priorities, probabilities of being drawn) of up to `most` evenly spread transitions."""
        cdef int64_t count = self.count, passed = 0, slot
        cdef Py_ssize_t i = 0, taken = max(min(most, count), 0)
        cdef double[:, ::1] found = np.empty((2, taken))
        cdef Draw draw = Draw.__new__(Draw)
        cdef Stream stream
        draw.rules = self.rules
        for stream in self.streams:
            draw.split(stream)
            while i < taken and i * count // taken < passed + stream.ring.count:
                slot = i * count // taken - passed
                found[0, i] = stream.selector.priorities.get(slot)
                found[1, i] = stream.share * draw.probability_within(stream, slot)
                i += 1
            passed += stream.ring.count
        return np.asarray(found)


class UnknownIndexError(ValueError, IndexError):
    """An index that this buffer never issued."""


cdef View column_view(array, dtype):
    """None unless `array` has this dtype and is (n,) or (n, 1), contiguous and aligned."""
    if type(array) is not ndarray or not is_dtype(array.dtype, dtype):
        return None
    cdef View view = view_of(array)
    if not (view.buffer.ndim == 1 or (view.buffer.ndim == 2 and view.buffer.shape[1] == 1)):
        return None
    return view if view.is_contiguous() and <size_t>view.data % view.buffer.itemsize == 0 else None
