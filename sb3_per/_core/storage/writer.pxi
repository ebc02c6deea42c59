# Who sends steps to a stream.
# Needs: frame_log, ring.

cpdef enum Source:  # an env is its own number, and actor a > 0 is BULK_LOADS - a
    ROLLOUTS = -1
    BULK_LOADS = -2

cdef enum:
    # Together they must fit in Row.writer.
    MOST_ENVS = 55_000
    MOST_ACTORS = 10_000


@cython.final
cdef class Writer:
    """Whatever sends consecutive steps: an env, an actor of `add_rollout`, or `add_from`."""

    cdef int source
    cdef uint16_t number
    cdef Ring ring
    cdef readonly list logs  # one per observation key
    cdef readonly int64_t open_step  # counter of its newest step if that did not end the episode, else -1
    cdef int64_t newest_slot  # while a checkpoint is being read
    # The counters of the open step and of its episode's start when `reach` last looked; -1 if they are not known.
    cdef int64_t known_step, known_start

    cdef inline void end_episode(self) noexcept:
        if self.open_step >= self.ring.oldest:
            self.ring.row(self.ring.slot_of(self.open_step)).ending = CUT
            self.ring.mark_end(self.open_step)
        self.open_step = -1

    cdef int64_t reach(self) noexcept:
        """How many transitions the ring holds from the start of this writer's open episode on."""
        cdef Ring ring = self.ring
        cdef int64_t start = self.open_step
        if start < ring.oldest:
            return 0
        # Going back only to the known step keeps an episode that comes in many pieces linear in its length.
        while start != self.known_step and ring.previous_step(ring.slot_of(start)) >= 0:
            start -= ring.row(ring.slot_of(start)).back
        if start == self.known_step:
            start = max(self.known_start, ring.oldest)
            while ring.row(ring.slot_of(start)).writer != self.number:  # its start has been evicted
                start += 1
        self.known_step = self.open_step
        self.known_start = start
        return ring.oldest + ring.count - start

    cdef int park_if_idle(self) except -1:
        cdef FrameLog log
        if self.open_step < 0:
            for log in self.logs:
                log.park()
        return 0
