# How errors become priorities.
# Needs: tree.

cpdef enum Prioritization:
    UNIFORM
    PROPORTIONAL
    RANK
    LAP


@cython.final
cdef class PriorityRules:
    """How errors become priorities and priorities become draws, for all streams."""

    cdef Prioritization prioritization
    cdef double epsilon, cap, rewarded_share
    cdef float reward_threshold
    cdef bint balanced, normalize_by_batch, normalize_by_buffer
    cdef readonly double alpha
    cdef double largest_priority

    def __cinit__(self, Prioritization prioritization, double alpha, double epsilon, cap, normalize_weights,
                  rewarded_share, float reward_threshold):
        self.prioritization = prioritization
        self.epsilon = epsilon
        self.reward_threshold = reward_threshold
        self.cap = INFINITY if cap is None else cap
        self.normalize_by_batch = normalize_weights == "batch"
        self.normalize_by_buffer = normalize_weights == "buffer"
        self.balanced = rewarded_share is not None
        self.rewarded_share = rewarded_share or 0
        self.set_alpha(alpha, 0)

    cdef int set_alpha(self, double alpha, double largest_stored) except -1:
        cdef double limit = LARGEST_LEAF
        if alpha > 1 and self.prioritization in (PROPORTIONAL, LAP):
            limit = pow(LARGEST_LEAF, 1 / alpha)
        if largest_stored > limit:
            raise ValueError(f"alpha={alpha} is too large: the stored priority {largest_stored:g} would overflow")
        self.alpha = alpha
        self.largest_priority = limit
        return 0

    cdef inline double priority_of(self, double error) except -1:
        cdef double priority = fabs(error) + self.epsilon
        if self.prioritization == LAP:
            priority = max(fabs(error), self.epsilon)
        priority = min(priority, self.cap)
        if not (isfinite(error) and priority <= self.largest_priority):
            raise ValueError(f"errors must be finite and at most {self.largest_priority:g} in size, got {error}")
        return priority

    cdef inline bint is_rewarded(self, float reward) noexcept nogil:
        return fabsf(reward) > self.reward_threshold
