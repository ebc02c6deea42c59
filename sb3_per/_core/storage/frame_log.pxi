# The frames of one writer and one observation key, in the order they came.
# Needs: arrays, stacking, patches.

cdef enum:
    LARGEST_CHUNK = 256 * 1024
    SMALLEST_CHUNK = 256
    PACKED_FRAMES = 16  # the fewest frames packed together
    SMALLEST_PACKED_CHUNK = 4096  # keeps bookkeeping under 2% of data that does not compress
    ALLOCATION_OVERHEAD = 16


# A transition finds its observations by a reference: position << 8 | axis << 1 | apart.
# obs is `depth` frames from `position`; next_obs starts one frame later, or `depth` if apart.
cdef inline int64_t reference_to(int64_t position, int axis, bint apart) noexcept nogil:
    return position << 8 | axis << 1 | apart


cdef inline int64_t position_of(int64_t reference) noexcept nogil:
    return reference >> 8


cdef inline int axis_of(int64_t reference) noexcept nogil:
    return (reference >> 1) & 127


cdef inline bint is_apart(int64_t reference) noexcept nogil:
    return reference & 1


@cython.final
cdef class Segment:
    """A file of chunks. The disk may delete it once `live` is 0."""

    cdef readonly object path
    cdef public int64_t size, n_frames
    cdef readonly int64_t live

    def __cinit__(self, path):
        self.path = path


cdef struct Chunk:
    uint8_t* data  # NULL if on disk
    void* segment
    int64_t offset
    uint32_t size
    bint packed


