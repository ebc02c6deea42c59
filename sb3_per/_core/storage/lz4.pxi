# LZ4 blocks. The lz4 package writes them; reading is ours, since it needs the GIL and gives only new bytes.
# Needs: nothing.

cdef enum:
    LONG_RUN = 15  # a length of this goes on in the following bytes
    SHORTEST_MATCH = 4
    STRIDE = 16  # a copy of this size is one instruction, so short runs overshoot where there is room

cdef object lz4_compress = lz4.block.compress


cdef inline Py_ssize_t run_length(Py_ssize_t length, const uint8_t** at, const uint8_t* end) noexcept nogil:
    cdef uint8_t more = 255 if length == LONG_RUN else 0
    while more == 255 and at[0] < end:
        more = at[0][0]
        at[0] += 1
        length += more
    return length


cdef bint read_lz4(const uint8_t* at, Py_ssize_t size, uint8_t* start, Py_ssize_t room) noexcept nogil:
    """Whether the block is well formed and fills `room` exactly."""
    cdef const uint8_t* end = at + size
    cdef const uint8_t* match
    cdef uint8_t* out = start
    cdef uint8_t* full = start + room
    cdef Py_ssize_t length, distance, taken
    cdef uint8_t token
    while at < end:
        token = at[0]
        at += 1
        length = run_length(token >> 4, &at, end)
        if length <= STRIDE and end - at >= STRIDE and full - out >= STRIDE:
            memcpy(out, at, STRIDE)
        elif length <= end - at and length <= full - out:
            memcpy(out, at, length)
        else:
            return False
        at += length
        out += length
        if end - at < 2:
            return at == end and out == full

        distance = at[0] | at[1] << 8
        at += 2
        length = run_length(token & 15, &at, end) + SHORTEST_MATCH
        if not 0 < distance <= out - start or length > full - out:
            return False
        match = out - distance
        if distance >= STRIDE and length <= 2 * STRIDE and full - out >= 2 * STRIDE:
            memcpy(out, match, STRIDE)
            memcpy(out + STRIDE, match + STRIDE, STRIDE)
            out += length
        elif distance == 1:
            memset(out, match[0], length)
            out += length
        else:
            while length:  # a match may overlap what it writes, and so repeat
                taken = min(length, out - match)
                memcpy(out, match, taken)
                out += taken
                length -= taken
    return False
