# An episode on its way from one stream to another.
# Needs: arrays, storage/, stream.

@cython.final
@cython.internal
cdef class Excerpt:
    """Reading it may fail or run Python code. Appending it runs none once it has begun, so that is all or nothing."""

    cdef Layout layout
    cdef Py_ssize_t count
    cdef Scratch rows, priorities
    cdef list frames  # for each key: the first one's position in its log, their number, and their bytes
    cdef list infos  # empty if the store keeps none

    def __cinit__(self, Stream stream not None, int64_t slot, Py_ssize_t count, infos):
        cdef Py_ssize_t i, key
        cdef int64_t start, n_frames
        cdef FrameLog log
        self.layout, self.count, self.frames, self.infos = stream.layout, count, [], []
        self.rows, self.priorities = scratch(count * self.layout.row_bytes), scratch(count * sizeof(double))
        for i in range(count):
            memcpy(self.row(i), stream.ring.row(slot), self.layout.row_bytes)
            (<double*>self.priorities.data)[i] = stream.selector.priorities.get(slot)
            if infos is not None:
                self.infos.append(infos.get(stream.index_of(slot)))
            slot = stream.ring.next_step(slot)
        cdef Row* last = self.row(count - 1)
        last.ending = last.ending or CUT  # the observations jumped
        for key in range(self.layout.n_keys):  # an episode's frames lie one after the other
            log = <FrameLog>stream.log_at(last.writer, key)
            start = position_of(references_in(self.row(0))[key])
            n_frames = log.next_position_of(references_in(last)[key]) + log.depth - start
            frames = scratch(n_frames * log.frame_bytes)
            log.read(start, n_frames, frames.data, Unpacker.__new__(Unpacker))
            self.frames.append((start, n_frames, frames))

    cdef inline Row* row(self, Py_ssize_t step) noexcept:
        return <Row*>(self.rows.data + step * self.layout.row_bytes)

    cdef int append_to(self, Stream stream, infos, bint keeps_priorities) except -1:
        """The stream must have room for it. Its steps get their own priorities, or else the stream's largest."""
        cdef Writer writer = stream.writer(BULK_LOADS)
        cdef Py_ssize_t i, key, start = self.layout.offsets[0], column_bytes = self.layout.row_bytes - start
        cdef int64_t slot, distance
        cdef FrameLog log
        cdef list no_columns = []
        for log in writer.logs:
            if log.is_parked:
                log.wake()
            log.seal()
        stream.reserve(self.count)
        try:
            for key, (position, n_frames, frames) in enumerate(self.frames):
                log = writer.logs[key]
                distance = reference_to(log.end - position, 0, False)
                for i in range(self.count):
                    references_in(self.row(i))[key] += distance
                log.append((<Scratch>frames).data, n_frames)
        except BaseException:
            for log in writer.logs:
                log.roll_back()
            raise
        for log in writer.logs:
            log.commit()
        cdef double largest = stream.selector.priority_for_new()
        for i in range(self.count):
            slot = stream.append(
                writer, i > 0, self.row(i).reward, self.row(i).ending,
                (<double*>self.priorities.data)[i] if keeps_priorities else largest,
                references_in(self.row(i)), no_columns, 0,
            )
            memcpy(<uint8_t*>stream.ring.row(slot) + start, <uint8_t*>self.row(i) + start, column_bytes)
            if self.infos and self.infos[i]:
                infos[stream.index_of(slot)] = self.infos[i]
        return 0
