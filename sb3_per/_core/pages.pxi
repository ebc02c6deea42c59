# An array that grows without moving what it holds.
# Needs: arrays.

cdef extern from *:
    """
    #ifdef _MSC_VER
    #include <intrin.h>
    static __inline int sb3_per_top_bit(uint32_t number) {
        unsigned long bit;
        _BitScanReverse(&bit, number);
        return (int)bit;
    }
    #else
    #define sb3_per_top_bit(number) (31 ^ __builtin_clz(number))
    #endif
    #ifdef SB3_PER_CHECK_BOUNDS
    #define sb3_per_check_bounds(index, size) ((size_t)(index) < (size_t)(size) ? (void)0 : abort())
    #else
    #define sb3_per_check_bounds(index, size) ((void)0)
    #endif
    """
    int top_bit "sb3_per_top_bit"(uint32_t number) noexcept nogil
    void check_bounds "sb3_per_check_bounds"(Py_ssize_t index, Py_ssize_t size) noexcept nogil

cdef enum:
    FIRST_PAGE = 16  # items


@cython.final
@cython.internal
@cython.no_gc_clear  # an owner may read its items while it is being destroyed
cdef class Pages:
    """Up to `limit` items, zeroed. Each page holds as many as all before it, so an index's top bit names its page.

    The system gives a page its memory only as it is written.
    """

    cdef size_t origins[32]  # where item 0 would be, if the page reached back that far
    cdef tuple arrays
    cdef Py_ssize_t item_bytes, limit, size, room

    def __cinit__(self, Py_ssize_t item_bytes, Py_ssize_t limit):
        self.item_bytes = item_bytes
        self.limit = limit
        self.arrays = ()

    cdef inline uint8_t* at(self, Py_ssize_t index) noexcept nogil:
        check_bounds(index, self.size)
        return <uint8_t*>(self.origins[top_bit(<uint32_t>index | (FIRST_PAGE - 1))] + index * self.item_bytes)

    cdef int reserve(self, Py_ssize_t size) except -1:
        cdef Py_ssize_t stop
        cdef size_t start
        if size > self.limit:
            raise ValueError(f"there is no room for {size} items")
        while self.room < size:
            stop = min(max(2 * self.room, FIRST_PAGE), self.limit)
            page = np.zeros((stop - self.room) * self.item_bytes + CACHE_LINE, UINT8)
            self.arrays += (page,)
            start = (<size_t>view_of(page).data + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
            self.origins[top_bit(<uint32_t>self.room | (FIRST_PAGE - 1))] = start - self.room * self.item_bytes
            self.room = stop
        self.size = max(self.size, size)
        return 0

    cdef inline Py_ssize_t nbytes(self) noexcept:
        return self.size * self.item_bytes
