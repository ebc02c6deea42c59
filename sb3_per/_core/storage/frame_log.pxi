# The frames of one writer and one observation key, in the order they came.
# Needs: arrays, stacking, packing, pool.

cdef enum:
    LARGEST_CHUNK = 256 * 1024
    SMALL_CHUNK = 2048  # below this, the list of chunks costs more than they save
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
    Packing packing


cdef inline Chunk in_memory(uint8_t* data, Py_ssize_t size) noexcept:
    return Chunk(data=data, segment=NULL, offset=0, size=<uint32_t>size, packing=UNPACKED)


cdef int frames_are_gone() except -1 with gil:
    raise IndexError("the frames of this transition are gone")


cdef int chunk_shift(Py_ssize_t frame_bytes, int64_t frames_per_writer, bint compress) noexcept:
    """log2 of the frames in a chunk. A log wastes up to two chunks, so short logs get small ones."""
    cdef int shift = 0
    frame_bytes = max(frame_bytes, 1)  # a Dict may have an empty part
    cdef int64_t whole = frames_per_writer * frame_bytes
    cdef int64_t goal = max(min(whole // 32, LARGEST_CHUNK), min(whole // 8, SMALL_CHUNK), SMALLEST_CHUNK)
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
    cdef bint compress
    cdef object files  # None unless on disk
    cdef Pool pool  # None if chunks are sealed
    cdef Py_ssize_t pooled_size  # of the chunks that are the pool's; -1 if none is
    cdef Py_ssize_t frame_bytes, depth
    cdef int shift
    # Chunk number n is chunks[n - origin]. Those from `first` up to `past` exist.
    cdef Chunk* chunks
    cdef int64_t origin, first, past, room
    cdef uint8_t* open_chunk  # the last one's data: with thousands of envs, the lists are not in the cache
    cdef int64_t sealed  # chunks before this one are in their final form
    cdef int64_t end, committed_end
    cdef int axis, committed_axis
    # The newest next_obs, which the last frames hold. While staging it may point into the caller's array.
    cdef const uint8_t* tail
    cdef const uint8_t* committed_tail
    cdef Scratch tail_copy  # None if it is a single frame that stays where it is, and while parked
    cdef bint is_parked
    cdef int64_t chunk_bytes  # outside the pool
    cdef int64_t sealed_frames, sealed_bytes  # of all time, on disk too

    def __cinit__(self, Stacking stacking not None, bint compress, files, Pool pool, int shift):
        self.stacking = stacking
        self.compress = compress
        self.files = files
        self.frame_bytes = stacking.frame_bytes
        self.depth = stacking.depth
        self.pool = pool
        self.pooled_size = -1 if pool is None else pool.chunk_bytes
        self.shift = shift
        self.axis = self.committed_axis = stacking.likely_axis
        self.is_parked = True

    def __dealloc__(self):
        cdef int64_t number
        for number in range(self.first, self.past):
            if self.chunk(number).size != self.pooled_size:
                free(self.chunk(number).data)
        free(self.chunks)

    cdef inline Chunk* chunk(self, int64_t number) noexcept nogil:
        return self.chunks + (number - self.origin)

    cdef inline uint8_t* frame(self, int64_t position) noexcept nogil:
        """Only in the last chunk, while that is open."""
        return self.open_chunk + (position & ((1 << self.shift) - 1)) * self.frame_bytes

    cdef inline int64_t next_position_of(self, int64_t reference) noexcept nogil:
        return position_of(reference) + (self.depth if is_apart(reference) else 1)

    cdef inline int64_t start_of(self, int64_t reference, bint following) noexcept nogil:
        return self.next_position_of(reference) if following else position_of(reference)

    cdef int64_t nbytes(self) noexcept:
        return self.chunk_bytes + self.room * sizeof(Chunk) + (self.tail_copy is not None) * self.stacking.nbytes

    # Writing

    cdef inline int add_chunk(self) except -1:
        cdef int64_t count = self.past - self.first
        cdef Py_ssize_t size = self.frame_bytes << self.shift
        cdef void* grown
        if self.past - self.origin == self.room:
            if count + count // 8 >= self.room:
                grown = realloc(self.chunks, (count + count // 4 + 4) * sizeof(Chunk))
                if grown == NULL:
                    raise MemoryError("the replay buffer could not grow its list of frames")
                self.chunks = <Chunk*>grown
                self.room = count + count // 4 + 4
            memmove(self.chunks, self.chunk(self.first), count * sizeof(Chunk))
            self.origin = self.first
        self.open_chunk = self.take(size)
        self.chunk(self.past)[0] = in_memory(self.open_chunk, size)
        self.past += 1
        return 0

    cdef inline uint8_t* take(self, Py_ssize_t size) except NULL:
        if size == self.pooled_size:
            return self.pool.take()
        cdef uint8_t* data = <uint8_t*>allocate(size)
        self.chunk_bytes += size + ALLOCATION_OVERHEAD
        return data

    cdef inline void drop(self, Chunk* chunk) noexcept:
        if chunk.data == NULL:
            (<Segment>chunk.segment).live -= 1
        elif chunk.size == self.pooled_size:
            self.pool.give_back(chunk.data)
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

    cdef inline void prefetch_release(self, int64_t reference) noexcept:
        if self.first < self.next_position_of(reference) >> self.shift:
            prefetch(self.chunk(self.first))

    cdef inline void prefetch_end(self) noexcept:
        """What the next step is compared with, and where it goes."""
        cdef uint8_t* room = self.frame(self.end)
        cdef Py_ssize_t line
        prefetch(self.tail)
        if self.end < self.past << self.shift:
            for line in range(min(self.frame_bytes, 2 * PAGE) // CACHE_LINE + 1):
                prefetch(room + line * CACHE_LINE)
        else:
            prefetch(self.chunk(self.past))

    cdef inline bint ends_with(self, const uint8_t* obs) noexcept:
        return self.tail != NULL and memcmp(self.tail, obs, self.stacking.nbytes) == 0

    cdef inline int64_t stage(self, const uint8_t* obs, const uint8_t* next_obs, bint has_obs) except -1:
        """Append the frames that the log lacks, and return the reference. `has_obs` is `ends_with(obs)`."""
        if self.depth == 1:  # the same as below, without the work
            self.append(obs, not has_obs)
            self.append(next_obs, 1)
            self.tail = <const uint8_t*>self.frame(self.end - 1) if self.tail_copy is None else next_obs
            return reference_to(self.end - 2, 0, False)
        cdef int axis = self.stacking.axis_of_overlap(obs, next_obs, self.axis)
        cdef bint apart = axis < 0
        cdef Py_ssize_t shared = 0 if apart else self.depth - 1
        if not apart and axis != self.axis:
            self.axis = axis
            has_obs = False
        if not has_obs:
            self.append(self.stacking.frames_of(obs, self.axis, self.stacking.first), self.depth)
        cdef int64_t position = self.end - self.depth
        cdef const uint8_t* frames = self.stacking.frames_of(next_obs, self.axis, self.stacking.second)
        self.append(frames + shared * self.frame_bytes, self.depth - shared)
        self.tail = next_obs
        return reference_to(position, self.axis, apart)

    cdef inline void commit(self) noexcept:
        if self.tail_copy is not None and self.tail != NULL and self.tail != self.tail_copy.data:
            memcpy(self.tail_copy.data, self.tail, self.stacking.nbytes)
            self.tail = self.tail_copy.data
        self.committed_end = self.end
        self.committed_axis = self.axis
        self.committed_tail = self.tail

    cdef void roll_back(self) noexcept:
        self.end = self.committed_end
        self.axis = self.committed_axis
        self.tail = self.committed_tail
        while self.past > self.first and (self.past - 1) << self.shift >= self.end:
            self.past -= 1
            self.drop(self.chunk(self.past))
        if self.past > self.first:
            self.open_chunk = self.chunk(self.past - 1).data

    cdef inline void release(self, int64_t reference) noexcept:
        """Free what only this transition, the writer's oldest, still needed."""
        cdef int64_t needed = self.next_position_of(reference)
        if needed + self.depth == self.end:  # it was the newest too
            needed = self.end = self.committed_end = self.past << self.shift
            self.tail = self.committed_tail = NULL
        while self.first < needed >> self.shift:
            self.drop(self.chunk(self.first))
            self.first += 1
        self.sealed = max(self.sealed, self.first)

    cdef int cut(self, int64_t stop) except -1:
        """Forget the frames from position `stop` on, or fail with all of them still there."""
        cdef int64_t number = stop >> self.shift
        cdef Py_ssize_t count = stop - (number << self.shift), size = self.frame_bytes << self.shift
        cdef Scratch frames
        cdef Chunk reopened
        if self.is_parked:
            self.wake()
        cdef int64_t end = self.end
        if count and number < self.sealed:  # later frames go into this chunk, so it must be raw and in memory
            frames = scratch(count * self.frame_bytes)
            self.read(stop - count, count, frames.data, Unpacker())
            if self.end != end:  # a signal handler added steps during the read
                return 0
            reopened = in_memory(self.take(size), size)
            memcpy(reopened.data, frames.data, count * self.frame_bytes)
            self.drop(self.chunk(number))
            self.chunk(number)[0] = reopened
        self.sealed = min(self.sealed, number)
        self.committed_end = stop
        self.committed_tail = NULL
        self.roll_back()
        return 0

    cdef inline int seal(self) except -1:
        """Compress full chunks and move them to disk. After a failure it can simply be called again."""
        while (self.compress or self.files is not None) and self.sealed < self.committed_end >> self.shift:
            self.seal_next(self.packed(self.sealed, 1 << self.shift))
        return 0

    cdef tuple packed(self, int64_t number, Py_ssize_t count):
        if not self.compress:
            return UNPACKED, None
        return pack(self.chunk(number).data, count, self.frame_bytes, self.stacking.pictures[self.axis])

    cdef int seal_next(self, tuple packing_and_bytes) except -1:
        cdef bytes packed = packing_and_bytes[1]
        cdef int64_t number = self.sealed
        cdef Chunk final = self.chunk(number)[0]
        cdef Segment segment
        if packed is not None:
            final.size = <uint32_t>len(packed)
            final.packing = packing_and_bytes[0]
        if self.files is not None:
            segment, final.offset = self.files.write(packed or final.data[:final.size], 1 << self.shift)
            if number != self.sealed:  # a signal handler added steps during the write
                return 0
            final.data = NULL
            final.segment = <void*>segment
            segment.live += 1
        elif packed is not None:
            final.data = self.take(final.size)
            memcpy(final.data, <const char*>packed, final.size)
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
            packing, packed = self.packed(self.past - 1, count)
            if packed is None:
                self.replace_last(self.chunk(self.past - 1).data, count * self.frame_bytes, count * self.frame_bytes)
            else:
                self.replace_last(packed, len(packed), len(packed))
                self.chunk(self.past - 1).packing = packing
        self.tail = self.committed_tail = NULL
        self.tail_copy = None
        self.is_parked = True
        return 0

    cdef int wake(self) except -1:
        cdef Py_ssize_t count = self.open_frames()
        cdef Scratch frames
        if self.depth > 1 or self.compress or self.files is not None:
            self.tail_copy = scratch(self.stacking.nbytes)
        if count:
            frames = scratch(count * self.frame_bytes)
            self.read(self.end - count, count, frames.data, Unpacker())
            self.replace_last(frames.data, count * self.frame_bytes, self.frame_bytes << self.shift)
        self.is_parked = False
        return 0

    cdef int replace_last(self, const uint8_t* content, Py_ssize_t nbytes, Py_ssize_t room) except -1:
        cdef Chunk last = in_memory(self.take(room), room)
        memcpy(last.data, content, nbytes)
        self.drop(self.chunk(self.past - 1))
        self.chunk(self.past - 1)[0] = last
        self.open_chunk = last.data
        return 0

    # Reading

    cdef inline int check_held(self, int64_t number) except -1 nogil:
        """A signal handler can add steps, and so evict, while a file is being read."""
        return 0 if self.first <= number < self.past else frames_are_gone()

    cdef inline const uint8_t* pooled_frame(self, int64_t position) except NULL nogil:
        self.check_held(position >> self.shift)
        return self.chunk(position >> self.shift).data + (position & ((1 << self.shift) - 1)) * self.frame_bytes

    cdef inline int fetch(self, int64_t number, Py_ssize_t start, Py_ssize_t size, uint8_t* out) except -1 nogil:
        self.check_held(number)
        if self.chunk(number).data == NULL:
            return self.fetch_from_disk(self.chunk(number), start, size, out)
        memcpy(out, self.chunk(number).data + start, size)
        return 0

    cdef int fetch_from_disk(self, Chunk* chunk, Py_ssize_t start, Py_ssize_t size, uint8_t* out) except -1 with gil:
        cdef bytes data = self.files.read(<Segment>chunk.segment, chunk.offset + start, size)
        if len(data) != size:
            raise OSError("one of the replay buffer's working files was cut short by something else")
        memcpy(out, <const char*>data, size)
        return 0

    cdef const uint8_t* stored(self, int64_t number, int64_t start, int64_t stop, Room* room) except NULL nogil:
        """Bytes of a packed chunk. Only those on disk are copied to `room`."""
        self.check_held(number)
        if not start <= stop <= self.chunk(number).size:
            damaged()
        if self.chunk(number).data != NULL:
            return self.chunk(number).data + start
        grow(room, stop - start)
        self.fetch(number, start, stop - start, room.data)
        return room.data

    cdef int unpack(self, int64_t number, Py_ssize_t within, Py_ssize_t count, uint8_t* out,
                    Unpacker unpacker) except -1 nogil:
        cdef Py_ssize_t i, size = self.chunk(number).size
        cdef int64_t start, stop
        cdef const uint8_t* starts
        cdef Packing packing = self.chunk(number).packing
        if packing != AS_PATCHES:
            starts = self.stored(number, 4 * within, 4 * (within + count + 1), &unpacker.table)
            start = read_uint32(starts)
            stop = read_uint32(starts + 4 * count)
            return unpacker.read_alone(packing, starts, self.stored(number, start, stop, &unpacker.fetched),
                                       stop - start, count, self.frame_bytes, out)
        if unpacker.log != <void*>self or unpacker.chunk != number or unpacker.n_read > within:
            unpacker.open(self.stored(number, 0, size, &unpacker.fetched), size, 1 << self.shift, self.frame_bytes)
            unpacker.log = <void*>self
            unpacker.chunk = number
        while unpacker.n_read < within:
            unpacker.next_frame(NULL)
        for i in range(count):
            unpacker.next_frame(out + i * self.frame_bytes)
        return 0

    cdef inline int read(self, int64_t position, Py_ssize_t count, uint8_t* out, Unpacker unpacker) except -1 nogil:
        cdef Py_ssize_t within, taken
        while count:
            self.check_held(position >> self.shift)
            within = position & ((1 << self.shift) - 1)
            taken = min(count, (1 << self.shift) - within)
            if self.chunk(position >> self.shift).packing == UNPACKED:
                self.fetch(position >> self.shift, within * self.frame_bytes, taken * self.frame_bytes, out)
            else:
                self.unpack(position >> self.shift, within, taken, out, unpacker)
            out += taken * self.frame_bytes
            position += taken
            count -= taken
        return 0

    cdef inline void prefetch_frames(self, int64_t position, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t within = position & ((1 << self.shift) - 1), page, nbytes
        cdef Chunk* chunk
        if not self.first <= position >> self.shift < self.past:
            return
        chunk = self.chunk(position >> self.shift)
        if chunk.data == NULL:
            return
        if chunk.packing == UNPACKED:
            nbytes = min(count, (1 << self.shift) - within) * self.frame_bytes
        else:
            within = 0
            nbytes = chunk.size if chunk.packing == AS_PATCHES else 1
        prefetch_start(chunk.data + within * self.frame_bytes, nbytes)
        for page in range(1, min(nbytes // PAGE, 16) + 1):  # the processor does not read ahead across pages
            prefetch(chunk.data + within * self.frame_bytes + page * PAGE - 1)

    # Checkpoints, in which positions count from the first frame held

    cdef inline int64_t saved_reference(self, int64_t reference) noexcept:
        return reference - reference_to(self.first << self.shift, 0, False)

    @property
    def n_blocks(self):
        return self.past - self.first

    def block(self, int64_t index):
        """(frames, `Packing`, bytes) of one chunk."""
        if not 0 <= index < self.past - self.first:
            raise IndexError(index)
        cdef int64_t number = self.first + index
        cdef Py_ssize_t count = min(1 << self.shift, self.end - (number << self.shift))
        cdef Chunk chunk = self.chunk(number)[0]
        if number >= self.sealed and chunk.packing == UNPACKED:
            packing, packed = self.packed(number, count)
            if packed is not None:
                return count, packing, packed
        cdef bytearray data = bytearray(count * self.frame_bytes if chunk.packing == UNPACKED else chunk.size)
        self.fetch(number, 0, len(data), data)
        return count, chunk.packing, data

    def restore_block(self, int64_t count, int packing, bytes data not None):
        cdef Scratch frames
        if self.is_parked:
            self.wake()
        if packing == UNPACKED:
            if not 0 < count <= LARGEST_CHUNK or len(data) != count * self.frame_bytes:
                raise ValueError("a block of frames has the wrong size")
            self.append(data, count)
        elif not self.compress or not 0 < count <= 2 * SMALLEST_PACKED_CHUNK or len(data) > count * self.frame_bytes:
            raise ValueError("a block of compressed frames has the wrong size or is out of place")
        elif count == 1 << self.shift and self.end == self.past << self.shift:
            unpack_all(packing, data, count, self.frame_bytes, NULL)  # once checked, it need not be packed again
            self.add_chunk()
            self.end += count
            self.seal_next((packing, data))
        else:
            frames = scratch(count * self.frame_bytes)
            unpack_all(packing, data, count, self.frame_bytes, frames.data)
            self.append(frames.data, count)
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

    cdef int restore_tail(self, int64_t newest, bint may_have_more) except -1:
        cdef uint8_t* frames
        if self.next_position_of(newest) + self.depth != self.end and not may_have_more:
            raise ValueError("there are frames that no transition refers to")
        self.axis = axis_of(newest)
        if self.tail_copy is None:
            self.tail = self.frame(self.end - 1)
        else:
            frames = self.stacking.room_for_frames(self.tail_copy.data, self.axis)
            self.read(self.end - self.depth, self.depth, frames, Unpacker())
            self.stacking.join(frames, self.axis, self.tail_copy.data)
            self.tail = self.tail_copy.data
        self.commit()
        return 0


cdef inline void prefetch_log(void* log) noexcept:
    cdef int line
    for line in range(4):
        prefetch(<uint8_t*>log + line * CACHE_LINE)
