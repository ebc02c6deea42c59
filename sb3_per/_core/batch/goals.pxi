# Hindsight: which rows of a batch get a new goal, and from which step.
# Needs: arrays, storage/, selection/, stream, transitions.

cpdef enum Strategy:
    FUTURE
    FINAL
    EPISODE


cdef inline Member* member_of(Choice* choice) noexcept:
    return (<Stream>choice.stream).episodes.member(choice.slot)


cdef tuple choose_goals(Transitions drawn, Strategy strategy, double share, BitGenerator* generator):
    """Each pass starts the next one's loads, so that their cache misses overlap."""
    cdef View is_chosen = blank(drawn.count, BOOL)
    cdef Py_ssize_t i, n_left, place, taken = 0
    # Rounding at random keeps the mean exact, even in a batch of one.
    cdef Py_ssize_t count = min(<Py_ssize_t>(share * drawn.count + random_fraction(generator)), drawn.count)
    cdef Transitions goals = drawn.sibling(count, (count,))
    cdef Scratch room = scratch(count * sizeof(int32_t*))
    cdef int32_t** found = <int32_t**>room.data
    cdef EpisodeSteps* episode
    cdef int64_t first
    for i in range(drawn.count):
        # Of the rows that are left, `count - taken` are still to be chosen.
        n_left = drawn.count - i
        place = min(<Py_ssize_t>(random_fraction(generator) * n_left), n_left - 1)
        is_chosen.data[i] = place < count - taken
        if is_chosen.data[i]:
            goals.choices[taken] = drawn.choices[i]
            (<Stream>drawn.choices[i].stream).index_episodes()
            prefetch(member_of(goals.choices + taken))
            taken += 1
    for i in range(count):
        prefetch(member_of(goals.choices + i).episode)
    for i in range(count):
        episode = member_of(goals.choices + i).episode
        first = episode.past - 1
        if strategy != FINAL:
            first = episode.first if strategy == EPISODE else member_of(goals.choices + i).number
            first = min(first + <int64_t>(random_fraction(generator) * (episode.past - first)), episode.past - 1)
        found[i] = episode.slots + (first - episode.origin)
        prefetch(found[i])
    for i in range(count):
        goals.choices[i].slot = found[i][0]
    goals.prefetch_rows()
    return is_chosen.array, goals
