# Observations to be read. They are listed with the GIL, so that they can be copied and unpacked without it.
# Needs: arrays, storage/, shifter.

cdef enum:
    # A smaller read keeps the GIL: it takes microseconds, and getting the GIL back can take milliseconds.
    LEAST_BYTES_WITHOUT_GIL = 256 * 1024


cdef struct Stack:
    void* log  # NULL for zeros
    int64_t position
    uint8_t* out
    int axis


cdef int read_stacks(const Stack* stacks, Py_ssize_t count, Stacking stacking, Shifter shifter=None,
                     Py_ssize_t stacks_per_shift=1) except -1:
    cdef Unpacker unpacker = Unpacker.__new__(Unpacker)
    if count * stacking.nbytes < LEAST_BYTES_WITHOUT_GIL:
        return copy_stacks(stacks, count, stacking, unpacker, shifter, stacks_per_shift)
    with nogil:
        copy_stacks(stacks, count, stacking, unpacker, shifter, stacks_per_shift)
    return 0


cdef int copy_stacks(const Stack* stacks, Py_ssize_t count, Stacking stacking, Unpacker unpacker, Shifter shifter,
                     Py_ssize_t stacks_per_shift) except -1 nogil:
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
        if shifter is not None and i % stacks_per_shift == 0:
            shifter.draw()
        if stack.log == NULL:
            memset(stack.out, 0, stacking.nbytes)
            continue
        if shifter is not None and copy_shifted(stack, stacking, shifter):
            frames = NULL
            continue
        earlier = frames
        shared = 0 if frames == NULL else frames_in_common(stacks, i, depth)
        frames = stacking.room_for_frames(stack.out, stack.axis) if shifter is None else shifter.room.data
        if shared:
            memmove(frames, earlier + (depth - shared) * frame_bytes, shared * frame_bytes)
        (<FrameLog>stack.log).read(stack.position + shared, depth - shared, frames + shared * frame_bytes, unpacker)
        stacking.join(frames, stack.axis, stack.out)
        if shifter is not None:
            shifter.move(frames if stacking.is_leading(stack.axis) else stack.out, stack.out, shifter.planes)
    return 0


cdef inline bint copy_shifted(const Stack* stack, Stacking stacking, Shifter shifter) except -1 nogil:
    """Frames that lie in memory as whole pictures are shifted by the copy itself. False for any others."""
    cdef Py_ssize_t i
    if (<FrameLog>stack.log).pool is None or not stacking.is_leading(stack.axis) or shifter.planes % stacking.depth:
        return False
    for i in range(stacking.depth):
        shifter.move((<FrameLog>stack.log).pooled_frame(stack.position + i), stack.out + i * stacking.frame_bytes,
                     shifter.planes // stacking.depth)
    return True


cdef inline Py_ssize_t frames_in_common(const Stack* stacks, Py_ssize_t i, Py_ssize_t depth) noexcept nogil:
    if i == 0 or stacks[i].log != stacks[i - 1].log:
        return 0
    cdef int64_t distance = stacks[i].position - stacks[i - 1].position
    return depth - distance if 0 <= distance < depth else 0
