# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
# cython: cdivision=True, auto_pickle=False
"""The buffer's data structures, one per included file.

They form one module so that the C compiler can inline across them. Every ``def`` checks what it is
given; ``noexcept`` functions trust their callers. Nothing here locks: the buffer does.
"""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, fabs, fabsf, isfinite, pow
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy, memmove, memset

from collections.abc import Mapping

import lz4.block
import numpy as np

include "arrays.pxi"

# Which transition?
include "tree.pxi"
include "ranking.pxi"
include "selector.pxi"

# Where are the bytes?
include "stacking.pxi"
include "patches.pxi"
include "frame_log.pxi"
include "ring.pxi"

# What goes in, what comes out, and what ties the parts together.
include "steps.pxi"
include "stream.pxi"
include "picks.pxi"
include "drawing.pxi"
include "memory.pxi"
