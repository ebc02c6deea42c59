# Chosen transitions, the windows around them, and the arrays they are read into.
# Needs: arrays, storage/, stream, shifter, stacks.

cdef struct Choice:
    void* stream  # NULL for a step that is missing from a sequence
    int64_t slot
    double weight


cdef inline Row* row_of(Choice* choice) noexcept:
    return (<Stream>choice.stream).ring.row(choice.slot)


cdef inline Stack stack_of(Choice* choice, Py_ssize_t key, bint following, uint8_t* out) noexcept:
    if choice.stream == NULL:
        return Stack(log=NULL, position=0, out=out, axis=0)
    cdef Row* row = row_of(choice)
    cdef void* log = (<Stream>choice.stream).log_at(row.writer, key)
    cdef int64_t reference = references_in(row)[key]
    return Stack(log=log, position=(<FrameLog>log).start_of(reference, following), out=out, axis=axis_of(reference))


@cython.final
@cython.freelist(4)
cdef class Transitions:
    """Valid until the next add. Each method returns new arrays that start with the axes in `shape`."""

    cdef Choice* choices
    cdef Py_ssize_t count
    cdef tuple shape
    cdef Layout layout
    cdef list owners  # keeps the streams alive
    cdef readonly double mean_age, rewarded_share  # of a drawn batch, when it was drawn

    def __dealloc__(self):
        free(self.choices)

    def __len__(self):
        return self.count

    cdef Transitions sibling(self, Py_ssize_t count, tuple shape):
        return new_transitions(self.owners, self.layout, count, shape)

    cdef inline View blank_column(self):
        return blank(self.shape + (1,), FLOAT32)

    cdef void prefetch_rows(self) noexcept:
        cdef Py_ssize_t i
        for i in range(self.count):
            prefetch_start(<uint8_t*>row_of(&self.choices[i]), self.layout.row_bytes)

    cdef void tally(self) noexcept:
        cdef int64_t ages = 0, rewarded = 0
        cdef Py_ssize_t i
        cdef Stream stream
        for i in range(self.count):
            stream = <Stream>self.choices[i].stream
            ages += stream.ring.count - 1 - stream.ring.older_than(self.choices[i].slot)
            rewarded += stream.rules.is_rewarded(row_of(&self.choices[i]).reward)
        self.mean_age = <double>ages / self.count
        self.rewarded_share = <double>rewarded / self.count

    # Windows

    def windows(self, Py_ssize_t n_steps, double gamma, normalize):
        """(last steps, returns, discounts) over up to `n_steps`. `normalize` maps an array of rewards."""
        cdef Transitions ends = self.sibling(self.count, self.shape)
        self.prefetch_windows(n_steps)
        cdef View returns = self.blank_column(), discounts = self.blank_column()
        cdef const float[::1] normalized = None
        cdef Py_ssize_t i, taken, seen = 0
        cdef int64_t slot
        cdef double total, discount
        cdef Ring ring
        if normalize is not None:
            rewards = self.rewards_ahead(n_steps)
            normalized = np.ascontiguousarray(normalize(rewards), FLOAT32).reshape(len(rewards))
        for i in range(self.count):
            ring = (<Stream>self.choices[i].stream).ring
            ends.choices[i] = self.choices[i]
            slot = self.choices[i].slot
            total = 0
            discount = 1
            taken = 0
            while slot >= 0 and taken < n_steps:
                if normalize is None:
                    total += discount * ring.row(slot).reward
                elif seen < normalized.shape[0]:
                    total += discount * normalized[seen]
                discount *= gamma
                seen += 1
                taken += 1
                ends.choices[i].slot = slot
                slot = ring.next_step(slot)
            (<float*>returns.data)[i] = total
            (<float*>discounts.data)[i] = discount
        return ends, returns.array, discounts.array

    cdef void prefetch_windows(self, Py_ssize_t n_steps) noexcept:
        """An episode's steps are mostly evenly spaced, by the number of envs."""
        cdef Py_ssize_t i, _
        cdef int64_t slot, spacing
        cdef Ring ring
        for i in range(self.count):
            ring = (<Stream>self.choices[i].stream).ring
            slot = self.choices[i].slot
            spacing = ring.row(slot).ahead
            for _ in range(min(n_steps, 8) - 1):
                slot = min(ring.moved(slot, spacing), ring.count - 1)
                prefetch_start(<uint8_t*>ring.row(slot), sizeof(Row) + sizeof(int64_t))

    cdef object rewards_ahead(self, Py_ssize_t n_steps):
        """The rewards of all windows, one after the other, as a column."""
        cdef float[:, ::1] rewards = np.empty((self.count * n_steps, 1), FLOAT32)
        cdef Py_ssize_t i, _, seen = 0
        cdef int64_t slot
        cdef Ring ring
        for i in range(self.count):
            ring = (<Stream>self.choices[i].stream).ring
            slot = self.choices[i].slot
            for _ in range(n_steps):
                rewards[seen, 0] = ring.row(slot).reward
                seen += 1
                slot = ring.next_step(slot)
                if slot < 0:
                    break
        return np.asarray(rewards)[:seen]

    def unfold(self, Py_ssize_t n_steps):
        """(the steps of all windows, one window after the other; the number of the window that each is in)"""
        cdef Transitions steps = self.sibling(self.count * n_steps, ())
        cdef View windows = blank(self.count * n_steps, INT64)
        cdef Py_ssize_t i, _, seen = 0
        cdef Choice choice
        self.prefetch_windows(n_steps)
        for i in range(self.count):
            choice = self.choices[i]
            for _ in range(n_steps):
                steps.choices[seen] = choice
                (<int64_t*>windows.data)[seen] = i
                seen += 1
                choice.slot = (<Stream>choice.stream).ring.next_step(choice.slot)
                if choice.slot < 0:
                    break
        steps.count = seen
        steps.shape = (seen,)
        return steps, windows.array[:seen]

    def fold(self, const int64_t[::1] windows, const float[:, ::1] rewards, const float[:, ::1] dones, double gamma):
        """(last steps, returns, dones, discounts) of unfolded windows, each stopping at its first done."""
        if not self.count or not (
            windows.shape[0] == rewards.shape[0] == dones.shape[0] == self.count and rewards.shape[1] and dones.shape[1]
        ):
            raise ValueError("every step needs a window, a reward and a done")
        cdef Py_ssize_t i, at = -1, count = 1
        for i in range(1, self.count):
            count += windows[i] != windows[i - 1]
        cdef Transitions ends = self.sibling(count, (count,))
        cdef View returns = ends.blank_column(), last_dones = ends.blank_column(), discounts = ends.blank_column()
        cdef double total = 0, discount = 1
        for i in range(self.count):
            if i == 0 or windows[i] != windows[i - 1]:
                at = at + 1
                total = 0
                discount = 1
            elif (<float*>last_dones.data)[at]:
                continue
            total += discount * rewards[i, 0]
            discount *= gamma
            ends.choices[at] = self.choices[i]
            (<float*>last_dones.data)[at] = dones[i, 0]
            (<float*>returns.data)[at] = total
            (<float*>discounts.data)[at] = discount
        return ends, returns.array, last_dones.array, discounts.array

    def take(self, const int64_t[::1] positions):
        cdef Py_ssize_t i
        cdef Transitions taken = self.sibling(positions.shape[0], (positions.shape[0],))
        for i in range(taken.count):
            if not 0 <= positions[i] < self.count:
                raise IndexError(positions[i])
            taken.choices[i] = self.choices[positions[i]]
        return taken

    def histories(self, Py_ssize_t length, bint pads_end):
        """(steps, mask): for each choice, the `length` steps of its episode that end with it."""
        cdef View mask = blank((self.count, length), BOOL)
        cdef Transitions steps = self.sibling(self.count * length, (self.count, length))
        cdef Py_ssize_t i, at, row, missing
        cdef Choice choice
        for i in range(self.count):
            choice = self.choices[i]
            for at in range((i + 1) * length - 1, i * length - 1, -1):
                steps.choices[at] = choice
                mask.data[at] = choice.stream != NULL
                if choice.stream != NULL:
                    choice.slot = (<Stream>choice.stream).ring.previous_step(choice.slot)
                    if choice.slot < 0:
                        choice.stream = NULL
            row = i * length
            missing = 0
            while pads_end and not mask.data[row + missing]:
                missing += 1
            if missing:  # the steps move to the front, and the padding to the end
                for at in range(row, row + length):
                    mask.data[at] = at + missing < row + length
                    steps.choices[at] = steps.choices[at + missing] if mask.data[at] else choice
        return steps, mask.array

    # Fields

    def observations(self, Transitions ends not None, dict shifters=None):
        """(the obs of these steps, the next_obs of `ends`, which lie in the same episodes).

        `shifters` has one for each key to shift. Each observation moves by itself, but a sequence as a whole.
        """
        if ends.count != self.count:
            raise ValueError("every step needs an end")
        if self.layout.keys is None:
            return self.read_key(0, ends, shifters.get(None) if shifters else None)
        obs = {}
        next_obs = {}
        for key, name in enumerate(self.layout.keys):
            obs[name], next_obs[name] = self.read_key(key, ends, shifters.get(name) if shifters else None)
        return obs, next_obs

    def observation(self, Py_ssize_t key, bint following):
        """One key of obs, or of next_obs."""
        return self.read_each(key, self.shape, self.count, 0 if following else self.count, NULL)

    def states(self, Py_ssize_t key, const uint8_t[::1] are_following not None):
        """One key of each step's obs, or of its next_obs where the flag is set."""
        if not 0 < are_following.shape[0] == self.count:
            raise ValueError("every step needs a flag")
        return self.read_each(key, self.shape, self.count, self.count, &are_following[0])

    def trail(self, Py_ssize_t key):
        """One key of the obs of consecutive steps, and then of the last one's next_obs."""
        if not self.count:
            raise IndexError("there are no steps")
        return self.read_each(key, (self.count + 1,), self.count + 1, self.count, NULL)

    cdef object read_each(
        self, Py_ssize_t key, tuple shape, Py_ssize_t count, Py_ssize_t first_following, const uint8_t* are_following
    ):
        if not 0 <= key < self.layout.n_keys:
            raise IndexError(key)
        cdef Field field = self.layout.observations[key]
        cdef View out = blank(shape + field.shape, field.dtype)
        cdef Scratch listed = scratch(count * sizeof(Stack))
        cdef Py_ssize_t i
        cdef bint following
        for i in range(count):
            following = i >= first_following or (are_following != NULL and are_following[i] != 0)
            (<Stack*>listed.data)[i] = stack_of(
                &self.choices[min(i, self.count - 1)], key, following, out.data + i * field.nbytes
            )
        read_stacks(<Stack*>listed.data, count, (<Stream>self.owners[0]).stackings[key])
        return out.array

    cdef tuple read_key(self, Py_ssize_t key, Transitions ends, Shifter shifter):
        cdef Field field = self.layout.observations[key]
        if shifter is not None and shifter.nbytes != field.nbytes:
            raise ValueError("the shifter is for other images")
        cdef tuple shape = self.shape + field.shape
        cdef View obs = blank(shape, field.dtype), next_obs = blank(shape, field.dtype)
        cdef Scratch listed = scratch(2 * self.count * sizeof(Stack))
        cdef Stack* stacks = <Stack*>listed.data
        cdef Py_ssize_t i
        for i in range(self.count):
            stacks[2 * i] = stack_of(&self.choices[i], key, False, obs.data + i * field.nbytes)
            stacks[2 * i + 1] = stack_of(&ends.choices[i], key, True, next_obs.data + i * field.nbytes)
        read_stacks(stacks, 2 * self.count, (<Stream>self.owners[0]).stackings[key], shifter,
                    2 * self.shape[1] if len(self.shape) == 2 else 1)
        return obs.array, next_obs.array

    def column(self, Py_ssize_t number):
        if not 0 <= number < len(self.layout.columns):
            raise IndexError(number)
        cdef Field field = self.layout.columns[number]
        cdef View out = blank(self.shape + field.shape, field.dtype)
        cdef Py_ssize_t i, nbytes = field.nbytes, offset = self.layout.offsets[number]
        for i in range(self.count):
            if self.choices[i].stream == NULL:
                memset(out.data + i * nbytes, 0, nbytes)
            else:
                memcpy(out.data + i * nbytes, <uint8_t*>row_of(&self.choices[i]) + offset, nbytes)
        return out.array

    def rewards(self):
        cdef View out = self.blank_column()
        cdef Py_ssize_t i
        for i in range(self.count):
            (<float*>out.data)[i] = 0 if self.choices[i].stream == NULL else row_of(&self.choices[i]).reward
        return out.array

    def dones(self):
        cdef View out = self.blank_column()
        cdef Py_ssize_t i
        for i in range(self.count):
            (<float*>out.data)[i] = self.choices[i].stream != NULL and row_of(&self.choices[i]).ending == TERMINATED
        return out.array

    # The rest is for drawn or looked-up transitions, of which none is missing.

    def identities(self):
        """(weights, indices, streams)"""
        cdef View weights = self.blank_column(), indices = blank(self.count, INT64), streams = blank(self.count, INT64)
        cdef Py_ssize_t i
        for i in range(self.count):
            (<float*>weights.data)[i] = self.choices[i].weight
            (<int64_t*>indices.data)[i] = (<Stream>self.choices[i].stream).index_of(self.choices[i].slot)
            (<int64_t*>streams.data)[i] = (<Stream>self.choices[i].stream).number
        return weights.array, indices.array, streams.array

    def priorities(self):
        cdef View out = blank(self.count, FLOAT64)
        cdef Py_ssize_t i
        for i in range(self.count):
            (<double*>out.data)[i] = (<Stream>self.choices[i].stream).selector.priorities.get(self.choices[i].slot)
        return out.array

    def episodes(self):
        """(each step's source, whether it follows that source's previous step, its `Ending`)"""
        cdef View sources = blank(self.count, INT32), follows = blank(self.count, UINT8)
        cdef View endings = blank(self.count, UINT8)
        cdef Py_ssize_t i
        cdef Stream stream
        for i in range(self.count):
            stream = <Stream>self.choices[i].stream
            (<int32_t*>sources.data)[i] = (<Writer>stream.writers[row_of(&self.choices[i]).writer]).source
            follows.data[i] = stream.ring.previous_step(self.choices[i].slot) >= 0
            endings.data[i] = row_of(&self.choices[i]).ending
        return sources.array, follows.array, endings.array

    def edit(self, const float[::1] rewards, dict columns not None):
        """Replace all values or none. `columns` has arrays by number; `rewards` may be None."""
        cdef Py_ssize_t i, number, nbytes
        cdef View view
        views = {}
        for number, array in columns.items():
            if not 0 <= number < len(self.layout.columns):
                raise IndexError(number)
            views[number] = (<Field>self.layout.columns[number]).take(array, self.count, "a column")
        if rewards is not None:
            if rewards.shape[0] != self.count or not np.isfinite(rewards).all():
                raise ValueError("rewards must be finite as float32, and one for each transition")
            for i in range(self.count):
                (<Stream>self.choices[i].stream).set_reward(self.choices[i].slot, rewards[i])
        for number, view in views.items():
            nbytes = (<Field>self.layout.columns[number]).nbytes
            for i in range(self.count):
                memcpy(<uint8_t*>row_of(&self.choices[i]) + self.layout.offsets[number], view.data + i * nbytes, nbytes)

    def end_episodes(self, Ending ending):
        """End an episode at each of these steps, or change how it ends there."""
        cdef Py_ssize_t i
        if not TERMINATED <= ending <= CUT:
            raise ValueError(f"an episode cannot end with {ending}")
        for i in range(self.count):
            (<Stream>self.choices[i].stream).end_at(self.choices[i].slot, <uint8_t>ending)

    def saved_references(self):
        cdef int64_t[:, ::1] references = np.empty((self.count, self.layout.n_keys), INT64)
        cdef Py_ssize_t i, key
        cdef Row* row
        cdef void* log
        for i in range(self.count):
            row = row_of(&self.choices[i])
            for key in range(self.layout.n_keys):
                log = (<Stream>self.choices[i].stream).log_at(row.writer, key)
                references[i, key] = (<FrameLog>log).saved_reference(references_in(row)[key])
        return np.asarray(references)


cdef Transitions new_transitions(list owners, Layout layout, Py_ssize_t count, tuple shape):
    cdef Transitions transitions = Transitions.__new__(Transitions)
    transitions.choices = <Choice*>allocate(count * sizeof(Choice))
    transitions.owners = owners
    transitions.layout = layout
    transitions.count = count
    transitions.shape = shape
    return transitions
