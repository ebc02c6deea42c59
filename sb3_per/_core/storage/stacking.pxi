# Taking a stacked observation apart into frames, and putting it together again.
# Needs: arrays.

cdef enum:
    MAX_AXES = 64


cdef extern from *:
    """
    /* These split and join pixels of four one-byte channels, as in Atari, and return how many they did.
       They are C because compilers vectorise them only with restrict, and at -O2 only in whole blocks. */
    static Py_ssize_t sb3_per_split_pixels(const uint8_t *__restrict pixels, Py_ssize_t count,
                                           uint8_t *__restrict a, uint8_t *__restrict b,
                                           uint8_t *__restrict c, uint8_t *__restrict d) {
        count &= ~(Py_ssize_t)15;
        for (Py_ssize_t i = 0; i < count; i++) {
            a[i] = pixels[4 * i];
            b[i] = pixels[4 * i + 1];
            c[i] = pixels[4 * i + 2];
            d[i] = pixels[4 * i + 3];
        }
        return count;
    }
    static Py_ssize_t sb3_per_join_pixels(uint8_t *__restrict pixels, Py_ssize_t count,
                                          const uint8_t *__restrict a, const uint8_t *__restrict b,
                                          const uint8_t *__restrict c, const uint8_t *__restrict d) {
        count &= ~(Py_ssize_t)15;
        for (Py_ssize_t i = 0; i < count; i++) {
            pixels[4 * i] = a[i];
            pixels[4 * i + 1] = b[i];
            pixels[4 * i + 2] = c[i];
            pixels[4 * i + 3] = d[i];
        }
        return count;
    }
    """
    Py_ssize_t split_pixels "sb3_per_split_pixels"(
        const uint8_t* pixels, Py_ssize_t count, uint8_t* a, uint8_t* b, uint8_t* c, uint8_t* d
    ) noexcept nogil
    Py_ssize_t join_pixels "sb3_per_join_pixels"(
        uint8_t* pixels, Py_ssize_t count, const uint8_t* a, const uint8_t* b, const uint8_t* c, const uint8_t* d
    ) noexcept nogil


cdef inline void transpose_cells(const uint8_t* source, uint8_t* target, Py_ssize_t rows, Py_ssize_t columns,
                                 Py_ssize_t cell, Py_ssize_t done) noexcept nogil:
    """All but the first `done` along the longer side."""
    cdef Py_ssize_t row, column
    if rows < columns:
        for row in range(rows):
            for column in range(done, columns):
                memcpy(target + (column * rows + row) * cell, source + (row * columns + column) * cell, cell)
    else:
        for column in range(columns):
            for row in range(done, rows):
                memcpy(target + (column * rows + row) * cell, source + (row * columns + column) * cell, cell)


cdef void transpose(const uint8_t* source, uint8_t* target, Py_ssize_t rows, Py_ssize_t columns,
                    Py_ssize_t cell) noexcept nogil:
    """Transpose a matrix whose cells take `cell` bytes. Constant sizes let the copies be inlined."""
    cdef Py_ssize_t done = 0
    if cell == 1:
        if columns == 4:
            done = split_pixels(source, rows, target, target + rows, target + 2 * rows, target + 3 * rows)
        elif rows == 4:
            done = join_pixels(target, columns, source, source + columns, source + 2 * columns, source + 3 * columns)
        transpose_cells(source, target, rows, columns, 1, done)
    elif cell == 4:
        transpose_cells(source, target, rows, columns, 4, 0)
    else:
        transpose_cells(source, target, rows, columns, cell, 0)


def interleaved(const uint8_t[:, :, :, ::1] images):
    """A copy of (n, c, h, w) as (n, h, w, c)."""
    cdef Py_ssize_t i, channels = images.shape[1], pixels = images.shape[2] * images.shape[3]
    cdef View out = blank((images.shape[0], images.shape[2], images.shape[3], channels), UINT8)
    for i in range(images.shape[0] if channels * pixels else 0):
        transpose(&images[i, 0, 0, 0], out.data + i * channels * pixels, channels, pixels, 1)
    return out.array


@cython.final
@cython.internal
cdef class Stacking:
    """The ways in which observations of one shape can be stacks of `depth` frames.

    The shape alone does not tell the axis, so the data decides, step by step. Frames have the same
    size along any axis, which lets them share one log.
    """

    cdef readonly Py_ssize_t depth, frame_bytes, nbytes
    cdef Py_ssize_t pieces[MAX_AXES]  # separate runs of bytes in a frame; 0 if the axis does not divide
    cdef int n_axes, likely_axis
    cdef Scratch first, second
    # Steps within an episode whose next_obs was, and was not, obs moved on by one frame.
    cdef readonly int64_t overlaps, misses

    def __cinit__(self, tuple shape, Py_ssize_t nbytes, Py_ssize_t depth):
        cdef Py_ssize_t pieces = 1
        cdef int axis
        if depth < 1 or len(shape) > MAX_AXES or not any([size % depth == 0 for size in shape or (1,)]):
            raise ValueError(f"shape {shape} is no stack of {depth} frames")
        self.depth, self.nbytes, self.frame_bytes = depth, nbytes, nbytes // depth
        self.n_axes = len(shape) if depth > 1 else 1
        self.likely_axis = -1
        for axis, size in enumerate(shape if depth > 1 else (1,)):
            if size % depth == 0:
                self.pieces[axis] = pieces
                if self.likely_axis < 0:
                    self.likely_axis = axis
            pieces *= size
        if depth > 1:
            self.first, self.second = scratch(nbytes), scratch(nbytes)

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
