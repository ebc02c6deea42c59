# A frame as the runs of bytes in which it differs from the one before.
# Needs: arrays.
# These bytes are part of the checkpoint format (docs/file-format.md).

cdef enum:
    END_OF_FRAME = 0
    BLANK_FRAME = 1  # all zeros, as in padding; the next patch applies to the frame before it
    RUN = 1  # a larger token t is followed by a distance and t - RUN new bytes
    MERGED_GAP = 6  # runs this close together are cheaper as one


cdef inline uint8_t* write_number(uint8_t* out, size_t number) noexcept nogil:
    while number >= 128:
        out[0] = (number & 127) | 128
        out += 1
        number >>= 7
    out[0] = <uint8_t>number
    return out + 1


cdef inline int64_t read_number(const uint8_t** at, const uint8_t* end) noexcept nogil:
    """-1 if the number is cut short or too long."""
    cdef int64_t number = 0
    cdef int shift = 0
    cdef uint8_t byte
    while at[0] < end and shift < 35:
        byte = at[0][0]
        at[0] += 1
        number |= <int64_t>(byte & 127) << shift
        if byte < 128:
            return number
        shift += 7
    return -1


cdef uint8_t* write_patch(const uint8_t* old, const uint8_t* new, Py_ssize_t size, uint8_t* out) noexcept nogil:
    cdef Py_ssize_t at = 0, done = 0, start, stop
    while True:
        while at + 8 <= size and memcmp(old + at, new + at, 8) == 0:
            at += 8
        while at < size and old[at] == new[at]:
            at += 1
        if at == size:
            return write_number(out, END_OF_FRAME)
        start = stop = at
        while at < size and at - stop <= MERGED_GAP:
            at += 1
            if old[at - 1] != new[at - 1]:
                stop = at
        out = write_number(write_number(out, stop - start + RUN), start - done)
        memcpy(out, new + start, stop - start)
        out += stop - start
        done = stop


cdef const uint8_t* apply_patch(const uint8_t* at, const uint8_t* end, uint8_t* frame, Py_ssize_t size) noexcept nogil:
    """Where the next patch starts, or NULL if this one does not fit the frame."""
    cdef int64_t position = 0, distance, length, token = read_number(&at, end)
    while token != END_OF_FRAME:
        distance = read_number(&at, end)
        length = token - RUN
        position += distance
        if length < 1 or distance < 0 or position + length > size or length > end - at:
            return NULL
        memcpy(frame + position, at, length)
        at += length
        position += length
        token = read_number(&at, end)
    return at


cdef inline Py_ssize_t longest_patches(Py_ssize_t count, Py_ssize_t frame_bytes) noexcept nogil:
    return count * (frame_bytes + frame_bytes // 64 + 16)


cdef bytes patches_of(const uint8_t* frames, Py_ssize_t count, Py_ssize_t size):
    cdef Scratch zeros = scratch(size), patches = scratch(longest_patches(count, size))
    cdef const uint8_t* old = zeros.data
    cdef uint8_t* out = patches.data
    cdef Py_ssize_t i
    memset(zeros.data, 0, size)
    for i in range(count):
        if memcmp(frames + i * size, zeros.data, size) == 0:
            out = write_number(out, BLANK_FRAME)
        else:
            out = write_patch(old, frames + i * size, size, out)
            old = frames + i * size
    return patches.data[:out - patches.data]
