# Noticing that a few transitions keep most draws.
# Needs: selection/, stream, transitions.

cdef enum:
    DRAWS_PER_LOOK = 32
    LOOKS_TO_BE_SURE = 16
    SURVEYED = 31
    TIMES_THE_USUAL_PROBABILITY = 100
    TIMES_THE_LARGEST_REWARD = 10


cdef double median_priority(Stream stream) except -1:
    cdef int64_t i, count = stream.ring.count
    return sorted([stream.selector.priorities.get(i * count // SURVEYED) for i in range(SURVEYED)])[SURVEYED // 2]


@cython.final
cdef class Outliers:
    """An outlier is drawn far more often than its stream's median, for an error far beyond any reward.

    Rare rewards take most draws too, but that is what priorities are for.
    """

    cdef int64_t n_draws, evidence
    cdef readonly bint dominate

    cdef inline int watch(self, Transitions drawn, PriorityRules rules) except -1:
        self.n_draws += 1
        if self.n_draws % DRAWS_PER_LOOK == 0 and rules.prioritization in (PROPORTIONAL, LAP):
            if 2 * self.count(drawn, rules.alpha) >= drawn.count:
                self.evidence += 1
            elif self.evidence:
                self.evidence -= 1
            self.dominate = self.evidence >= LOOKS_TO_BE_SURE
        return 0

    cdef Py_ssize_t count(self, Transitions drawn, double alpha) except -1:
        cdef dict medians = {}
        cdef Py_ssize_t i, count = 0
        cdef double priority
        cdef Stream stream
        for i in range(drawn.count):
            stream = <Stream>drawn.choices[i].stream
            priority = stream.selector.priorities.get(drawn.choices[i].slot)
            if priority > TIMES_THE_LARGEST_REWARD * max(stream.largest_reward, 1):
                if stream not in medians:
                    medians[stream] = median_priority(stream)
                count += pow(priority, alpha) > TIMES_THE_USUAL_PROBABILITY * pow(medians[stream], alpha)
        return count
