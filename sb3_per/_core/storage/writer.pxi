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

    cdef inline void end_episode(self) noexcept:
        if self.open_step >= self.ring.oldest:
            self.ring.row(self.ring.slot_of(self.open_step)).ending = CUT
            self.ring.mark_end(self.open_step)
        self.open_step = -1

    cdef int64_t reach(self) noexcept:
        """How many transitions the ring holds from the start of this writer's open episode on."""
        if self.open_step < self.ring.oldest:
            return 0
        return self.ring.count - self.ring.older_than(self.ring.first_step(self.ring.slot_of(self.open_step)))

    cdef int park_if_idle(self) except -1:
        cdef FrameLog log
        if self.open_step < 0:
            for log in self.logs:
                log.park()
        return 0
