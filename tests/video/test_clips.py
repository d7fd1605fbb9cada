"""A clip shows and plays its own stretch of a video, however that video's times are stored."""

from fractions import Fraction
from pathlib import Path

import av
import helpers
import numpy as np
import pytest

from video_opd import read_video
from video_opd.grounding.spans import Span
from video_opd.video.clip_ref import ClipRef
from video_opd.video.clips import cut

SAMPLE_RATE = 48000
TENTH = SAMPLE_RATE // 10


def recording(path, loud_second, **options):
    """Write 4 s that are silent but for one second, and return the file's bytes."""
    tone = np.sin(np.arange(TENTH, dtype=np.float32) / 8)[None] / 2

    with av.open(str(path), "w", container_options=options) as file:
        picture = file.add_stream("libx264", 10, {"g": "10"}, width=64, height=64)
        sound = file.add_stream("aac", SAMPLE_RATE, layout="mono")
        for tenth in range(40):
            file.mux(picture.encode(av.VideoFrame.from_ndarray(helpers.numbered(tenth), "rgb24")))

            waveform = tone if tenth // 10 == loud_second else np.zeros_like(tone)
            frame = av.AudioFrame.from_ndarray(waveform, "fltp", "mono")
            frame.sample_rate = SAMPLE_RATE
            frame.time_base = Fraction(1, SAMPLE_RATE)
            frame.pts = TENTH * tenth
            file.mux(sound.encode(frame))
        file.mux(picture.encode() + sound.encode())
    return path.read_bytes()


def loud_span(path):
    with av.open(str(path)) as file:
        waveform = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    loud_times = np.flatnonzero(np.abs(waveform) > 0.1) / SAMPLE_RATE
    return loud_times[0], loud_times[-1]


@pytest.fixture(scope="module", params=["0", "500"], ids=["times start over", "times leap"])
def joined(request, tmp_path_factory):
    """Return three recordings in one file, which is loud from 1, from 6 and from 8 s."""
    folder = tmp_path_factory.mktemp("joined")
    content = recording(folder / "a.ts", 1)
    content += recording(folder / "b.ts", 2, output_ts_offset=request.param)
    content += recording(folder / "c.ts", 0)
    (folder / "joined.ts").write_bytes(content)
    return folder / "joined.ts"


def test_the_sound_at_a_join_is_not_taken_for_lost_bytes(joined):
    video = read_video(joined)

    assert video.duration == 12
    assert not video.unread


@pytest.mark.parametrize("loud_from", [1, 6, 8])
def test_a_clip_of_joined_files_has_the_sound_of_its_own_part(loud_from, joined, tmp_path):
    cut(ClipRef(joined, Span(loud_from - 0.5, loud_from + 1.5)), tmp_path / "a.mp4")

    assert loud_span(tmp_path / "a.mp4") == pytest.approx((0.5, 1.5), abs=0.08)


def test_a_raw_stream_is_cut_at_its_given_rate(tmp_path):
    raw_stream = Path(__file__).parent / "files" / "raw_no_rate_5fps.hevc"

    cut(ClipRef(raw_stream, Span(30, 34), frame_rate=5), tmp_path / "a.mp4")

    assert read_video(tmp_path / "a.mp4").duration == 4
