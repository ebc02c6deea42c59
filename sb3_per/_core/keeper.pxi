# Which episodes a keeping stream holds.
# Needs: storage/, selection/, stream, copying.

@cython.final
cdef class Keeper:
    """Decides which episodes its stream holds: copies of the top ones of all that were offered, in the order they came.

    A stream cannot drop steps from its middle. So to make room, the keeper copies the best into a new stream, which
    then takes the old one's place. No Python code runs between a change of the stream and that of the scores, so Ctrl-C
    cannot part them.
    """

    cdef readonly Py_ssize_t number  # the stream's
    cdef readonly list scores  # of the episodes held, in their order
    cdef list lengths  # of the same episodes
    cdef readonly double bar  # the best score that was left out; a lower one would not be among the top
    cdef double lowest  # of `scores`
    cdef object score_of, pass_over, bit_generator
    cdef BitGenerator* generator
    cdef list infos  # of all streams; None if the store keeps none

    def __cinit__(self, Py_ssize_t number, score_of, bit_generator, list infos, pass_over):
        """A score is `score_of(steps, ending)`, or else a random number, or with no generator either the return."""
        self.number = number
        self.score_of = score_of
        self.infos = infos
        self.pass_over = pass_over
        self.bit_generator = bit_generator
        self.hold([], [], -INFINITY, INFINITY)
        if bit_generator is not None:
            self.generator = <BitGenerator*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")

    cdef inline void hold(self, list scores, list lengths, double bar, double lowest) noexcept:
        self.scores = scores
        self.lengths = lengths
        self.bar = bar
        self.lowest = lowest

    def restore(self, Stream stream not None, list scores not None, double bar):
        cdef list lengths = episode_lengths(stream.ring)
        if (
            stream.ring.evicted or stream.sources not in ([], [BULK_LOADS])
            or stream.writer(BULK_LOADS).open_step >= 0 or len(scores) != len(lengths)
            or not all([score >= bar for score in scores])
        ):
            raise ValueError("a keeping stream's scores do not match its episodes")
        self.hold([float(score) for score in scores], lengths, bar, min(scores, default=INFINITY))

    cdef inline object infos_of(self, Stream stream):
        return None if self.infos is None else self.infos[stream.number]

    cdef Stream offer(self, Stream stream, Stream source, int64_t first, Py_ssize_t length, double score,
                      source_infos):
        """Consider the episode that begins at the counter `first`. Returns its stream, or a new one in its place."""
        cdef bint fits = stream.ring.count + length <= stream.ring.capacity
        if score < self.bar or (not fits and score < self.lowest):
            self.bar = max(self.bar, score)
            return stream
        if not fits:
            return self.make_room(stream, source, first, length, score, source_infos)
        copy_episode(source, first, length, stream, False, source_infos, self.infos_of(stream))
        self.scores.append(score)
        self.lengths.append(length)
        self.lowest = min(self.lowest, score)
        return stream

    cdef Stream make_room(self, Stream stream, Stream source, int64_t first, Py_ssize_t length, double score,
                          source_infos):
        """Keep the top of the episodes held and the new one. Returns the stream, or a new one in its place."""
        cdef list scores = self.scores + [score]
        cdef list lengths = self.lengths + [length]
        kept, bar = top_episodes(scores, lengths, stream.ring.capacity)
        cdef list kept_scores = [scores[place] for place in kept]
        cdef list kept_lengths = [lengths[place] for place in kept]
        cdef double lowest = min(kept_scores)
        cdef Stream successor = stream
        # A long episode may leave room for only a few short ones. It is not copied each time that those go.
        cdef bint stays_in_place = kept == list(range(len(kept)))
        if stays_in_place:
            check_first_counter(stream.ring.oldest + stream.ring.count)
            infos = self.renumbered_infos(stream, sum(kept_lengths))
            stream.keep_first(kept_lengths)
        else:
            successor, infos = self.copy_to_successor(stream, kept, source, first, length, source_infos)
        self.hold(kept_scores, kept_lengths, bar, lowest)
        if infos is not None:
            self.infos[self.number] = infos
        if stays_in_place:
            stream.cut_frames()  # a failure only leaves frames that nothing refers to
        else:
            stream.release_frames()
        return successor

    cdef object renumbered_infos(self, Stream stream, int64_t count):
        """The infos of the stream's first `count` steps, by the indices that `keep_first` will give those."""
        if self.infos is None:
            return None
        infos = type(self.infos_of(stream))()
        cdef int64_t past = stream.index_of(0) + count
        for index, info in self.infos_of(stream).items():
            if index < past:
                infos[index + stream.ring.count] = info
        return infos

    cdef tuple copy_to_successor(self, Stream stream, list kept, Stream source, int64_t first, Py_ssize_t length,
                                 source_infos):
        """(a successor with copies of the episodes at the places `kept`, its infos). The new one has the last place."""
        cdef list starts = [stream.ring.oldest]
        for held_length in self.lengths:
            starts.append(starts[len(starts) - 1] + held_length)
        cdef Stream successor = stream.successor()
        held_infos = self.infos_of(stream)
        infos = None if held_infos is None else type(held_infos)()
        try:
            for place in kept:
                if place < len(starts) - 1:
                    copy_episode(stream, starts[place], self.lengths[place], successor, True, held_infos, infos)
                elif first >= source.ring.oldest:
                    copy_episode(source, first, length, successor, False, source_infos, infos)
                else:  # a signal handler has added steps
                    frames_are_gone()
        except BaseException:
            successor.release_frames()
            raise
        return successor, infos


cdef tuple top_episodes(list scores, list lengths, int64_t size):
    """(the places of the episodes to keep, ascending; the best score left out), of more than fit in `size` steps.

    A quarter stays free, so that on average a step that is taken costs at most three more copies. That quarter is
    given up only to fill half of the stream.
    """
    cdef list kept = []
    cdef int64_t total = 0, limit
    for place in reversed(sorted(range(len(scores)), key=scores.__getitem__)):  # the newer of equals first
        limit = size if 2 * total < size else size - size // 4
        if total + lengths[place] > limit:
            break
        kept.append(place)
        total += lengths[place]
    return sorted(kept), scores[place]


cdef list episode_lengths(Ring ring):
    """The length of each episode, in a ring that has evicted nothing and has had one writer."""
    cdef int64_t slot
    cdef list starts = [slot for slot in range(ring.count) if ring.previous_step(slot) < 0]
    return [stop - start for start, stop in zip(starts, starts[1:] + [ring.count])]
