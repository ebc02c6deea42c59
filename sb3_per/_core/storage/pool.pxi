# Memory for chunks of one size that stay as they are written.
# Needs: arrays.

cdef enum:
    LARGEST_SLAB = 64 * 1024 * 1024


@cython.final
@cython.internal
@cython.no_gc
cdef class Pool:
    """Chunks are cut from large arrays, for which NumPy asks for huge pages. With small pages, a random read spends
    most of its time translating the address. The system gives a slab its memory only as it is written.
    """

    cdef Py_ssize_t chunk_bytes, n_cut
    cdef list slabs
    cdef uint8_t* uncut
    cdef uint8_t* end
    cdef uint8_t* spare  # each spare chunk starts with the address of the next

    def __cinit__(self, Py_ssize_t chunk_bytes):
        self.chunk_bytes = chunk_bytes
        self.slabs = []

    cdef inline uint8_t* take(self) except NULL:
        cdef uint8_t* chunk = self.spare
        if chunk != NULL:
            memcpy(&self.spare, chunk, sizeof(chunk))
            prefetch(self.spare)
            return chunk
        if self.uncut == self.end:
            self.add_slab()
        self.uncut += self.chunk_bytes
        self.n_cut += 1
        return self.uncut - self.chunk_bytes

    cdef inline void give_back(self, uint8_t* chunk) noexcept:
        memcpy(chunk, &self.spare, sizeof(chunk))
        self.spare = chunk

    cdef int add_slab(self) except -1:
        cdef Py_ssize_t size = (min(self.n_cut // 2, LARGEST_SLAB // self.chunk_bytes) + 1) * self.chunk_bytes
        cdef View slab
        try:
            slab = blank(size, UINT8)
        except MemoryError:  # one chunk may still fit
            slab = scratch_view(self.chunk_bytes)
            size = self.chunk_bytes
        self.slabs.append(slab)
        self.uncut = slab.data
        self.end = slab.data + size
        return 0
