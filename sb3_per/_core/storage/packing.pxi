# Compression: the ways to pack a chunk of frames, and to get them out again.
# Needs: arrays, prediction, lz4, patches.
# These bytes are part of the checkpoint format (docs/file-format.md).

cdef enum Packing:
    UNPACKED
    AS_PATCHES  # the smallest where little moves, but any frame costs unpacking the whole chunk
    LZ4_BY_FRAME  # only read, from older files
    PREDICTED  # for photographs; each frame can be read alone

cdef enum:
    SMALLEST_FRAME_ALONE = 512  # a chunk of smaller frames is quick to unpack whole
    SMALL_ENOUGH = 8  # a chunk that patches shrink this many times also unpacks quickly


cdef tuple pack(const uint8_t* frames, Py_ssize_t count, Py_ssize_t frame_bytes, Picture picture):
    """(the `Packing` that suits these frames, their bytes or None). The slower a packing, the more it must save."""
    cdef Py_ssize_t raw = count * frame_bytes
    cdef bytes patches = lz4_compress(patches_of(frames, count, frame_bytes))
    if len(patches) <= raw // SMALL_ENOUGH:
        return AS_PATCHES, patches
    if frame_bytes < SMALLEST_FRAME_ALONE:
        return (AS_PATCHES, patches) if len(patches) <= raw - raw // 4 else (UNPACKED, None)
    cdef bytes pictures = all_predicted(frames, count, frame_bytes, picture)
    if len(pictures) > raw - raw // 8:
        return (AS_PATCHES, patches) if len(patches) <= raw // 2 else (UNPACKED, None)
    return (AS_PATCHES, patches) if len(patches) <= len(pictures) // 2 else (PREDICTED, pictures)


cdef bytes all_predicted(const uint8_t* frames, Py_ssize_t count, Py_ssize_t frame_bytes, Picture picture):
    """A table of where each frame starts, and the frames. One of them shows whether the channels are colours."""
    cdef const uint8_t* trial = frames + count // 2 * frame_bytes
    cdef Picture coloured = picture
    cdef Py_ssize_t i
    coloured.is_less_green = True
    if picture.channels >= 3:
        if len(predicted(trial, frame_bytes, coloured)) <= len(predicted(trial, frame_bytes, picture)):
            picture = coloured
    blocks = [predicted(frames + i * frame_bytes, frame_bytes, picture) for i in range(count)]
    starts = np.cumsum([4 * (count + 1), *map(len, blocks)])
    return b"".join([starts.astype("<u4").tobytes(), *blocks])


cdef inline int64_t read_uint32(const uint8_t* at) noexcept nogil:
    return at[0] | at[1] << 8 | at[2] << 16 | <int64_t>at[3] << 24


cdef int damaged() except -1 with gil:
    raise ValueError("compressed frames are damaged")


cdef struct Room:
    uint8_t* data
    Py_ssize_t size


cdef int grow(Room* room, Py_ssize_t size) except -1 nogil:
    """What it held is lost."""
    if size > room.size or room.data == NULL:
        free(room.data)
        room.data = <uint8_t*>malloc(size + 1)
        room.size = size
        if room.data == NULL:
            return lack_memory(size)
    return 0


@cython.final
@cython.freelist(2)
@cython.internal
cdef class Unpacker:
    """The working memory of one read. It reads forwards through the patches of one chunk at a time."""

    cdef Room table, fetched  # from disk
    cdef Room patches, planes
    cdef Room frame  # the newest one read that was not blank
    cdef const uint8_t* at
    cdef const uint8_t* end
    cdef Py_ssize_t frame_bytes, n_read
    # Which chunk of which log is open, so that the next frames can come from it.
    cdef void* log
    cdef int64_t chunk

    def __dealloc__(self):
        free(self.table.data)
        free(self.fetched.data)
        free(self.patches.data)
        free(self.planes.data)
        free(self.frame.data)

    cdef int open(self, const uint8_t* packed, Py_ssize_t size, Py_ssize_t count,
                  Py_ssize_t frame_bytes) except -1 nogil:
        cdef int64_t length = read_uint32(packed) if size >= 4 else -1
        if not 0 <= length <= longest_patches(count, frame_bytes):
            return damaged()
        grow(&self.patches, length)
        grow(&self.frame, frame_bytes)
        if not read_lz4(packed + 4, size - 4, self.patches.data, length):
            return damaged()
        self.at = self.patches.data
        self.end = self.patches.data + length
        self.frame_bytes = frame_bytes
        self.n_read = 0
        memset(self.frame.data, 0, frame_bytes)
        return 0

    cdef int next_frame(self, uint8_t* out) except -1 nogil:
        """Move on by one frame, and copy it to `out` unless that is NULL."""
        cdef bint is_blank = self.at < self.end and self.at[0] == BLANK_FRAME
        self.at = self.at + 1 if is_blank else apply_patch(self.at, self.end, self.frame.data, self.frame_bytes)
        if self.at == NULL:
            return damaged()
        self.n_read += 1
        if out != NULL and is_blank:
            memset(out, 0, self.frame_bytes)
        elif out != NULL:
            memcpy(out, self.frame.data, self.frame_bytes)
        return 0

    cdef int read_alone(self, int packing, const uint8_t* starts, const uint8_t* blocks, Py_ssize_t size,
                        Py_ssize_t count, Py_ssize_t frame_bytes, uint8_t* out) except -1 nogil:
        """Frames packed one by one, from their `count` + 1 entries in the table and the `size` bytes of them."""
        cdef int64_t i, start, stop = 0
        grow(&self.planes, frame_bytes)
        for i in range(count):
            start = stop
            stop = read_uint32(starts + 4 * (i + 1)) - read_uint32(starts)
            if not start <= stop <= size or not (
                read_predicted(blocks + start, stop - start, out, frame_bytes, self.planes.data)
                if packing == PREDICTED else read_lz4(blocks + start, stop - start, out, frame_bytes)
            ):
                return damaged()
            out += frame_bytes
        return 0


cdef int unpack_all(int packing, bytes packed, Py_ssize_t count, Py_ssize_t frame_bytes, uint8_t* out) except -1:
    """A chunk from a file. If `out` is NULL, it is only checked."""
    cdef const uint8_t* data = packed
    cdef Py_ssize_t i, size = len(packed), table = 4 * (count + 1)
    cdef Unpacker unpacker = Unpacker()
    if packing == AS_PATCHES:
        unpacker.open(data, size, count, frame_bytes)
        for i in range(count):
            unpacker.next_frame(NULL if out == NULL else out + i * frame_bytes)
        return 0
    if packing not in (LZ4_BY_FRAME, PREDICTED) or size < table or read_uint32(data) != table:
        return damaged()
    if out == NULL:
        grow(&unpacker.frame, count * frame_bytes)
        out = unpacker.frame.data
    return unpacker.read_alone(packing, data, data + table, size - table, count, frame_bytes, out)
