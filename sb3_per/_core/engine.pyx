# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
# cython: cdivision=True, auto_pickle=False
"""The buffer's data structures, one per included file.

They form one module so that the C compiler can inline across them. Each says on its second line
which of the earlier ones it needs. Every ``def`` checks what it is given; ``noexcept`` functions trust their
callers. Nothing here locks: the store does.
"""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_XDECREF, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, fabs, fabsf, isfinite, isnan, pow
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy, memmove, memset

import math
from collections.abc import Mapping

import lz4.block
import numpy as np

include "arrays.pxi"
include "call_stack.pxi"
include "watch.pxi"
include "pages.pxi"

# Where are the bytes?
include "storage/transposing.pxi"
include "storage/prediction.pxi"
include "storage/stacking.pxi"
include "storage/lz4.pxi"
include "storage/patches.pxi"
include "storage/packing.pxi"
include "storage/pool.pxi"
include "storage/frame_log.pxi"
include "storage/ring.pxi"
include "storage/episodes.pxi"
include "storage/writer.pxi"
include "storage/steps.pxi"

# Which transition?
include "selection/tree.pxi"
include "selection/ranking.pxi"
include "selection/rules.pxi"
include "selection/selector.pxi"
include "selection/probability.pxi"

# One of each
include "stream.pxi"

# What stays?
include "copying.pxi"
include "keeper.pxi"

# What comes out?
include "batch/shifter.pxi"
include "batch/stacks.pxi"
include "batch/transitions.pxi"
include "batch/drawing.pxi"
include "batch/outliers.pxi"
include "batch/goals.pxi"

include "core.pxi"
