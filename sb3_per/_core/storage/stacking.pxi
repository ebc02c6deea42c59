# Taking a stacked observation apart into frames, and putting it together again.
# Needs: arrays, transposing, prediction.

cdef enum:
    MAX_AXES = 64


@cython.final
@cython.internal
cdef class Stacking:
    """The ways in which observations of one shape can be stacks of `depth` frames.

    The shape alone does not tell the axis, so the data decides, step by step. Frames have the same
    size along any axis, which lets them share one log.
    """

    cdef readonly Py_ssize_t depth, frame_bytes, nbytes
    cdef Py_ssize_t pieces[MAX_AXES]  # separate runs of bytes in a frame; 0 if the axis does not divide
    cdef Picture pictures[MAX_AXES]  # what a frame along each axis looks like
    cdef int n_axes, likely_axis
    cdef Scratch first, second
    # Steps within an episode whose next_obs was, and was not, obs moved on by one frame.
    cdef readonly int64_t overlaps, misses

    def __cinit__(self, tuple shape, Py_ssize_t nbytes, Py_ssize_t depth):
        cdef Py_ssize_t pieces = 1
        cdef int axis
        if depth < 1 or len(shape) > MAX_AXES or not any([size % depth == 0 for size in shape or (1,)]):
            raise ValueError(f"shape {shape} is no stack of {depth} frames")
        self.depth = depth
        self.nbytes = nbytes
        self.frame_bytes = nbytes // depth
        self.n_axes = len(shape) if depth > 1 else 1
        self.likely_axis = -1
        for axis, size in enumerate(shape if depth > 1 else (1,)):
            if size % depth == 0:
                self.pieces[axis] = pieces
                frame_shape = (*shape[:axis], size // depth, *shape[axis + 1:]) if depth > 1 else shape
                self.pictures[axis] = picture_of(frame_shape, self.frame_bytes)
                if self.likely_axis < 0:
                    self.likely_axis = axis
            pieces *= size
        if depth > 1:
            self.first = scratch(nbytes)
            self.second = scratch(nbytes)

    cdef inline bint is_leading(self, int axis) noexcept nogil:
        return self.pieces[axis] == 1

    cdef inline const uint8_t* frames_of(self, const uint8_t* obs, int axis, Scratch room) noexcept:
        if self.is_leading(axis):
            return obs
        transpose(obs, room.data, self.pieces[axis], self.depth, self.frame_bytes // self.pieces[axis])
        return room.data

    cdef inline uint8_t* room_for_frames(self, uint8_t* obs, int axis) noexcept nogil:
        return obs if self.is_leading(axis) else self.first.data

    cdef inline void join(self, const uint8_t* frames, int axis, uint8_t* obs) noexcept nogil:
        if not self.is_leading(axis):
            transpose(frames, obs, self.depth, self.pieces[axis], self.frame_bytes // self.pieces[axis])

    cdef inline bint moves_on(self, const uint8_t* obs, const uint8_t* next_obs, int axis) noexcept:
        cdef const uint8_t* older = self.frames_of(obs, axis, self.first)
        cdef const uint8_t* newer = self.frames_of(next_obs, axis, self.second)
        return memcmp(older + self.frame_bytes, newer, self.nbytes - self.frame_bytes) == 0

    cdef int axis_of_overlap(self, const uint8_t* obs, const uint8_t* next_obs, int preferred) noexcept:
        """The axis along which `next_obs` is `obs` moved on by one frame, or -1."""
        cdef int axis
        if self.moves_on(obs, next_obs, preferred):
            return preferred
        for axis in range(self.n_axes):
            if axis != preferred and self.pieces[axis] and self.moves_on(obs, next_obs, axis):
                self.likely_axis = axis
                return axis
        return -1
