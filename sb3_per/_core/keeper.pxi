# Which episodes a keeping stream holds.
# Needs: storage/, selection/, stream, copying.

@cython.final
cdef class Keeper:
    """Its stream holds copies of the top episodes of all that were offered, in the order they came.

    A stream can drop only its oldest steps. So to make room, the keeper copies the best into a new stream, which then
    takes the old one's place. No Python code runs between a change of the stream and that of the scores, so Ctrl-C
    cannot part them.
    """

    cdef readonly Py_ssize_t number  # the stream's
    cdef readonly list scores
    cdef readonly double bar  # the best score that was left out; a lower one would not be among the top
    cdef double lowest  # of `scores`
    cdef object score_of, pass_over, bit_generator
    cdef BitGenerator* generator
    cdef list infos  # of all streams; None if the store keeps none

    def __cinit__(self, Py_ssize_t number, score_of, bit_generator, list infos, pass_over):
        """A score is `score_of(steps, ending)`, or else a random number, or with no generator either the return."""
        self.number, self.score_of, self.infos, self.pass_over = number, score_of, infos, pass_over
        self.scores, self.bar, self.lowest, self.bit_generator = [], -INFINITY, INFINITY, bit_generator
        if bit_generator is not None:
            self.generator = <BitGenerator*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")

    def restore(self, Stream stream not None, list scores not None, double bar):
        if (
            stream.ring.evicted or stream.sources not in ([], [BULK_LOADS])
            or stream.writer(BULK_LOADS).open_step >= 0 or len(scores) != len(first_slots(stream.ring))
            or not all([score >= bar for score in scores])
        ):
            raise ValueError("a keeping stream's scores do not match its episodes")
        self.scores, self.bar, self.lowest = [float(score) for score in scores], bar, min(scores, default=INFINITY)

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
        self.lowest = min(self.lowest, score)
        return stream

    cdef Stream make_room(self, Stream stream, Stream source, int64_t first, Py_ssize_t length, double score,
                          source_infos):
        """It leaves a quarter free, so that on average a step that is taken costs at most three more copies."""
        cdef list slots = first_slots(stream.ring), scores = self.scores + [score], kept = []
        cdef list lengths = [stop - start for start, stop in zip(slots, slots[1:] + [stream.ring.count])] + [length]
        cdef int64_t total = 0, size = stream.ring.capacity
        for place in reversed(sorted(range(len(scores)), key=scores.__getitem__)):  # the newer of equals first
            if total + lengths[place] > (size if 2 * total < size else size - size // 4):
                break
            kept.append(place)
            total += lengths[place]
        bar, lowest, kept = scores[place], scores[kept[len(kept) - 1]], sorted(kept)
        cdef Stream successor = stream.successor()
        infos = None if self.infos is None else type(self.infos_of(stream))()
        try:
            for place in kept:
                if place < len(slots):
                    survivor = stream.ring.oldest + slots[place]
                    copy_episode(stream, survivor, lengths[place], successor, True, self.infos_of(stream), infos)
                elif first >= source.ring.oldest:
                    copy_episode(source, first, length, successor, False, source_infos, infos)
                else:  # a signal handler has added steps
                    frames_are_gone()
        except BaseException:
            successor.release_frames()
            raise
        self.scores, self.bar, self.lowest = [scores[place] for place in kept], bar, lowest
        if infos is not None:
            self.infos[self.number] = infos
        stream.release_frames()
        return successor


cdef list first_slots(Ring ring):
    """Of each episode, in a ring that has evicted nothing."""
    cdef int64_t slot
    return [slot for slot in range(ring.count) if ring.previous_step(slot) < 0]
