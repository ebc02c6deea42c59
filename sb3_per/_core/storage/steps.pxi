# What a transition consists of, and steps that have been checked against that.
# Needs: arrays, transposing, ring.


cdef bint is_channel_last(Py_buffer* array) noexcept:
    """Whether this is contiguous (n, h, w, c) memory seen as (n, c, h, w), as SB3 hands images over."""
    if array.ndim != 4:
        return False
    cdef Py_ssize_t pixel = array.shape[1] * array.itemsize, line = array.shape[3] * pixel
    return (
        array.strides[1] == array.itemsize and array.strides[3] == pixel and array.strides[2] == line
        and (array.shape[0] == 1 or array.strides[0] == array.shape[2] * line)
    )


@cython.final
cdef class Field:
    """One array of each transition. `conform(value, rows, name)` casts what does not fit, or raises."""

    cdef readonly tuple shape
    cdef readonly object dtype, conform
    cdef readonly Py_ssize_t nbytes
    cdef public object default  # gives it for steps that come without it; None makes that an error

    def __cinit__(self, tuple shape not None, dtype, conform):
        self.shape = shape
        self.dtype = np.dtype(np.dtype(dtype).str)
        self.conform = conform
        self.nbytes = np.prod((self.dtype.itemsize, *shape), dtype=object)

    cdef bint fits(self, View view, Py_ssize_t rows):
        cdef Py_ssize_t axis
        if view.buffer.ndim == 0 or view.buffer.shape[0] != rows or view.buffer.len != rows * self.nbytes:
            return False
        if view.buffer.ndim != len(self.shape) + 1:
            return view.buffer.ndim == 1 and self.nbytes == view.buffer.itemsize
        for axis in range(len(self.shape)):
            if view.buffer.shape[axis + 1] != <Py_ssize_t>self.shape[axis]:
                return False
        return True

    cdef View take(self, value, Py_ssize_t rows, name):
        """`value` as `rows` contiguous rows of this field."""
        cdef View view = None, copy
        cdef Py_ssize_t row
        if type(value) is ndarray and is_dtype(value.dtype, self.dtype):
            view = view_of(value)
        if view is None or not self.fits(view, rows):
            view = view_of(self.conform(value, rows, name))
        if view.buffer.len != rows * self.nbytes:
            raise ValueError(f"{name} must have {rows} rows of shape {self.shape}")
        if view.is_contiguous():
            return view
        if not is_channel_last(&view.buffer):
            return view_of(np.ascontiguousarray(view.array))
        copy = scratch_view(rows * self.nbytes)
        for row in range(rows):
            transpose(view.data + row * self.nbytes, copy.data + row * self.nbytes,
                      view.buffer.shape[2] * view.buffer.shape[3], view.buffer.shape[1], view.buffer.itemsize)
        return copy


