# Copying an episode from one stream to another.
# Needs: arrays, storage/, stream.

cdef int copy_frames(FrameLog source, int64_t start, int64_t stop, FrameLog log) except -1:
    """A chunk at a time, so that a compressed episode is never held unpacked."""
    cdef Scratch frames = scratch(min(stop - start, 1 << log.shift) * log.frame_bytes)
    cdef Unpacker unpacker = Unpacker.__new__(Unpacker)
    cdef Py_ssize_t count
    if log.is_parked:
        log.wake()
    log.seal()
    while start < stop:
        count = min(stop - start, (1 << log.shift) - log.open_frames())  # within one chunk, so it is all or none
        source.read(start, count, frames.data, unpacker)
        log.append(frames.data, count)
        log.commit()
        log.seal()
        start += count
    return 0


cdef int copy_episode(Stream source, int64_t first, Py_ssize_t length, Stream stream, bint keeps_priorities,
                      source_infos, infos) except -1:
    """Append the episode that begins at the counter `first` to a stream that has room for it.

    Its frames go first. That may fail or run Python code, and then only leaves frames that nothing refers to.
    """
    cdef Ring ring = source.ring
    cdef Writer writer = stream.writer(BULK_LOADS)
    cdef Py_ssize_t i, key, n_keys = source.layout.n_keys
    cdef Py_ssize_t offset = source.layout.offsets[0], column_bytes = source.layout.row_bytes - offset
    cdef int64_t slot = ring.slot_of(first), last = slot, copy, start, stop
    cdef Scratch room = scratch(n_keys * sizeof(int64_t))
    cdef int64_t* distances = <int64_t*>room.data  # from each key's old references to its new ones
    cdef list no_columns = []
    cdef FrameLog log
    cdef Row* row
    for i in range(length - 1):
        last = ring.next_step(last)
    for key in range(n_keys):  # an episode's frames lie one after the other
        log = <FrameLog>source.log_at(ring.row(slot).writer, key)
        start = position_of(references_in(ring.row(slot))[key])
        stop = log.next_position_of(references_in(ring.row(last))[key]) + log.depth
        distances[key] = reference_to((<FrameLog>writer.logs[key]).end - start, 0, False)
        copy_frames(log, start, stop, writer.logs[key])
        if first < ring.oldest:  # a signal handler has added steps
            frames_are_gone()
    stream.reserve(length)
    cdef double largest = stream.selector.priority_for_new()
    for i in range(length):
        row = ring.row(slot)
        copy = stream.append(
            writer, i > 0, row.reward, CUT if slot == last and row.ending == GOES_ON else row.ending,
            source.selector.priorities.get(slot) if keeps_priorities else largest, references_in(row), no_columns, 0,
        )
        memcpy(<uint8_t*>stream.ring.row(copy) + offset, <uint8_t*>row + offset, column_bytes)
        for key in range(n_keys):
            references_in(stream.ring.row(copy))[key] += distances[key]
        if infos is not None and (info := source_infos.get(source.index_of(slot))):
            infos[stream.index_of(copy)] = info
        slot = ring.next_step(slot)
    return 0
