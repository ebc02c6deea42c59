# Images moved by a few pixels at random, with their edges repeated to fill the gap.
# Needs: arrays, selection/.

cdef void fill_side(uint8_t* image, Py_ssize_t rows, Py_ssize_t width, Py_ssize_t pixel,
                    Py_ssize_t right) noexcept nogil:
    """Repeat each row's edge pixel over the gap that a move to the right has left. A narrow gap takes one store."""
    cdef Py_ssize_t row, column, gap = max(right, -right), line = width * pixel
    cdef const uint8_t* edge = image + (right if right > 0 else width - 1 + right) * pixel
    cdef uint64_t word, mask = 0
    if pixel == 1 and 0 < gap <= 8 <= width:
        memset(<uint8_t*>&mask + (0 if right > 0 else 8 - gap), 1, gap)
        image += 0 if right > 0 else width - 8
        for row in range(rows):
            memcpy(&word, image + row * line, 8)
            word = word & ~(255 * mask) | edge[row * line] * mask
            memcpy(image + row * line, &word, 8)
    else:
        for column in range(0 if right > 0 else width - gap, gap if right > 0 else width):
            for row in range(rows):
                memcpy(image + row * line + column * pixel, edge + row * line, pixel)


@cython.final
cdef class Shifter:
    """For images of `planes` pictures one after the other, all of which move alike."""

    cdef Py_ssize_t planes, height, width, pixel, nbytes  # `pixel` is the bytes of one
    cdef Py_ssize_t most, down, right
    cdef object bit_generator
    cdef BitGenerator* generator
    cdef Scratch room  # for one image

    def __cinit__(self, tuple shape not None, int most, bit_generator):
        self.planes, self.height, self.width, self.pixel = shape
        if min(shape) < 1 or most < 0:
            raise ValueError(f"cannot shift images of shape {shape} by {most}")
        self.nbytes = np.prod(shape, dtype=object)
        self.most = most
        self.bit_generator = bit_generator
        self.generator = <BitGenerator*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
        self.room = scratch(self.nbytes)

    cdef inline Py_ssize_t random_distance(self, Py_ssize_t side) noexcept nogil:
        cdef Py_ssize_t distance = <Py_ssize_t>(random_fraction(self.generator) * (2 * self.most + 1)) - self.most
        return min(max(distance, 1 - side), side - 1)

    cdef inline void draw(self) noexcept nogil:
        self.down = self.random_distance(self.height)
        self.right = self.random_distance(self.width)

    cdef void move(self, const uint8_t* source, uint8_t* target, Py_ssize_t planes) noexcept nogil:
        """One move of all the bytes puts every pixel in place but those at the edges. It may be done in place."""
        cdef Py_ssize_t down = self.down, height = self.height, line = self.width * self.pixel, rows = planes * height
        cdef Py_ssize_t distance = down * line + self.right * self.pixel
        cdef Py_ssize_t plane, row, edge = down if down > 0 else height - 1 + down
        memmove(target + max(distance, 0), source + max(-distance, 0), rows * line - max(distance, -distance))
        fill_side(target, rows, self.width, self.pixel, self.right)
        for plane in range(planes):
            for row in range(0 if down > 0 else edge + 1, edge if down > 0 else height):
                memcpy(target + (plane * height + row) * line, target + (plane * height + edge) * line, line)

    def apply(self, images, const int64_t[::1] groups not None):
        """Shift images in place. Those with the same number in `groups` move alike."""
        cdef View view = exactly(images, UINT8, groups.shape[0] * self.nbytes)
        cdef Py_ssize_t i, n_drawn = 0
        cdef Scratch room = scratch(2 * groups.shape[0] * sizeof(Py_ssize_t))
        cdef Py_ssize_t* distances = <Py_ssize_t*>room.data
        if view.buffer.readonly:
            raise ValueError("cannot shift read-only images")
        for i in range(groups.shape[0]):
            if not 0 <= groups[i] < groups.shape[0]:
                raise IndexError("groups are numbered from 0, and there are no more of them than images")
            while n_drawn <= groups[i]:
                self.draw()
                distances[2 * n_drawn] = self.down
                distances[2 * n_drawn + 1] = self.right
                n_drawn += 1
            self.down = distances[2 * groups[i]]
            self.right = distances[2 * groups[i] + 1]
            self.move(view.data + i * self.nbytes, view.data + i * self.nbytes, self.planes)
