"""The frames, transitions and rankings of one stream, block by block."""

from __future__ import annotations

import io
import json
import struct

import numpy as np

from sb3_per._core import Core, Layout, Stream
from sb3_per._store.files.container import BlockReader, BlockWriter
from sb3_per._store.hints import Json
from sb3_per._util import checks

_BLOCK_BYTES = 2**17  # small, so that saving and loading take little memory
_FRAMES_HEADER = struct.Struct("<IB")  # the number of frames, and their packing
_RANKS_PER_BLOCK = 2**14
_BYTES_PER_TRANSITION = 18  # besides references and columns
_BYTES_PER_REFERENCE = 8


def describe_stream(core: Core, stream: Stream) -> Json:
    """Return the stream's entry in the header, which says what blocks follow. The format calls a writer an actor."""
    return {
        "oldest": stream.ring.oldest,
        "count": stream.ring.count,
        "evicted": stream.ring.evicted,
        "transitions_per_block": max(_BLOCK_BYTES // core.layout.row_bytes, 1),
        "actors": [
            {"source": source, "blocks": [log.n_blocks for log in stream.writer(source).logs]}
            for source in stream.sources
        ],
        "rankings": [{"count": len(ascending), "writes": writes} for ascending, writes in stream.rankings],
    }


def write_stream(writer: BlockWriter, core: Core, stream: Stream, description: Json) -> None:
    """Write the blocks that ``describe_stream`` has announced."""
    for actor in description["actors"]:
        _write_frames(writer, stream, actor["source"])
    _write_transitions(writer, core, stream, description["transitions_per_block"])
    for ascending, _ in stream.rankings:
        for start in range(0, len(ascending), _RANKS_PER_BLOCK):
            writer.array(ascending[start : start + _RANKS_PER_BLOCK])


def _write_frames(writer: BlockWriter, stream: Stream, source: int) -> None:
    for log in stream.writer(source).logs:
        for number in range(log.n_blocks):
            n_frames, packing, data = log.block(number)
            writer.block(_FRAMES_HEADER.pack(n_frames, packing) + data)


def _write_transitions(writer: BlockWriter, core: Core, stream: Stream, per_block: int) -> None:
    past = stream.first_index + stream.ring.count
    for start in range(stream.first_index, past, per_block):
        transitions = core.locate(np.arange(start, min(start + per_block, past), dtype=np.int64))
        sources, follows, endings = transitions.episodes()
        writer.array(sources)
        writer.array(follows)
        writer.array(endings)
        writer.array(transitions.rewards())
        writer.array(transitions.priorities())
        writer.array(transitions.saved_references())
        for number in range(len(core.layout.columns)):
            writer.array(transitions.column(number))


def read_stream(reader: BlockReader, core: Core, stream: Stream, description: Json) -> None:
    """Fill an empty stream from the blocks that ``write_stream`` wrote."""
    for actor in description["actors"]:
        _read_frames(reader, stream, actor)
    _read_transitions(reader, core.layout, stream, description)
    stream.finish_restore([_read_ranking(reader, ranking) for ranking in description["rankings"]])


def _read_frames(reader: BlockReader, stream: Stream, actor: Json) -> None:
    for log, n_blocks in zip(stream.writer(actor["source"]).logs, actor["blocks"], strict=True):
        for _ in range(checks.integer("a count of blocks", n_blocks, 1, checks.MAX_COUNT)):
            block = reader.block()
            n_frames, packing = _FRAMES_HEADER.unpack_from(block)
            log.restore_block(n_frames, packing, block[_FRAMES_HEADER.size :])


def _read_transitions(reader: BlockReader, layout: Layout, stream: Stream, description: Json) -> None:
    count = checks.integer("a count of transitions", description["count"], 0, checks.MAX_CAPACITY)
    per_block = checks.integer("transitions_per_block", description["transitions_per_block"], 1, checks.MAX_CAPACITY)
    n_keys = len(layout.observations)
    column_bytes = sum(field.nbytes for field in layout.columns)
    reader.expect(count * (_BYTES_PER_TRANSITION + n_keys * _BYTES_PER_REFERENCE + column_bytes))
    stream.begin_restore(count, description["evicted"])
    for start in range(0, count, per_block):
        rows = min(per_block, count - start)
        stream.restore_rows(
            sources=reader.array(np.int32, rows),
            follows=reader.array(np.uint8, rows),
            endings=reader.array(np.uint8, rows),
            rewards=reader.array(np.float32, rows),
            priorities=reader.array(np.float64, rows),
            references=reader.array(np.int64, rows, n_keys),
            columns=[reader.array(field.dtype, rows, *field.shape) for field in layout.columns],
        )


def _read_ranking(reader: BlockReader, description: Json) -> tuple[np.ndarray, int]:
    """Return a group's sorted priorities, and the number of writes since they were sorted."""
    count = checks.integer("a count of ranks", description["count"], 0, checks.MAX_CAPACITY)
    reader.expect(count * np.dtype(np.float64).itemsize)
    ascending = np.empty(count)
    for start in range(0, count, _RANKS_PER_BLOCK):
        stop = min(start + _RANKS_PER_BLOCK, count)
        ascending[start:stop] = reader.array(np.float64, stop - start)
    return ascending, checks.integer("a count of writes", description["writes"], 0, checks.MAX_COUNT)


def pack_streams(core: Core) -> bytes:
    """Return a file's streams without its header, which would be larger than a few dozen packed frames."""
    file = io.BytesIO()
    writer = BlockWriter(file)
    for stream in core.streams:
        description = describe_stream(core, stream)
        writer.block(json.dumps(description).encode())
        write_stream(writer, core, stream, description)
    return file.getvalue()


def unpack_streams(data: bytes, core: Core) -> None:
    """Fill an empty core from what ``pack_streams`` returned."""
    reader = BlockReader(io.BytesIO(data), "an actor's chunk")
    for stream in core.streams:
        read_stream(reader, core, stream, json.loads(reader.block()))
