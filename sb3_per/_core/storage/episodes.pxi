# An episode's extent, and its k-th step, in constant time.
# Needs: arrays, pages, ring.

cdef struct EpisodeSteps:
    int32_t* slots  # step number n of the episode is in slots[n - origin]
    int64_t origin, room
    int64_t first, past  # the steps that are held


cdef struct Member:
    EpisodeSteps* episode  # NULL if the slot is not indexed
    int64_t number


cdef int make_room_in(EpisodeSteps* episode) except -1:
    cdef int64_t count = episode.past - episode.first
    cdef int32_t* slots
    if episode.past - episode.origin == episode.room:
        slots = <int32_t*>allocate((count + count // 2 + 6) * sizeof(int32_t))
        if count:
            memcpy(slots, episode.slots + (episode.first - episode.origin), count * sizeof(int32_t))
        free(episode.slots)
        episode.slots = slots
        episode.origin = episode.first
        episode.room = count + count // 2 + 6
    return 0


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class EpisodeIndex:
    """Follows a ring's links when asked to, so that neither `add` nor a buffer that never asks pays for it."""

    cdef Ring ring
    cdef Pages members
    cdef int64_t indexed  # the counter up to which it has got
    cdef int64_t episode_bytes

    def __cinit__(self, Ring ring not None):
        self.ring = ring
        self.members = Pages(sizeof(Member), ring.capacity)

    def __dealloc__(self):
        cdef Py_ssize_t slot
        for slot in range(0 if self.members is None else self.members.size):
            self.forget(self.member(slot))

    cdef inline Member* member(self, int64_t slot) noexcept:
        return <Member*>self.members.at(slot)

    cdef void forget(self, Member* member) noexcept:
        """Slots are used again in the order of their age, so this is the oldest step of its episode."""
        cdef EpisodeSteps* episode = member.episode
        member.episode = NULL
        if episode != NULL:
            episode.first += 1
            if episode.first == episode.past:
                self.episode_bytes -= sizeof(EpisodeSteps) + episode.room * sizeof(int32_t)
                free(episode.slots)
                free(episode)

    cdef int catch_up(self) except -1:
        """After a failure it can simply be called again."""
        cdef Ring ring = self.ring
        cdef EpisodeSteps* episode
        cdef int64_t slot, previous, room
        self.members.reserve(ring.count)
        self.indexed = max(self.indexed, ring.oldest)
        while self.indexed < ring.oldest + ring.count:
            slot = ring.slot_of(self.indexed)
            self.forget(self.member(slot))
            previous = ring.previous_step(slot)
            if previous < 0:
                episode = <EpisodeSteps*>allocate(sizeof(EpisodeSteps))
                memset(episode, 0, sizeof(EpisodeSteps))
                self.episode_bytes += sizeof(EpisodeSteps)
            else:
                episode = self.member(previous).episode
            room = episode.room
            make_room_in(episode)
            self.episode_bytes += (episode.room - room) * <int64_t>sizeof(int32_t)
            episode.slots[episode.past - episode.origin] = <int32_t>slot
            self.member(slot)[0] = Member(episode=episode, number=episode.past)
            episode.past += 1
            self.indexed += 1
        return 0

    cdef inline int64_t neighbour(self, int64_t slot, int64_t offset) noexcept:
        """The slot of the step that is `offset` later in this one's episode, or -1. The index must have caught up."""
        cdef Member* member = self.member(slot)
        cdef EpisodeSteps* episode = member.episode
        if not episode.first - member.number <= offset < episode.past - member.number:
            return -1
        return episode.slots[member.number + offset - episode.origin]

    cdef void keep_first(self, int64_t count) noexcept:
        """Call before the ring's method of this name."""
        cdef int64_t slot, n_indexed = max(self.indexed - self.ring.oldest, 0)
        for slot in range(count, n_indexed):
            self.forget(self.member(slot))
        self.indexed = self.ring.oldest + self.ring.count + min(n_indexed, count)

    cdef inline int64_t nbytes(self) noexcept:
        return self.members.nbytes() + self.episode_bytes
