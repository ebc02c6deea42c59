# Random numbers from NumPy's generator, and slots drawn with them.
# Needs: tree.

cdef struct BitGenerator:  # NumPy's bitgen_t
    void* state
    void* next_uint64
    void* next_uint32
    double (*next_double)(void* state) noexcept nogil


cdef inline double random_fraction(BitGenerator* generator) noexcept nogil:
    return generator.next_double(generator.state)


cdef void draw_from(Tree tree, int64_t size, Py_ssize_t count, BitGenerator* generator,
                    int64_t* slots, double* probabilities) noexcept:
    """Stratified draws from `tree`, or evenly from `size` slots if it is None."""
    cdef double total = size if tree is None else tree.root()
    cdef double stratum = total / count
    cdef Py_ssize_t i
    for i in range(count):
        probabilities[i] = (i + random_fraction(generator)) * stratum
    if tree is None:
        for i in range(count):
            slots[i] = min(<int64_t>probabilities[i], size - 1)
            probabilities[i] = 1 / total
    else:
        tree.descend(count, probabilities, slots)
        for i in range(count):
            probabilities[i] = tree.get(slots[i]) / total
