"""A small archive of videos whose colours the tiny encoder knows."""

from types import SimpleNamespace

import pytest
import scripted

import video_opd


@pytest.fixture
def archive(encoder, tmp_path):
    """Return two videos that are not indexed yet, with functions that index and search them."""
    videos = tmp_path / "videos"
    (videos / "day 2").mkdir(parents=True)
    folder = tmp_path / "index"

    def index(*sources, **settings):
        return video_opd.index(sources or videos, index=folder, **{"encoder": encoder} | settings)

    def search(query, **settings):
        entries = video_opd.search(query, index=folder, **settings)
        # The encoder gives a picture of the right colour nearly 1, and any other nearly 0.
        right_entries = [entry for entry in entries if entry["score"] > 0.5]
        return sorted((entry["video"], entry["start"], entry["end"]) for entry in right_entries)

    return SimpleNamespace(
        videos=videos,
        folder=folder,
        a=scripted.write_video(videos / "a.mp4", "..rrr...bb.."),
        b=scripted.write_video(videos / "day 2" / "b.mp4", "gg....r..."),
        index=index,
        search=search,
    )


@pytest.fixture
def embedded_frames(monkeypatch):
    """Return a list that gains each frame that is embedded."""
    from video_opd.retrieval.encoder import Encoder

    frames = []
    embed_frames = Encoder.embed_frames

    def record(self, batch):
        frames.extend(batch)
        return embed_frames(self, batch)

    monkeypatch.setattr(Encoder, "embed_frames", record)
    return frames


@pytest.fixture
def short_segments(monkeypatch):
    """Cut videos into segments of four frames."""
    monkeypatch.setattr("video_opd.retrieval.segments.FRAMES_PER_SEGMENT", 4)
    monkeypatch.setattr("video_opd.retrieval.embedder.FRAMES_PER_SEGMENT", 4)
