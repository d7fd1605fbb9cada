"""Telling from a file's outer structure whether its start or its end is missing.

FFmpeg takes a sudden end for an ordinary one, and many files state no length to compare with.
"""

import struct
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple
from uuid import UUID

_TS_SYNC_BYTE = 0x47
_TS_PACKET_BYTES = 188
# The bytes before and after each packet: none, a camcorder's timestamp, or a recorder's checksum.
_TS_EXTRA_BYTES = ((0, 0), (4, 0), (0, 16))
_TS_PACKETS_CHECKED = 4  # since a single sync byte can stand in the right place by chance

_MPEG_START_CODE = b"\0\0\1"
_MPEG_END = 0xB9
_MPEG_PACK = 0xBA

_BOX_HEADER = struct.Struct(">I4s")  # an MP4 box's size and kind
_MEDIA_BOXES = (b"mdat", b"moof")

_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_MATROSKA_CLUSTER = bytes.fromhex("1f43b675")
_MATROSKA_BLOCK_GROUP = bytes.fromhex("a0")
_MATROSKA_TRAILERS = (bytes.fromhex("1c53bb6b"), bytes.fromhex("1254c367"))  # cues and tags
_MAX_MATROSKA_HEADER_BYTES = 12  # an id of four bytes, and a size of eight

_FLV_FIRST_TAG_POSITION = 13
_FLV_TAG_KINDS = (8, 9, 18)  # sound, video and data
_FLV_TAG_OVERHEAD_BYTES = 15

_ASF_FILE_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_ASF_FILE_SIZE_OFFSET = 40  # within those properties

_OGG_LAST_PAGE_FLAG = 4
_SEARCHED_BYTES = 1 << 16  # at a file's start or end, which is enough for any page of Ogg


class _Element(NamedTuple):
    """A part of a Matroska file."""

    id: bytes  # empty where the bytes make no sense
    start: int  # of its content
    end: int


def begins_abruptly(path: Path, format_name: str, first_packet_position: int) -> bool:
    """Return whether FFmpeg had to search for the first packet, having met damage before it."""
    with path.open("rb") as file:
        if format_name == "flv":
            walk_end = _walk_flv_tags(file, _FLV_FIRST_TAG_POSITION, first_packet_position)
            return walk_end != first_packet_position

        if format_name == "matroska":
            parents = (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER, _MATROSKA_BLOCK_GROUP)

            # In an undamaged file, walking from element to element leads to the first packet.
            for element in _matroska_elements(file, first_packet_position, parents):
                if element.start == first_packet_position:
                    return False
            return True
    return False


def ends_abruptly(path: Path, format_name: str, last_packet_position: int) -> bool:
    """Return whether the file shows that footage should follow the last packet that was read."""
    size = path.stat().st_size
    checks: dict[str, Callable[[BinaryIO, int], bool]] = {
        "mpegts": _transport_stream_ends_abruptly,
        "mpeg": partial(_program_stream_ends_abruptly, position=last_packet_position),
        "mov": _mp4_ends_abruptly,
        "matroska": partial(_matroska_ends_abruptly, last_packet_position=last_packet_position),
        "flv": partial(_flv_ends_abruptly, position=last_packet_position),
        "asf": _asf_ends_abruptly,
        "ogg": _ogg_ends_abruptly,
        "dhav": _dahua_ends_abruptly,
    }
    if format_name not in checks:
        return False
    with path.open("rb") as file:
        return checks[format_name](file, size)


def _transport_stream_ends_abruptly(file: BinaryIO, size: int) -> bool:
    """Return whether the file's last bytes are anything but a whole packet."""
    for bytes_before, bytes_after in _TS_EXTRA_BYTES:
        stride = bytes_before + _TS_PACKET_BYTES + bytes_after
        file.seek(max(0, size - _TS_PACKETS_CHECKED * stride))
        first_bytes = file.read()[bytes_before::stride]
        if set(first_bytes) == {_TS_SYNC_BYTE}:
            return False
    return True


def _program_stream_ends_abruptly(file: BinaryIO, size: int, position: int) -> bool:
    """Return whether one of the packets from `position` on reaches past the file's end."""
    while position < size:
        file.seek(position)
        header = file.read(14).ljust(14, b"\xff")
        if not header.startswith(_MPEG_START_CODE) or header[3] == _MPEG_END:
            return False
        position += _program_stream_unit_bytes(header)
    return position > size


def _program_stream_unit_bytes(header: bytes) -> int:
    """Return the length of the packet, or of the pack's header, that begins with these bytes."""
    is_packet = header[3] != _MPEG_PACK
    if is_packet:
        content_bytes = int.from_bytes(header[4:6])
        return 6 + content_bytes

    is_mpeg1 = header[4] >> 6 == 0
    if is_mpeg1:
        return 12
    stuffing_bytes = header[13] & 0b111
    return 14 + stuffing_bytes


