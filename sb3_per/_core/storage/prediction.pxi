# One picture as the differences between neighbouring rows, each eight of them in as few bits as they need.
# Needs: arrays, transposing.
# These bytes are part of the checkpoint format (docs/file-format.md).

cdef enum:
    LANES = 16  # loops over local arrays of this size become single instructions, whatever the compiler
    PICTURE_HEADER = 8
    OVERREAD = 8  # padding at the end, since bits are read and written in whole words
    MOST_CHANNELS = 0xFFFF


cdef struct Picture:
    uint32_t row  # the bytes in one row of one channel, at least LANES
    uint16_t channels
    uint8_t is_interleaved
    uint8_t is_less_green  # in each three channels, the outer two are stored less the middle one


cdef Picture picture_of(tuple shape, Py_ssize_t nbytes) except *:
    """A guess at a frame's rows and channels. A wrong one costs bytes, but loses nothing."""
    cdef Py_ssize_t row, channels, after = 1, values = math.prod(shape)
    for axis in reversed(range(len(shape) if values else 0)):
        row = shape[axis]
        if row >= LANES:
            before = values // (row * after)
            after *= nbytes // values  # the bytes of a larger number count as channels
            channels = after if after > 1 else math.prod(shape[:max(axis - 1, 0)])
            if channels <= MOST_CHANNELS:
                return Picture(row if before > 1 else LANES, channels, after > 1, False)
            break
        after *= row
    return Picture(LANES, 1, False, False)


# Eight numbers of `width` bits reach their own bytes in three steps: halves, quarters and eighths move apart.
cdef struct Spread:
    uint64_t stays[3]
    uint64_t factor[3]
    uint64_t arrives[3]

cdef Spread SPREADS[9]


cdef void fill_spreads() noexcept:
    cdef int width, step, numbers, start
    for width in range(9):
        for step in range(3):
            numbers = 4 >> step
            for start in range(0, 64, 16 * numbers):
                SPREADS[width].stays[step] |= ((<uint64_t>1 << numbers * width) - 1) << start
            SPREADS[width].factor[step] = <uint64_t>1 << numbers * (8 - width)
            SPREADS[width].arrives[step] = SPREADS[width].stays[step] << 8 * numbers

fill_spreads()


cdef inline void read_eight(const uint8_t* at, int width, uint8_t* out) noexcept nogil:
    """Without a branch, since the width of the next eight cannot be foreseen."""
    cdef const Spread* spread = SPREADS + width
    cdef uint64_t word
    memcpy(&word, at, 8)
    word = word & spread.stays[0] | word * spread.factor[0] & spread.arrives[0]
    word = word & spread.stays[1] | word * spread.factor[1] & spread.arrives[1]
    word = word & spread.stays[2] | word * spread.factor[2] & spread.arrives[2]
    memcpy(out, &word, 8)


cdef inline int write_eight(const uint8_t* numbers, uint8_t* out) noexcept nogil:
    """Their width, which is also how many bytes they take."""
    cdef uint64_t word, bits
    cdef int i, width = 0
    memcpy(&word, numbers, 8)
    bits = word | word >> 32
    bits |= bits >> 16
    bits = (bits | bits >> 8) & 255
    for i in range(8):
        width += bits >> i != 0
    for i in range(2, -1, -1):
        word = word & SPREADS[width].stays[i] | (word & SPREADS[width].arrives[i]) >> (4 >> i) * (8 - width)
    memcpy(out, &word, 8)
    return width


cdef inline uint8_t folded(uint8_t difference) noexcept nogil:
    """0, -1, 1, -2 ... as 0, 1, 2, 3 ..., so that small differences have few bits."""
    return <uint8_t>(difference << 1) ^ <uint8_t>-(difference >> 7)


cdef inline uint8_t unfolded(uint8_t number) noexcept nogil:
    return <uint8_t>(number >> 1) ^ <uint8_t>-(number & 1)


cdef void add_rows(uint8_t* planes, Py_ssize_t size, Py_ssize_t row) noexcept nogil:
    cdef uint8_t[LANES] here, above
    cdef Py_ssize_t i, at = row
    for i in range(row):
        planes[i] = unfolded(planes[i])
    while at + LANES <= size:
        memcpy(here, planes + at, LANES)
        memcpy(above, planes + at - row, LANES)
        for i in range(LANES):
            here[i] = unfolded(here[i]) + above[i]
        memcpy(planes + at, here, LANES)
        at += LANES
    for i in range(at, size):
        planes[i] = unfolded(planes[i]) + planes[i - row]


