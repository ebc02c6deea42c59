# Moving between pixels whose channels lie together, and planes of one channel each.
# Needs: arrays.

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


cdef Py_ssize_t join_colours(const uint8_t* planes, uint8_t* pixels, Py_ssize_t count) noexcept nogil:
    """Three channels are joined as four, and each pixel then overwrites the spare byte of the one before."""
    cdef uint8_t[4 * 256] wide
    cdef Py_ssize_t i, taken, done = 0
    while count - done > 16:
        taken = join_pixels(wide, min(count - done - 1, 256), planes + done, planes + count + done,
                            planes + 2 * count + done, planes + done)
        for i in range(taken):
            memcpy(pixels + 3 * (done + i), wide + 4 * i, 4)
        done += taken
    return done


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
        elif rows == 3:
            done = join_colours(source, target, columns)
        transpose_cells(source, target, rows, columns, 1, done)
    elif cell == 3:
        transpose_cells(source, target, rows, columns, 3, 0)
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
