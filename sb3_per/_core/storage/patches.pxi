# Compression: each frame becomes a patch on the one before, and the patches go through LZ4.
# Needs: arrays.
# These bytes are part of the checkpoint format (docs/file-format.md).

cdef enum:
    END_OF_FRAME = 0
    BLANK_FRAME = 1  # all zeros, as in padding; the next patch applies to the frame before it
    RUN = 1  # a larger token t is followed by a distance and t - RUN new bytes
    MERGED_GAP = 6  # runs this close together are cheaper as one

cdef object lz4_compress = lz4.block.compress
cdef object lz4_decompress = lz4.block.decompress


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


@cython.final
@cython.internal
cdef class Codec:
    """Packs groups of frames, and reads forwards through one group at a time."""

    cdef Py_ssize_t frame_bytes
    cdef Scratch frame  # the newest frame read that was not blank
    cdef bytes patches
    cdef const uint8_t* at
    cdef const uint8_t* end
    cdef Py_ssize_t n_read
    # Which chunk of which log is open, so that the next read can go on in it.
    cdef void* owner
    cdef int64_t chunk

    def __cinit__(self, Py_ssize_t frame_bytes):
        self.frame_bytes = frame_bytes
        self.frame = scratch(frame_bytes)

    cdef inline Py_ssize_t longest_patches(self, Py_ssize_t count) noexcept:
        return count * (self.frame_bytes + self.frame_bytes // 64 + 16)

    cdef bytes pack(self, const uint8_t* frames, Py_ssize_t count):
        """None if packing would not pay."""
        cdef Py_ssize_t i, size = self.frame_bytes
        cdef Scratch zeros = scratch(size), patches = scratch(self.longest_patches(count))
        cdef const uint8_t* old = zeros.data
        cdef uint8_t* out = patches.data
        memset(zeros.data, 0, size)
        for i in range(count):
            if memcmp(frames + i * size, zeros.data, size) == 0:
                out = write_number(out, BLANK_FRAME)
            else:
                out = write_patch(old, frames + i * size, size, out)
                old = frames + i * size
        cdef bytes packed = lz4_compress(patches.data[:out - patches.data])
        return packed if len(packed) < count * size - count * size // 32 else None

    cdef int open(self, bytes packed, Py_ssize_t count) except -1:
        self.owner = NULL
        if int.from_bytes(packed[:4], "little") > self.longest_patches(count):
            raise ValueError("compressed frames are damaged: they claim an impossible size")
        try:
            self.patches = lz4_decompress(packed)
        except lz4.block.LZ4BlockError as error:
            raise ValueError(f"compressed frames are damaged: {error}") from None
        self.at = self.patches
        self.end = self.at + len(self.patches)
        self.n_read = 0
        memset(self.frame.data, 0, self.frame_bytes)
        return 0

    cdef int next_frame(self, uint8_t* out) except -1:
        """Move on by one frame, and copy it to `out` unless that is NULL."""
        cdef const uint8_t* at = self.at
        cdef uint8_t* frame = self.frame.data
        cdef int64_t position = 0, distance, length, token = read_number(&at, self.end)
        cdef bint is_blank = token == BLANK_FRAME
        while token != END_OF_FRAME and not is_blank:
            distance, length = read_number(&at, self.end), token - RUN
            position += distance
            if length < 1 or distance < 0 or position + length > self.frame_bytes or length > self.end - at:
                self.owner = NULL
                raise ValueError("compressed frames are damaged: a patch does not fit its frame")
            memcpy(frame + position, at, length)
            at += length
            position += length
            token = read_number(&at, self.end)
        self.at = at
        self.n_read += 1
        if out != NULL and is_blank:
            memset(out, 0, self.frame_bytes)
        elif out != NULL:
            memcpy(out, frame, self.frame_bytes)
        return 0
