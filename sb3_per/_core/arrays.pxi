# Raw access to NumPy arrays through the buffer protocol, so that no NumPy headers are needed.
# Needs: nothing.

cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    /* Without the empty asm, GCC deletes calls of functions that do nothing but prefetch. */
    #define sb3_per_prefetch(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
    #else
    #define sb3_per_prefetch(address) ((void)(address))
    #endif
    /* The start of NumPy's PyArrayObject, which is part of its stable interface. */
    typedef struct { PyObject_HEAD uint8_t *data; } sb3_per_array;
    #define sb3_per_data_of(array) (((sb3_per_array *)(array))->data)
    """
    uint8_t* data_of "sb3_per_data_of"(object array) noexcept
    void prefetch "sb3_per_prefetch"(const void* address) noexcept nogil

cdef enum:
    CACHE_LINE = 64
    PAGE = 4096
    LOOKAHEAD = 16  # how many items ahead a pass over many of them prefetches

cdef object ndarray = np.ndarray
cdef object new_array = np.empty
cdef object BOOL = np.dtype(np.bool_)
cdef object UINT8 = np.dtype(np.uint8)
cdef object INT32 = np.dtype(np.int32)
cdef object INT64 = np.dtype(np.int64)
cdef object FLOAT32 = np.dtype(np.float32)
cdef object FLOAT64 = np.dtype(np.float64)


@cython.final
@cython.no_gc
@cython.freelist(16)
@cython.internal
cdef class View:
    """The memory of an array or of bytes. Far cheaper to make than a typed memoryview."""

    cdef Py_buffer buffer
    cdef uint8_t* data
    cdef object array

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)

    cdef inline bint is_contiguous(self) noexcept:
        return PyBuffer_IsContiguous(&self.buffer, b"C")


cdef View view_of(object array):
    cdef View view = View.__new__(View)
    PyObject_GetBuffer(array, &view.buffer, PyBUF_STRIDES)
    view.data = <uint8_t*>view.buffer.buf
    view.array = array
    return view


cdef inline View blank(object shape, object dtype):
    """Only its `data` and `array` are set."""
    cdef View view = View.__new__(View)
    view.array = new_array(shape, dtype)
    view.data = data_of(view.array)
    return view


cdef inline bint is_dtype(object dtype, object wanted) except -1:
    return dtype is wanted or dtype == wanted


cdef View exactly(object array, object dtype, Py_ssize_t nbytes):
    """A view of an array that must be contiguous and have this dtype and size."""
    cdef View view = view_of(array)
    if array.dtype != dtype or view.buffer.len != nbytes or not view.is_contiguous():
        raise ValueError(f"expected {nbytes} contiguous bytes of {dtype}")
    return view


cdef object aligned_zeros(Py_ssize_t count):
    """Zeroed float64 that start on a cache line."""
    spare = np.zeros(count + CACHE_LINE // 8)
    cdef View view = view_of(spare)
    cdef Py_ssize_t skip = (CACHE_LINE - <size_t>view.data % CACHE_LINE) % CACHE_LINE // 8
    return spare[skip:skip + count]


cdef int lack_memory(size_t nbytes) except -1 with gil:
    raise MemoryError(f"the replay buffer could not allocate {nbytes} more bytes")


cdef void* allocate(size_t nbytes) except NULL:
    cdef void* data = malloc(nbytes or 1)
    if data == NULL:
        lack_memory(nbytes)
    return data


@cython.final
@cython.freelist(16)
@cython.internal
cdef class Scratch:
    """Uninitialised memory that lives as long as this object."""

    cdef uint8_t* data

    def __dealloc__(self):
        free(self.data)


cdef Scratch scratch(size_t nbytes):
    cdef Scratch block = Scratch.__new__(Scratch)
    block.data = <uint8_t*>allocate(nbytes)
    return block


cdef View scratch_view(size_t nbytes):
    """Only its `data` is set."""
    cdef View view = View.__new__(View)
    view.array = scratch(nbytes)
    view.data = (<Scratch>view.array).data
    return view


cdef inline void prefetch_start(const uint8_t* data, Py_ssize_t nbytes) noexcept nogil:
    """Fetch the first lines of a block; the processor follows a longer one by itself."""
    cdef const uint8_t* end = data + min(nbytes, 4 * CACHE_LINE)
    data -= <size_t>data % CACHE_LINE
    while data < end:
        prefetch(data)
        data += CACHE_LINE