@cython.final
cdef class Layout:
    """The fields of a transition. Column 0 is the action, the others are the extras."""

    cdef readonly tuple keys  # None unless observations are dicts
    cdef readonly tuple observations, columns
    cdef readonly Field reward, done, error
    cdef readonly Py_ssize_t row_bytes
    cdef Py_ssize_t[::1] offsets
    cdef Py_ssize_t n_keys

    def __cinit__(self, tuple keys, tuple observations not None, tuple columns not None,
                  Field reward not None, Field done not None, Field error not None):
        self.keys = keys
        self.observations = observations
        self.columns = columns
        self.reward = reward
        self.done = done
        self.error = error
        self.n_keys = len(observations)
        ends = np.cumsum([sizeof(Row) + 8 * self.n_keys] + [field.nbytes for field in columns], dtype=np.intp)
        self.offsets = ends
        self.row_bytes = (ends[len(columns)] + 7) // 8 * 8

    cdef list take_observations(self, value, Py_ssize_t rows, str name):
        if self.keys is None:
            return [(<Field>self.observations[0]).take(value, rows, name)]
        if not (isinstance(value, dict) or isinstance(value, Mapping)):
            raise TypeError(f"{name} must be a dict with the keys {list(self.keys)}, got {type(value).__name__}")
        if len(value) != self.n_keys or not all([key in value for key in self.keys]):
            raise ValueError(f"{name} must have the keys {list(self.keys)}, got {list(value)}")
        return [(<Field>field).take(value[key], rows, f"{name}[{key!r}]")
                for key, field in zip(self.keys, self.observations)]

    def endings(self, Py_ssize_t rows, done, truncated, list timeouts, bint keep_timeouts):
        """One `Ending` per step. With `truncated`, `done` means terminated; else `timeouts` tells which."""
        cdef View ended = self.done.take(done, rows, "done")
        cdef View cut_off = None if truncated is None else self.done.take(truncated, rows, "truncated")
        cdef bytearray endings = bytearray(rows)
        cdef uint8_t timeout = TIMED_OUT if keep_timeouts else TERMINATED
        cdef Py_ssize_t i
        if timeouts is not None and len(timeouts) != rows:
            raise ValueError(f"infos must have one entry per env, {rows}, got {len(timeouts)}")
        for i in range(rows):
            if ended.data[i]:
                endings[i] = timeout if cut_off is None and timeouts is not None and timeouts[i] else TERMINATED
            elif cut_off is not None and cut_off.data[i]:
                endings[i] = timeout
            elif cut_off is None and keep_timeouts and timeouts is not None and timeouts[i]:
                endings[i] = <uint8_t>CUT  # SB3's n-step buffer stops here too
        return endings


def info_values(infos, Py_ssize_t rows, tuple keys not None):
    """For each key, a list of each info's value, or None if no info has one."""
    cdef list found = [None] * len(keys)
    cdef Py_ssize_t i, key, unread
    if not isinstance(infos, (list, tuple, ndarray)):
        raise TypeError(f"infos must be a list with one dict per env, got {type(infos).__name__}")
    if len(infos) != rows:
        raise ValueError(f"infos must have one entry per env, {rows}, got {len(infos)}")
    for i in range(rows):
        info = infos[i]
        if type(info) is not dict:
            if not isinstance(info, Mapping):
                raise TypeError(f"infos must hold dicts, but infos[{i}] is {type(info).__name__}")
            info = dict(info)
        unread = len(<dict>info)  # most hold one item or none
        for key in range(len(keys)):
            if unread and (value := (<dict>info).get(keys[key])) is not None:
                if found[key] is None:
                    found[key] = [None] * rows
                (<list>found[key])[i] = value
                unread -= 1
    return found


@cython.final
cdef class Steps:
    """Arrays for `count` steps, with the right sizes and dtypes."""

    cdef Layout layout
    cdef readonly Py_ssize_t count
    cdef list obs, next_obs, columns
    cdef View rewards, endings, errors

    def __cinit__(self, Layout layout not None, Py_ssize_t count, obs, next_obs, action, reward, endings, errors,
                  extras):
        cdef Py_ssize_t i
        self.layout = layout
        self.count = count
        self.obs = layout.take_observations(obs, count, "obs")
        self.next_obs = layout.take_observations(next_obs, count, "next_obs")
        self.columns = [(<Field>layout.columns[0]).take(action, count, "action")]
        self.rewards = layout.reward.take(reward, count, "reward")
        self.errors = None if errors is None else layout.error.take(errors, count, "errors")
        self.endings = view_of(endings)
        if self.endings.buffer.len != count or not self.endings.is_contiguous():
            raise ValueError("every step needs an ending")
        if len(extras) != len(layout.columns) - 1:
            raise ValueError("every extra needs an array")
        for i in range(len(extras)):
            self.columns.append((<Field>layout.columns[i + 1]).take(extras[i], count, "extras"))

    cdef inline float reward(self, Py_ssize_t step) noexcept:
        cdef float reward
        memcpy(&reward, self.rewards.data + step * sizeof(float), sizeof(float))  # may be unaligned
        return reward

    cdef inline double error(self, Py_ssize_t step) noexcept:
        cdef double error
        memcpy(&error, self.errors.data + step * sizeof(double), sizeof(double))
        return error
