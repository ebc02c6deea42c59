# LZ4 blocks. The lz4 package writes them; reading is ours, since it needs the GIL and gives only new bytes.
# Needs: arrays.

cdef enum:
    LONG_RUN = 15  # a length of this goes on in the following bytes
    SHORTEST_MATCH = 4
    SHORTEST_MATCH_WORTH_READING = 8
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


cdef bytes quick_to_read(const uint8_t* data, Py_ssize_t size):
    """A block without short matches. Noise has them by chance, and they would take most of the time to read."""
    cdef bytes block = lz4_compress(data[:size], store_size=False)
    cdef Scratch room = scratch(2 * size + 16)
    cdef const uint8_t* at = block
    cdef const uint8_t* end = at + len(block)
    cdef const uint8_t* distance
    cdef uint8_t* out = room.data
    cdef Py_ssize_t literals = 0, length
    cdef uint8_t token
    while True:
        token = at[0]
        at += 1
        length = run_length(token >> 4, &at, end)
        literals += length
        distance = at + length
        if distance == end:
            return room.data[:write_literals(out, data, literals, 0) - room.data]
        at = distance + 2
        length = run_length(token & 15, &at, end)
        if length + SHORTEST_MATCH < SHORTEST_MATCH_WORTH_READING:
            literals += length + SHORTEST_MATCH
            continue
        out = write_literals(out, data, literals, length)
        memcpy(out, distance, 2)
        out = write_run_length(out + 2, length)
        data += literals + length + SHORTEST_MATCH
        literals = 0


cdef inline uint8_t* write_literals(uint8_t* out, const uint8_t* data, Py_ssize_t count, Py_ssize_t match) noexcept:
    out[0] = <uint8_t>(min(count, <Py_ssize_t>LONG_RUN) << 4 | min(match, <Py_ssize_t>LONG_RUN))
    out = write_run_length(out + 1, count)
    memcpy(out, data, count)
    return out + count


cdef inline uint8_t* write_run_length(uint8_t* out, Py_ssize_t length) noexcept:
    length -= LONG_RUN
    while length >= 0:
        out[0] = <uint8_t>min(length, 255)
        out += 1
        length -= 255
    return out
