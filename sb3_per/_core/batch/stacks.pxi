# Observations to be read. They are listed with the GIL, so that they can be copied and unpacked without it.
# Needs: arrays, storage/.

cdef enum:
    # A smaller read keeps the GIL: it takes microseconds, and getting the GIL back can take milliseconds.
    LEAST_BYTES_WITHOUT_GIL = 256 * 1024


cdef struct Stack:
    void* log  # NULL for zeros
    int64_t position
    uint8_t* out
    int axis


cdef int read_stacks(const Stack* stacks, Py_ssize_t count, Stacking stacking) except -1:
    cdef Unpacker unpacker = Unpacker.__new__(Unpacker)
    if count * stacking.nbytes < LEAST_BYTES_WITHOUT_GIL:
        return copy_stacks(stacks, count, stacking, unpacker)
    with nogil:
        copy_stacks(stacks, count, stacking, unpacker)
    return 0


cdef int copy_stacks(const Stack* stacks, Py_ssize_t count, Stacking stacking, Unpacker unpacker) except -1 nogil:
    """Frames that a stack shares with the one before it are fetched once."""
    cdef Py_ssize_t depth = stacking.depth, frame_bytes = stacking.frame_bytes, i, shared
    cdef Py_ssize_t lead = 2 if stacking.nbytes > PAGE else 2 * LOOKAHEAD
    cdef const Stack* stack
    cdef uint8_t* frames = NULL
    cdef uint8_t* earlier
    for i in range(-lead, count):
        if i + lead < count and stacks[i + lead].log != NULL:
            shared = frames_in_common(stacks, i + lead, depth)
            (<FrameLog>stacks[i + lead].log).prefetch_frames(stacks[i + lead].position + shared, depth - shared)
        if i < 0:
            continue
        stack = stacks + i
        if stack.log == NULL:
            memset(stack.out, 0, stacking.nbytes)
            continue
        shared = frames_in_common(stacks, i, depth)
        earlier, frames = frames, stacking.room_for_frames(stack.out, stack.axis)
        if shared:
            memmove(frames, earlier + (depth - shared) * frame_bytes, shared * frame_bytes)
        (<FrameLog>stack.log).read(stack.position + shared, depth - shared, frames + shared * frame_bytes, unpacker)
        stacking.join(frames, stack.axis, stack.out)
    return 0


cdef inline Py_ssize_t frames_in_common(const Stack* stacks, Py_ssize_t i, Py_ssize_t depth) noexcept nogil:
    if i == 0 or stacks[i].log != stacks[i - 1].log:
        return 0
    cdef int64_t distance = stacks[i].position - stacks[i - 1].position
    return depth - distance if 0 <= distance < depth else 0