def _mp4_ends_abruptly(file: BinaryIO, size: int) -> bool:
    """Return whether a box of footage is cut short, or lies where FFmpeg does not look."""
    kinds = set()
    position = 0
    while position + _BOX_HEADER.size <= size:
        file.seek(position)
        header = file.read(_BOX_HEADER.size)
        box_size, kind = _BOX_HEADER.unpack(header)

        # A size of 1 means that a longer one follows.
        if box_size == 1:
            box_size = int.from_bytes(file.read(8))

        # Of files that were joined byte by byte, only the first is played.
        if kind == b"moov" and kind in kinds:
            return True
        # A file in fragments has no index that would show what the rest should hold.
        if not kind.isalnum() and b"moof" in kinds:
            return True
        # A size of 0 means that the box takes the rest of the file.
        if box_size < _BOX_HEADER.size:
            return False
        if position + box_size > size:
            return kind in _MEDIA_BOXES

        kinds.add(kind)
        position += box_size
    return position < size and b"moof" in kinds


def _matroska_ends_abruptly(file: BinaryIO, size: int, last_packet_position: int) -> bool:
    """Return whether the elements stop making sense, or are cut short, after the last packet."""
    segment_end = 0
    for element in _matroska_elements(file, size, [_MATROSKA_SEGMENT]):
        is_after_packets = element.start > last_packet_position
        if element.id == _MATROSKA_SEGMENT:
            segment_end = element.end
        elif element.id in _MATROSKA_TRAILERS and is_after_packets:
            return False
        elif not element.id:
            # Anything may follow a whole segment.
            return is_after_packets and element.start != segment_end
        elif element.end > size:
            return True
    return segment_end > size


def _matroska_elements(file: BinaryIO, stop: int, parents: Collection[bytes]) -> Iterator[_Element]:
    """Yield the elements that begin before `stop`, with those inside the `parents`."""
    position = 0
    while position < stop:
        file.seek(position)
        header = file.read(_MAX_MATROSKA_HEADER_BYTES).ljust(_MAX_MATROSKA_HEADER_BYTES, b"\xfe")

        # An element begins with an id and a size, whose leading zero bits give their widths.
        id_width = 9 - header[0].bit_length()
        size_width = 9 - header[id_width].bit_length()
        if id_width > 4 or size_width > 8:
            yield _Element(b"", position, position)
            return

        # A size of all ones is unknown, as in a live recording. The walk goes into such an element.
        size_bytes = header[id_width : id_width + size_width]
        value_bits = 7 * size_width  # the other bits give the width
        all_ones = (1 << value_bits) - 1
        content_size = int.from_bytes(size_bytes) & all_ones
        if content_size == all_ones:
            content_size = 0

        start = position + id_width + size_width
        element = _Element(header[:id_width], start, start + content_size)
        yield element
        position = element.start if element.id in parents else element.end


def _flv_ends_abruptly(file: BinaryIO, size: int, position: int) -> bool:
    """Return whether the tags from `position` on end anywhere but at the file's end."""
    return _walk_flv_tags(file, position, size) != size


def _walk_flv_tags(file: BinaryIO, position: int, stop: int) -> int:
    """Return where the tags from `position` on reach or pass `stop`, or cease to be tags."""
    while position < stop:
        file.seek(position)
        header = file.read(4)
        if header[0] not in _FLV_TAG_KINDS:
            break
        position += _FLV_TAG_OVERHEAD_BYTES + int.from_bytes(header[1:])
    return position


def _asf_ends_abruptly(file: BinaryIO, size: int) -> bool:
    """Return whether the file is smaller than its header says. A live stream's says 0."""
    header = file.read(_SEARCHED_BYTES)
    properties_position = header.find(_ASF_FILE_PROPERTIES)
    if properties_position < 0:
        return False

    position = properties_position + _ASF_FILE_SIZE_OFFSET
    stated_size = int.from_bytes(header[position : position + 8], "little")
    return size < stated_size


def _ogg_ends_abruptly(file: BinaryIO, size: int) -> bool:
    """Return whether the file's last page is not marked as the end of a stream."""
    file.seek(max(0, size - _SEARCHED_BYTES))
    _, marker, page = file.read().rpartition(b"OggS")
    if not marker:
        return True

    flags = int.from_bytes(page[1:2])
    return not flags & _OGG_LAST_PAGE_FLAG


def _dahua_ends_abruptly(file: BinaryIO, size: int) -> bool:
    """Return whether the last frame opens, with "DHAV", and does not close, with "dhav"."""
    file.seek(max(0, size - _SEARCHED_BYTES))
    tail = file.read()
    return tail.rfind(b"DHAV") > tail.rfind(b"dhav")