cdef int chunk_shift(Py_ssize_t frame_bytes, int64_t frames_per_writer, bint compress) noexcept:
    """log2 of the frames in a chunk. A log wastes up to two chunks, so short logs get small ones."""
    cdef int shift = 0
    frame_bytes = max(frame_bytes, 1)  # a Dict may have an empty part
    cdef int64_t goal = max(min(frames_per_writer * frame_bytes // 32, LARGEST_CHUNK), SMALLEST_CHUNK)
    if compress:
        goal = max(PACKED_FRAMES * <int64_t>frame_bytes, 2 * SMALLEST_PACKED_CHUNK - 1)
    while <int64_t>frame_bytes << (shift + 1) <= min(goal, 1 << 28):
        shift += 1
    return shift


@cython.final
cdef class FrameLog:
    """Frames in chunks that are allocated as needed, and freed when the oldest transition passes them.

    New frames are staged first. That may fail, and `roll_back` then undoes it; `commit` cannot fail.
    """

    cdef Stacking stacking
    cdef Codec codec  # None unless compressing
    cdef object files  # None unless on disk
    cdef Py_ssize_t frame_bytes, depth
    cdef int shift
    # Chunk number n is chunks[n - origin]. Those from `first` up to `past` exist.
    cdef Chunk* chunks
    cdef int64_t origin, first, past, room
    cdef int64_t sealed  # chunks before this one are in their final form
    cdef int64_t end, committed_end
    cdef int axis, committed_axis
    # The newest next_obs, which the last frames hold. While staging it points into the caller's array.
    cdef const uint8_t* tail
    cdef const uint8_t* committed_tail
    cdef Scratch tail_copy  # None if it is a single frame that stays where it is, and while parked
    cdef bint is_parked
    cdef int64_t chunk_bytes
    cdef int64_t sealed_frames, sealed_bytes  # of all time, on disk too

    def __cinit__(self, Stacking stacking not None, Codec codec, files, int64_t frames_per_writer):
        self.stacking, self.codec, self.files = stacking, codec, files
        self.frame_bytes, self.depth = stacking.frame_bytes, stacking.depth
        self.shift = chunk_shift(self.frame_bytes, frames_per_writer, codec is not None)
        self.axis = self.committed_axis = stacking.likely_axis
        self.is_parked = True

    def __dealloc__(self):
        cdef int64_t number
        for number in range(self.first, self.past):
            free(self.chunks[number - self.origin].data)
        free(self.chunks)

    cdef inline Chunk* chunk(self, int64_t number) noexcept nogil:
        return self.chunks + (number - self.origin)

    cdef inline uint8_t* frame(self, int64_t position) noexcept nogil:
        """Only for frames that are in memory and not packed."""
        return self.chunk(position >> self.shift).data + (position & ((1 << self.shift) - 1)) * self.frame_bytes

    cdef inline int64_t next_position_of(self, int64_t reference) noexcept nogil:
        return position_of(reference) + (self.depth if is_apart(reference) else 1)

    cdef inline int64_t start_of(self, int64_t reference, bint following) noexcept nogil:
        return self.next_position_of(reference) if following else position_of(reference)

    cdef int64_t nbytes(self) noexcept:
        return self.chunk_bytes + self.room * sizeof(Chunk) + (self.tail_copy is not None) * self.stacking.nbytes

    # Writing

    cdef int add_chunk(self) except -1:
        cdef int64_t count = self.past - self.first
        cdef uint32_t size = <uint32_t>(self.frame_bytes << self.shift)
        cdef void* grown
        if self.past - self.origin == self.room:
            if count + count // 8 >= self.room:
                grown = realloc(self.chunks, (count + count // 4 + 4) * sizeof(Chunk))
                if grown == NULL:
                    raise MemoryError("the replay buffer could not grow its list of frames")
                self.chunks, self.room = <Chunk*>grown, count + count // 4 + 4
            memmove(self.chunks, self.chunk(self.first), count * sizeof(Chunk))
            self.origin = self.first
        cdef uint8_t* data = <uint8_t*>allocate(size)
        self.chunk(self.past)[0] = Chunk(data=data, segment=NULL, offset=0, size=size, packed=False)
        self.chunk_bytes += size + ALLOCATION_OVERHEAD
        self.past += 1
        return 0

    cdef void drop(self, Chunk* chunk) noexcept:
        if chunk.data == NULL:
            (<Segment>chunk.segment).live -= 1
        else:
            free(chunk.data)
            self.chunk_bytes -= chunk.size + ALLOCATION_OVERHEAD

    cdef inline int append(self, const uint8_t* frames, Py_ssize_t count) except -1:
        cdef Py_ssize_t taken
        while count:
            if self.end >> self.shift == self.past:
                self.add_chunk()
            taken = min(count, (self.past << self.shift) - self.end)
            memcpy(self.frame(self.end), frames, taken * self.frame_bytes)
            frames += taken * self.frame_bytes
            self.end += taken
            count -= taken
        return 0

    cdef inline void prefetch_end(self) noexcept:
        cdef Py_ssize_t line
        if self.end < self.past << self.shift:
            for line in range(min(self.frame_bytes, 2 * PAGE) // CACHE_LINE + 1):
                prefetch(self.frame(self.end) + line * CACHE_LINE)

    cdef inline bint ends_with(self, const uint8_t* obs) noexcept:
        return self.tail != NULL and memcmp(self.tail, obs, self.stacking.nbytes) == 0

    cdef inline int64_t stage(self, const uint8_t* obs, const uint8_t* next_obs, bint has_obs) except -1:
        """Append the frames that the log lacks, and return the reference. `has_obs` is `ends_with(obs)`."""
        if self.depth == 1:  # the same as below, without the work
            self.append(obs, not has_obs)
            self.append(next_obs, 1)
            self.tail = next_obs
            return reference_to(self.end - 2, 0, False)
        cdef int axis = self.stacking.axis_of_overlap(obs, next_obs, self.axis)
        cdef bint apart = axis < 0
        cdef Py_ssize_t shared = 0 if apart else self.depth - 1
        if not apart and axis != self.axis:
            self.axis, has_obs = axis, False
        if not has_obs:
            self.append(self.stacking.frames_of(obs, self.axis, self.stacking.first), self.depth)
        cdef int64_t position = self.end - self.depth
        cdef const uint8_t* frames = self.stacking.frames_of(next_obs, self.axis, self.stacking.second)
        self.append(frames + shared * self.frame_bytes, self.depth - shared)
        self.tail = next_obs
        return reference_to(position, self.axis, apart)

    cdef inline void commit(self) noexcept:
        if self.tail != NULL and self.tail_copy is None:
            self.tail = self.frame(self.end - 1)
        elif self.tail != NULL and self.tail != self.tail_copy.data:
            memcpy(self.tail_copy.data, self.tail, self.stacking.nbytes)
            self.tail = self.tail_copy.data
        self.committed_end, self.committed_axis, self.committed_tail = self.end, self.axis, self.tail

    cdef void roll_back(self) noexcept:
        self.end, self.axis, self.tail = self.committed_end, self.committed_axis, self.committed_tail
        while self.past > self.first and (self.past - 1) << self.shift >= self.end:
            self.past -= 1
            self.drop(self.chunk(self.past))

    cdef inline void release(self, int64_t reference) noexcept:
        """Free what only this transition, the writer's oldest, still needed."""
        cdef int64_t needed = self.next_position_of(reference)
        if needed + self.depth == self.end:  # it was the newest too
            needed = self.end = self.past << self.shift
            self.tail = NULL
            self.commit()
        while self.first < needed >> self.shift:
            self.drop(self.chunk(self.first))
            self.first += 1
        self.sealed = max(self.sealed, self.first)

    cdef inline int seal(self) except -1:
        """Compress full chunks and move them to disk. After a failure it can simply be called again."""
        cdef bytes packed
        while (self.codec is not None or self.files is not None) and self.sealed < self.committed_end >> self.shift:
            packed = None if self.codec is None else self.codec.pack(self.chunk(self.sealed).data, 1 << self.shift)
            self.seal_next(packed)
        return 0

    cdef int seal_next(self, bytes packed) except -1:
        cdef int64_t number = self.sealed
        cdef Chunk final = self.chunk(number)[0]
        cdef Segment segment
        if packed is not None:
            final.size, final.packed = <uint32_t>len(packed), True
        if self.files is not None:
            segment, final.offset = self.files.write(packed or final.data[:final.size], 1 << self.shift)
            if number != self.sealed:  # a signal handler added steps during the write
                return 0
            final.data, final.segment = NULL, <void*>segment
            segment.live += 1
        elif packed is not None:
            final.data = <uint8_t*>allocate(final.size)
            memcpy(final.data, <const char*>packed, final.size)
            self.chunk_bytes += final.size + ALLOCATION_OVERHEAD
        if final.data != self.chunk(number).data:
            self.drop(self.chunk(number))
            self.chunk(number)[0] = final
        self.sealed += 1
        self.sealed_frames += 1 << self.shift
        self.sealed_bytes += final.size
        return 0

    cdef inline Py_ssize_t open_frames(self) noexcept:
        return self.end & ((1 << self.shift) - 1)

    cdef int park(self) except -1:
        """Keep no spare room while the writer is idle. Its episode must have ended, since the tail is forgotten."""
        cdef bytes packed
        if self.is_parked:
            return 0
        self.seal()
        cdef Py_ssize_t count = self.open_frames()
        if count:
            packed = None if self.codec is None else self.codec.pack(self.chunk(self.past - 1).data, count)
            if packed is None:
                self.replace_last(self.chunk(self.past - 1).data, count * self.frame_bytes, count * self.frame_bytes)
            else:
                self.replace_last(packed, len(packed), len(packed))
                self.chunk(self.past - 1).packed = True
        self.tail = self.committed_tail = NULL
        self.tail_copy, self.is_parked = None, True
        return 0

    cdef int wake(self) except -1:
        cdef Py_ssize_t count = self.open_frames()
        cdef Scratch frames
        if self.depth > 1 or self.codec is not None or self.files is not None:
            self.tail_copy = scratch(self.stacking.nbytes)
        if count:
            frames = scratch(count * self.frame_bytes)
            self.read(self.end - count, count, frames.data)
            self.replace_last(frames.data, count * self.frame_bytes, self.frame_bytes << self.shift)
            if self.codec is not None:
                self.codec.owner = NULL  # it may have the shorter chunk open
        self.is_parked = False
        return 0

    cdef int replace_last(self, const uint8_t* content, Py_ssize_t nbytes, Py_ssize_t room) except -1:
        cdef uint8_t* data = <uint8_t*>allocate(room)
        memcpy(data, content, nbytes)
        self.drop(self.chunk(self.past - 1))
        self.chunk(self.past - 1)[0] = Chunk(data=data, segment=NULL, offset=0, size=<uint32_t>room, packed=False)
        self.chunk_bytes += room + ALLOCATION_OVERHEAD
        return 0

    # Reading

    cdef bytes stored_bytes(self, Chunk* chunk, Py_ssize_t start, Py_ssize_t size):
        if chunk.data != NULL:
            return chunk.data[start:start + size]
        cdef bytes data = self.files.read(<Segment>chunk.segment, chunk.offset + start, size)
        if len(data) != size:
            raise OSError("one of the replay buffer's working files was cut short by something else")
        return data

    cdef int read_sealed(self, int64_t number, Py_ssize_t within, Py_ssize_t count, uint8_t* out) except -1:
        cdef Chunk* chunk = self.chunk(number)
        cdef Codec codec = self.codec
        cdef Py_ssize_t i
        cdef bytes data
        if not chunk.packed:
            data = self.stored_bytes(chunk, within * self.frame_bytes, count * self.frame_bytes)
            memcpy(out, <const char*>data, count * self.frame_bytes)
            return 0
        if codec.owner != <void*>self or codec.chunk != number or codec.n_read > within:
            codec.open(self.stored_bytes(chunk, 0, chunk.size), 1 << self.shift)
            codec.owner, codec.chunk = <void*>self, number
        while codec.n_read < within:
            codec.next_frame(NULL)
        for i in range(count):
            codec.next_frame(out + i * self.frame_bytes)
        return 0

    cdef inline int read(self, int64_t position, Py_ssize_t count, uint8_t* out) except -1:
        cdef Py_ssize_t within, taken
        cdef Chunk* chunk
        while count:
            if position >> self.shift < self.first or position + count > self.end:
                raise IndexError("the frames of this transition are gone")
            chunk = self.chunk(position >> self.shift)
            within = position & ((1 << self.shift) - 1)
            taken = min(count, (1 << self.shift) - within)
            if chunk.data != NULL and not chunk.packed:
                memcpy(out, chunk.data + within * self.frame_bytes, taken * self.frame_bytes)
            else:
                self.read_sealed(position >> self.shift, within, taken, out)
            out += taken * self.frame_bytes
            position += taken
            count -= taken
        return 0

    cdef inline void prefetch_frames(self, int64_t position, Py_ssize_t count) noexcept:
        cdef Py_ssize_t within = position & ((1 << self.shift) - 1), page, nbytes
        cdef Chunk* chunk
        if not self.first <= position >> self.shift < self.past:
            return
        chunk = self.chunk(position >> self.shift)
        if chunk.data == NULL:
            return
        if chunk.packed:
            within, nbytes = 0, chunk.size
        else:
            nbytes = min(count, (1 << self.shift) - within) * self.frame_bytes
        prefetch_start(chunk.data + within * self.frame_bytes, nbytes)
        for page in range(1, min(nbytes // PAGE, 16) + 1):  # the processor does not read ahead across pages
            prefetch(chunk.data + within * self.frame_bytes + page * PAGE - 1)

    cdef inline void prefetch_pair(self, int64_t start, int64_t stop) noexcept:
        cdef Py_ssize_t distance = self.next_position_of(stop) - position_of(start)
        if distance <= self.depth:
            self.prefetch_frames(position_of(start), distance + self.depth)
        else:
            self.prefetch_frames(position_of(start), self.depth)
            self.prefetch_frames(self.next_position_of(stop), self.depth)

    cdef int read_stack(self, int64_t position, int axis, uint8_t* obs) except -1:
        cdef uint8_t* frames = self.stacking.room_for_frames(obs, axis, self.stacking.first)
        self.read(position, self.depth, frames)
        self.stacking.join(frames, axis, obs)
        return 0

    cdef inline int read_pair(self, int64_t start, int64_t stop, uint8_t* obs, uint8_t* next_obs) except -1:
        """The obs of one reference and the next_obs of a later one. Frames in both are fetched once."""
        cdef int64_t position = position_of(start), next_position = self.next_position_of(stop)
        cdef Py_ssize_t shared = self.depth - min(max(next_position - position, 0), self.depth)
        cdef uint8_t* older = self.stacking.room_for_frames(obs, axis_of(start), self.stacking.first)
        cdef uint8_t* newer = self.stacking.room_for_frames(next_obs, axis_of(stop), self.stacking.second)
        self.read(position, self.depth, older)
        if shared:
            memcpy(newer, older + (self.depth - shared) * self.frame_bytes, shared * self.frame_bytes)
        self.read(next_position + shared, self.depth - shared, newer + shared * self.frame_bytes)
        self.stacking.join(older, axis_of(start), obs)
        self.stacking.join(newer, axis_of(stop), next_obs)
        return 0

    # Checkpoints, in which positions count from the first frame held

    cdef inline int64_t saved_reference(self, int64_t reference) noexcept:
        return reference - reference_to(self.first << self.shift, 0, False)

    @property
    def n_blocks(self):
        return self.past - self.first

    def block(self, int64_t index):
        """(frames, packed, bytes) of one chunk."""
        if not 0 <= index < self.past - self.first:
            raise IndexError(index)
        cdef int64_t number = self.first + index
        cdef Py_ssize_t count = min(1 << self.shift, self.end - (number << self.shift))
        cdef Chunk* chunk = self.chunk(number)
        if self.codec is not None and number >= self.sealed and not chunk.packed:
            packed = self.codec.pack(chunk.data, count)
            if packed is not None:
                return count, True, packed
        size = chunk.size if chunk.packed else count * self.frame_bytes
        return count, chunk.packed, self.stored_bytes(chunk, 0, size)

    def restore_block(self, int64_t count, bint packed, bytes data not None):
        cdef Py_ssize_t _
        cdef Scratch frame
        cdef bint is_whole_chunk = count == 1 << self.shift and self.end == self.past << self.shift
        if self.is_parked:
            self.wake()
        if not packed:
            if not 0 < count <= LARGEST_CHUNK or len(data) != count * self.frame_bytes:
                raise ValueError("a block of frames has the wrong size")
            self.append(data, count)
        elif self.codec is None or not 0 < count <= 2 * SMALLEST_PACKED_CHUNK or len(data) > count * self.frame_bytes:
            raise ValueError("a block of compressed frames has the wrong size or is out of place")
        else:
            self.codec.open(data, count)
            frame = scratch(self.frame_bytes)
            for _ in range(count):
                self.codec.next_frame(NULL if is_whole_chunk else frame.data)
                if not is_whole_chunk:
                    self.append(frame.data, 1)
                    self.commit()
                    self.seal()
            if is_whole_chunk:  # it has been checked, and need not be packed again
                self.add_chunk()
                self.end += count
                self.seal_next(data)
        self.commit()
        self.seal()

    cdef int check_reference(self, int64_t reference, int64_t previous) except -1:
        """`previous` is the writer's reference before this one, or -1."""
        if (
            position_of(reference) < (0 if previous < 0 else self.next_position_of(previous))
            or self.next_position_of(reference) + self.depth > self.end
            or axis_of(reference) >= self.stacking.n_axes
            or not self.stacking.pieces[axis_of(reference)]
        ):
            raise ValueError("a transition refers to frames that are not there")
        return 0

    cdef int restore_tail(self, int64_t newest) except -1:
        if self.next_position_of(newest) + self.depth != self.end:
            raise ValueError("there are frames that no transition refers to")
        self.axis = axis_of(newest)
        if self.tail_copy is None:
            self.tail = self.frame(self.end - 1)
        else:
            self.read_stack(self.next_position_of(newest), self.axis, self.tail_copy.data)
            self.tail = self.tail_copy.data
        self.commit()
        return 0