cdef inline void add_lanes(uint8_t* target, const uint8_t* source, uint8_t flip) noexcept nogil:
    cdef uint8_t[LANES] here, other
    cdef Py_ssize_t i
    memcpy(here, target, LANES)
    memcpy(other, source, LANES)
    for i in range(LANES):
        here[i] = here[i] + (other[i] ^ flip) - flip
    memcpy(target, here, LANES)


cdef void add_green(uint8_t* planes, Py_ssize_t size, Py_ssize_t channels, int sign) noexcept nogil:
    cdef Py_ssize_t i, triple, plane = size // channels
    cdef uint8_t* green
    cdef uint8_t flip = 255 if sign < 0 else 0
    for triple in range(channels // 3):
        green = planes + (3 * triple + 1) * plane
        for i in range(plane // LANES):
            add_lanes(green + i * LANES - plane, green + i * LANES, flip)
            add_lanes(green + i * LANES + plane, green + i * LANES, flip)
        for i in range(plane - plane % LANES, plane):
            green[i - plane] += sign * green[i]
            green[i + plane] += sign * green[i]


cdef bytes predicted(const uint8_t* frame, Py_ssize_t size, Picture picture):
    cdef Py_ssize_t i, row = picture.row, pairs = size // 16
    cdef Scratch copy = scratch(size), errors = scratch(size), block = scratch(PICTURE_HEADER + pairs + size + OVERREAD)
    cdef uint8_t* planes = copy.data
    cdef uint8_t* numbers = errors.data
    cdef uint8_t* out = block.data + PICTURE_HEADER + pairs
    cdef int low, high
    if picture.is_interleaved:
        transpose(frame, planes, size // picture.channels, picture.channels, 1)
    else:
        memcpy(planes, frame, size)
    if picture.is_less_green:
        add_green(planes, size, picture.channels, -1)
    for i in range(row):
        numbers[i] = folded(planes[i])
    for i in range(row, size):
        numbers[i] = folded(planes[i] - planes[i - row])

    memcpy(block.data, &picture, PICTURE_HEADER)
    for i in range(pairs):
        low = write_eight(numbers + 16 * i, out)
        high = write_eight(numbers + 16 * i + 8, out + low)
        block.data[PICTURE_HEADER + i] = low | high << 4
        out += low + high
    memcpy(out, numbers + 16 * pairs, size % 16)
    memset(out + size % 16, 0, OVERREAD)
    return block.data[:out + size % 16 + OVERREAD - block.data]


cdef bint read_predicted(const uint8_t* block, Py_ssize_t nbytes, uint8_t* out, Py_ssize_t size,
                         uint8_t* room) noexcept nogil:
    """Whether the block is well formed and fills `size` bytes exactly. `room` has as many, to work in."""
    cdef Py_ssize_t i, pairs = size // 16, left = nbytes - PICTURE_HEADER - pairs - size % 16 - OVERREAD
    cdef Picture picture
    cdef int low, high
    if left < 0:
        return False
    memcpy(&picture, block, PICTURE_HEADER)
    if not LANES <= picture.row <= size or picture.channels == 0 or size % picture.channels:
        return False
    cdef uint8_t* planes = room if picture.is_interleaved else out
    cdef const uint8_t* at = block + PICTURE_HEADER + pairs
    cdef const uint8_t* end = at + left
    for i in range(pairs):
        low = block[PICTURE_HEADER + i] & 15
        high = block[PICTURE_HEADER + i] >> 4
        if low > 8 or high > 8 or low + high > end - at:
            return False
        read_eight(at, low, planes + 16 * i)
        read_eight(at + low, high, planes + 16 * i + 8)
        at += low + high
    memcpy(planes + 16 * pairs, at, size % 16)

    add_rows(planes, size, picture.row)
    if picture.is_less_green:
        add_green(planes, size, picture.channels, 1)
    if picture.is_interleaved:
        transpose(planes, out, picture.channels, size // picture.channels, 1)
    return at == end
