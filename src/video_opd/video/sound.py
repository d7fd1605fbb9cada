"""Decoding a file's sound in the times that its pictures have, which continue across joins."""

from collections.abc import Iterator

import av

from video_opd.video.container import Container
from video_opd.video.opening import main_stream

_LEAD_SECONDS = 1  # decoding begins this early, since a seek in sound is not exact


def sound_frames(
    file: av.container.InputContainer, sound: av.AudioStream, reader: Container
) -> Iterator[av.AudioFrame]:
    """Yield the sound of a newly opened file, from a little before the reader's clip."""
    start = reader.start - _LEAD_SECONDS
    if not reader.joins:
        start_tick = round(max(0.0, start) * av.time_base)
        file.seek(start_tick)
        yield from file.decode(sound)
        return

    # A time can occur in several parts, so a seek could land in the wrong one.
    for packet, time in _packets_across_joins(file, sound, reader):
        if time >= start:
            packet.pts = packet.dts = round(time / packet.time_base)
            yield from sound.decode(packet)


def _packets_across_joins(
    file: av.container.InputContainer, sound: av.AudioStream, reader: Container
) -> Iterator[tuple[av.Packet, float]]:
    """Yield each packet of the sound, with its time among the joined parts."""
    picture = main_stream(file, reader.path)
    joins = reader.joins
    shifts = [0.0, *joins.values()]  # the seconds that are added in each part

    part = 0
    picture_count = 0
    picture_time = reader.start
    for packet in file.demux(picture, sound):
        if packet.size and packet.stream_index == picture.index:
            if picture_count in joins:
                part += 1
            picture_count += 1
        if packet.pts is None:
            continue

        own_time = float(packet.pts * packet.time_base)
        if packet.stream_index == picture.index:
            picture_time = own_time + shifts[part]
            continue

        # At a join, sound can come a little before or after the pictures of its own part.
        nearby_shifts = [0.0]
        if picture_count:
            previous_part = max(0, part - 1)
            next_part = part + 1
            nearby_shifts = shifts[previous_part : next_part + 1]

        times = [own_time + shift for shift in nearby_shifts]
        nearest_time = min(times, key=lambda time: abs(time - picture_time))
        yield packet, nearest_time
