"""`index` embeds each video once, and keeps the index equal to what is on disk."""

import errno
import json
import logging
import os
import shutil
import signal
from random import Random

import helpers
import numpy as np
import pytest
import scripted

import video_opd
from video_opd.retrieval import shards
from video_opd.retrieval.encoder import Encoder
from video_opd.retrieval.snapshot import Snapshot
from video_opd.storage import file_hashes
from video_opd.utils.errors import UserError
from video_opd.utils.files import lock_dir


def rows_by_video(folder):
    """Return the times and the vectors of each video in an index, by its path."""
    snapshot = Snapshot(folder)
    boundaries = np.cumsum(snapshot.row_counts)[:-1]
    rows = np.hstack([snapshot.times, np.concatenate(snapshot.vectors)])
    rows_of_content = dict(zip(snapshot.manifest.footage, np.split(rows, boundaries), strict=True))
    return {video.path: rows_of_content[video.fingerprint] for video in snapshot.manifest.videos}


def assert_same_rows(folder, other_folder):
    rows = rows_by_video(folder)
    other_rows = rows_by_video(other_folder)
    assert rows.keys() == other_rows.keys()
    for path in rows:
        np.testing.assert_allclose(rows[path], other_rows[path], atol=2e-3)


def bytes_on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.np*"))


def fail_at_segment(monkeypatch, number, error):
    from video_opd.retrieval.embedder import Embedder

    run = Embedder.run
    calls = iter(range(1, 1000))

    def run_or_fail(*arguments):
        if next(calls) == number:
            raise error
        return run(*arguments)

    monkeypatch.setattr(Embedder, "run", run_or_fail)


def test_an_indexed_event_is_found_with_its_times(archive):
    archive.index()
    assert archive.search("red") == [(str(archive.a), 2, 5), (str(archive.b), 6, 7)]


def test_the_manifest_has_a_version_and_names_the_encoder(archive, encoder):
    archive.index()
    manifest = json.loads((archive.folder / "manifest.json").read_text())

    assert manifest["format_version"] == 1
    assert manifest["encoder"] == str(encoder)


def test_the_vectors_are_those_of_plain_transformers(archive, encoder):
    import torch
    from transformers import AutoModel, AutoProcessor

    archive.index(archive.a, skip_unchanged=False)
    frames = video_opd.read_video(archive.a, fps=1).frames
    processor = AutoProcessor.from_pretrained(encoder)
    inputs = processor(
        text=["red"], images=list(frames), padding="max_length", max_length=8, return_tensors="pt"
    )
    with torch.no_grad():
        plain = AutoModel.from_pretrained(encoder)(inputs.input_ids, inputs.pixel_values)

    (vectors,) = Snapshot(archive.folder).vectors
    np.testing.assert_allclose(vectors, plain.image_embeds, atol=0.01)
    (hit,) = video_opd.Index(archive.folder).search("RED", top=1)
    best_cosine = (plain.image_embeds @ plain.text_embeds.T).max().item()
    assert hit.score == pytest.approx(best_cosine, abs=0.01)


def test_a_clip_encoder_sees_the_sides_of_a_wide_frame(archive, encoder, tmp_path):
    from encoders import random_clip

    def draw(index, size):
        frame = np.zeros((32, 96, 3), np.uint8)
        frame[:, :16] = 255 * index
        return frame

    video = helpers.steady(tmp_path / "wide.mp4", 2, 1, size=(96, 32), draw=draw)
    archive.index(video, encoder=random_clip(tmp_path / "clip", encoder))

    ((first, second),) = Snapshot(archive.folder).vectors
    assert float(first @ second) < 0.999
    assert video_opd.search("red", index=archive.folder)


def test_only_frames_that_changed_are_embedded(archive, embedded_frames):
    archive.index(archive.a)
    assert len(embedded_frames) == 5


def test_every_frame_is_embedded_if_none_is_to_be_skipped(archive, embedded_frames):
    archive.index(archive.a, skip_unchanged=False, fps=2)
    assert len(embedded_frames) == 24


@pytest.mark.parametrize("name", ["raw.h264", "stream.ts", "whole.mkv"])
def test_an_event_across_segments_is_one_hit(name, archive, short_segments):
    video = scripted.write_video(archive.videos / name, "...rrrrrr..r.")
    archive.index(video)
    assert archive.search("red") == [(str(video), 3, 9), (str(video), 11, 12)]


def test_a_second_run_loads_no_encoder(archive, monkeypatch):
    archive.index()
    monkeypatch.setattr(Encoder, "__init__", lambda *_: pytest.fail("loaded the encoder"))
    assert archive.index()["embedded"] == 0


def test_a_second_run_reads_no_video_whole(archive, monkeypatch):
    archive.index()
    monkeypatch.setattr(file_hashes, "_read_and_hash", lambda *_: pytest.fail("read a file"))
    assert archive.index()["videos"] == 2


def test_a_changed_video_is_embedded_again(archive):
    archive.index()
    scripted.write_video(archive.a, "r...")

    assert archive.index()["embedded"] == 1
    assert archive.search("red") == [(str(archive.a), 0, 1), (str(archive.b), 6, 7)]


def test_a_moved_video_is_followed_and_not_embedded(archive):
    archive.index()
    moved = archive.a.rename(archive.videos / "day 2" / "renamed.mp4")
    report = archive.index()

    assert (report["embedded"], report["moved"], report["removed"]) == (0, 1, 0)
    assert archive.search("blue") == [(str(moved), 8, 10)]


def test_a_moved_folder_is_followed(archive, tmp_path):
    archive.index()
    moved = archive.videos.rename(tmp_path / "elsewhere")
    report = archive.index(moved)

    assert (report["videos"], report["embedded"], report["moved"]) == (2, 0, 2)


def test_an_index_that_moves_with_its_videos_needs_no_update(archive, tmp_path):
    archive.index()
    (tmp_path / "new").mkdir()
    for folder in (archive.videos, archive.folder):
        folder.rename(tmp_path / "new" / folder.name)

    index = video_opd.Index(tmp_path / "new" / "index")
    assert index.search("blue")[0].video == str(tmp_path / "new" / "videos" / "a.mp4")
    assert index.changes().message is None


def test_copies_of_a_video_share_their_vectors_and_their_hits(archive):
    shutil.copy(archive.a, archive.videos / "copy.mp4")
    report = archive.index()

    assert (report["videos"], report["embedded"]) == (3, 2)
    assert len(archive.search("blue")) == 1


@pytest.mark.parametrize("deleted", ["a.mp4", "day 2"])
def test_a_deleted_video_gives_its_space_back(deleted, archive):
    archive.index()
    bytes_before = bytes_on_disk(archive.folder)
    shutil.move(archive.videos / deleted, archive.videos.parent / "bin")
    report = archive.index()

    assert report["removed"] == 1
    assert report["bytes"] == bytes_on_disk(archive.folder) < bytes_before


def test_indexing_another_folder_keeps_the_first(archive):
    archive.index(archive.b.parent)
    assert archive.index(archive.a)["videos"] == 2


def test_with_no_videos_given_the_earlier_folders_are_looked_through(archive):
    archive.index()
    scripted.write_video(archive.videos / "c.mp4", "g.")
    assert video_opd.index(index=archive.folder)["embedded"] == 1


def test_the_videos_of_a_drive_that_is_away_stay_until_they_are_pruned(archive, caplog):
    archive.index()
    shutil.rmtree(archive.videos)
    archive.videos.mkdir()  # as a mount point is left

    assert video_opd.index(index=archive.folder)["videos"] == 2
    assert "--prune" in caplog.text
    assert video_opd.index(index=archive.folder, prune=True)["videos"] == 0
    assert bytes_on_disk(archive.folder) == 0


@pytest.mark.parametrize("linked", ["", "b.mp4"], ids=["folder", "file"])
@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_the_videos_behind_a_link_to_a_drive_that_is_away_stay(
    linked, leaves_mount_point, archive, tmp_path
):
    drive = archive.b.parent.rename(tmp_path / "drive")
    (archive.videos / (linked or "camera")).symlink_to(drive / linked)
    archive.index()
    drive.rename(tmp_path / "unplugged")
    if leaves_mount_point:
        drive.mkdir()

    assert archive.index()["videos"] == 2


@pytest.mark.parametrize("is_source", [False, True])
def test_a_folder_whose_server_does_not_answer_costs_no_vectors(is_source, archive, monkeypatch):
    archive.index()
    if is_source:
        archive.index(archive.b.parent)

    def failing(function):
        def call(path, *arguments, **keywords):
            if str(path).startswith(str(archive.b.parent)):
                raise OSError(errno.ESTALE, "Stale file handle", str(path))
            return function(path, *arguments, **keywords)

        return call

    for name in ("stat", "scandir"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))

    assert video_opd.index(index=archive.folder)["videos"] == 2
    assert archive.search("red") == [(str(archive.a), 2, 5)]


def test_a_new_broken_link_is_named_and_is_not_taken_for_new_footage(archive, caplog):
    (archive.videos / "link.mp4").symlink_to("nowhere.mp4")
    archive.index()

    assert "link.mp4" in caplog.text
    assert video_opd.Index(archive.folder).changes().message is None


def test_videos_that_cannot_be_hashed_are_bad_and_share_no_vectors(archive, monkeypatch):
    archive.index()
    paths = [scripted.write_video(archive.videos / f"{name}.mp4", name) for name in ("rr", "ggg")]
    read_and_hash = file_hashes._read_and_hash

    def hit_a_bad_sector(files, stop):
        if files[0] in paths:
            raise OSError(errno.EIO, "Input/output error")
        return read_and_hash(files, stop)

    with monkeypatch.context() as patch:
        patch.setattr(file_hashes, "_read_and_hash", hit_a_bad_sector)
        assert archive.index()["bad_videos"].keys() == set(map(str, paths))
    assert archive.index()["embedded"] == 2


def test_a_new_bad_video_is_reported_and_stops_nothing(archive, caplog):
    archive.index()
    bad_video = archive.videos / "bad.mp4"
    bad_video.write_bytes(b"no video")

    assert list(archive.index()["bad_videos"]) == [str(bad_video)]
    caplog.clear()
    assert archive.search("blue")
    assert "could not be read: 'bad.mp4'" in caplog.text


def test_mostly_bad_videos_stop_the_job_and_leave_no_index(archive):
    for number in range(3):
        (archive.videos / f"bad-{number}.mp4").write_bytes(b"no video %d" % number)

    with pytest.raises(UserError, match="3 of the 5 videos"):
        archive.index()
    assert not (archive.folder / "manifest.json").exists()


def test_a_video_that_is_being_recorded_is_left_for_the_next_run(archive, monkeypatch):
    embed_frames = Encoder.embed_frames

    def record_on(self, frames):
        with archive.b.open("ab") as file:
            file.write(b"\0" * 8)
        return embed_frames(self, frames)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "embed_frames", record_on)
        assert "changed while it was read" in archive.index()["bad_videos"][str(archive.b)]
    assert archive.index()["videos"] == 2


def test_a_long_video_that_is_being_recorded_counts_once_and_is_given_up(
    archive, short_segments, monkeypatch, caplog
):
    recording = scripted.write_video(archive.videos / "0.mp4", 60 * "g")
    embed_frames = Encoder.embed_frames
    green_batches = []

    def record_on(self, frames):
        with recording.open("ab") as file:
            file.write(b"\0" * 8)
        if len(frames) == 1 and frames[0][..., 1].mean() > 200:
            green_batches.append(frames)
        return embed_frames(self, frames)

    monkeypatch.setattr(Encoder, "embed_frames", record_on)

    assert archive.index(workers=1)["videos"] == 2
    assert caplog.text.count("changed while it was read") == 1
    assert len(green_batches) < 5  # of 15 segments, only those that were loaded ahead


def test_unread_footage_has_no_rows_and_is_named_in_the_results(archive, tmp_path):
    rng = np.random.default_rng(0)

    def noisy_red(index, size):
        return rng.integers((200, 0, 0), (256, 60, 60), (*size, 3), np.uint8)

    whole = helpers.steady(tmp_path / "whole.mkv", 20, 5, draw=noisy_red, options={"g": "5"})
    cut_off = archive.videos / "cut.mkv"
    cut_off.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    archive.index(cut_off)

    video_opd.search("red", index=archive.folder, out=tmp_path / "hits.jsonl")
    (line,) = helpers.read_rows(tmp_path / "hits.jsonl")
    (unread_start, unread_end), *_ = line["unread"]
    assert unread_end == pytest.approx(20)
    assert Snapshot(archive.folder).times.max() <= unread_start + 0.5


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_stopped_run_resumes_inside_a_video(
    error, archive, encoder, short_segments, embedded_frames, monkeypatch, tmp_path
):
    video_opd.index(archive.videos, index=tmp_path / "unbroken", encoder=encoder)
    unbroken_count = len(embedded_frames)
    embedded_frames.clear()

    fail_at_segment(monkeypatch, 5, error)
    with pytest.raises(error):
        archive.index()
    archive.index()

    assert len(embedded_frames) == unbroken_count
    assert_same_rows(archive.folder, tmp_path / "unbroken")
    assert not (archive.folder / "unfinished").exists()


def test_after_ctrl_c_the_finished_videos_can_be_searched(archive, monkeypatch, caplog):
    fail_at_segment(monkeypatch, 2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        archive.index()

    assert archive.search("red") == [(str(archive.a), 2, 5)]
    assert "1 new ('b.mp4')" in caplog.text


def test_the_folder_of_a_run_that_crashed_is_remembered(archive, monkeypatch):
    archive.index(archive.a)
    fail_at_segment(monkeypatch, 1, RuntimeError)
    with pytest.raises(RuntimeError):
        archive.index(archive.b.parent)

    assert video_opd.Index(archive.folder).changes().new == [archive.b]
    assert video_opd.index(index=archive.folder)["videos"] == 2


def test_a_kill_before_the_new_manifest_leaves_the_old_index_whole(archive):
    from processes import launch

    archive.index()
    scripted.write_video(archive.videos / "c.mp4", ".b")
    fault = ("retrieval.indexing.write_manifest", 1, signal.SIGKILL)
    killed = launch("index", "--index", archive.folder, fault=fault)

    assert killed.codes == [-signal.SIGKILL]
    assert archive.search("blue") == [(str(archive.a), 8, 10)]
    assert archive.index()["bytes"] == bytes_on_disk(archive.folder)
    assert len(archive.search("blue")) == 2


def test_two_ranks_make_the_same_index_as_one(archive, encoder, short_segments, tmp_path):
    from processes import finish

    archive.index()
    (archive.videos / "bad.mp4").write_bytes(b"no video")
    finish("index", archive.videos, "--index", tmp_path / "two", "--encoder", encoder, ranks=2)
    (archive.videos / "bad.mp4").unlink()
    video_opd.index(index=tmp_path / "two")

    assert_same_rows(archive.folder, tmp_path / "two")


def test_any_changes_lead_to_the_index_that_a_fresh_run_makes(
    archive, encoder, monkeypatch, tmp_path
):
    monkeypatch.setattr(shards, "_FULL_SHARD_ROWS", 8)
    monkeypatch.setattr(shards, "_SMALL_SHARD_ROWS", 4)
    rng = Random(0)

    for _ in range(8):
        for _ in range(3):
            target = archive.videos / f"{rng.randrange(6)}.mp4"
            source = archive.videos / f"{rng.randrange(6)}.mp4"
            if not source.exists() or source == target:
                scripted.write_video(target, "".join(rng.choices("rgb.", k=5)))
            else:
                rng.choice([shutil.move, shutil.copy, lambda path, _: path.unlink()])(
                    source, target
                )
        report = archive.index()

    fresh = video_opd.index(archive.videos, index=tmp_path / "fresh", encoder=encoder)
    assert_same_rows(archive.folder, tmp_path / "fresh")
    assert report["frames"] == fresh["frames"]
    assert report["bytes"] == bytes_on_disk(archive.folder)


def test_a_damaged_array_is_named_and_made_again(archive):
    archive.index()
    (vectors,) = archive.folder.glob("arrays/*.vectors.npy")
    vectors.write_bytes(vectors.read_bytes()[:200])

    with pytest.raises(UserError, match="missing or damaged"):
        archive.search("blue")
    archive.index()
    assert archive.search("blue") == [(str(archive.a), 8, 10)]


def test_a_file_of_the_users_inside_the_index_stays(archive):
    archive.index()
    own_file = archive.folder / "arrays" / "mine.npy"
    own_file.write_text("mine")
    archive.a.unlink()
    archive.index()

    assert own_file.exists()


@pytest.mark.parametrize("setting", [{"fps": 2}, {"skip_unchanged": False}])
def test_other_sampling_is_refused_and_not_ignored(setting, archive):
    archive.index()
    with pytest.raises(UserError, match="give a new folder as --index"):
        archive.index(**setting)


def test_an_encoder_may_move_but_not_change(archive, encoder, copy):
    archive.index()
    moved = copy(encoder)
    assert archive.index(encoder=moved)["encoder"] == str(moved)

    helpers.edit_json(moved / "config.json", note="changed")
    with pytest.raises(UserError, match="has changed since"):
        archive.search("red")
    with pytest.raises(UserError, match="as it was then"):
        archive.index(encoder=copy(moved))


def test_a_language_model_is_refused_as_an_encoder(archive, footage):
    with pytest.raises(UserError, match="no image-text encoder"):
        archive.index(encoder=footage.model)
    assert archive.index()["videos"] == 2


def test_a_folder_with_other_files_is_refused(archive, encoder):
    with pytest.raises(UserError, match="has files, and is no index"):
        video_opd.index(archive.videos, index=archive.videos, encoder=encoder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"name": "my app"}', "not the manifest of an index"),
        ("{", "not the manifest of an index"),
        ('{"format_version": 9}', "format version 9"),
    ],
)
def test_another_manifest_is_refused_and_left(text, message, archive):
    archive.folder.mkdir()
    (archive.folder / "manifest.json").write_text(text)

    with pytest.raises(UserError, match=message):
        archive.index()
    assert (archive.folder / "manifest.json").read_text() == text


def test_a_second_job_on_the_index_is_refused(archive):
    with lock_dir(archive.folder), pytest.raises(UserError, match="Another job"):
        archive.index()


def test_the_dry_run_foretells_the_frames_and_writes_nothing(archive):
    estimate = archive.index(dry_run=True)
    assert not archive.folder.exists()

    report = archive.index()
    assert (estimate["videos"], estimate["frames"]) == (2, report["frames"])
    assert estimate["hours"] == report["hours"]
    assert estimate["bytes"] == report["bytes"] - 2 * 128  # each array has a header


def test_the_dry_run_foretells_one_frame_for_a_still_segment(archive):
    still = scripted.write_video(archive.videos / "still.mp4", 30 * ".")
    assert archive.index(still, fps=20, dry_run=True)["frames"] == 1


def test_the_dry_run_times_only_the_beginning_of_a_raw_stream(archive, monkeypatch):
    stream = scripted.write_video(archive.videos / "raw.h264", 12 * ".")
    clip_starts = []

    def note_start(clip_ref, *_):
        clip_starts.append(clip_ref.clip.start)
        return 0

    monkeypatch.setattr("video_opd.retrieval.estimate._count_changes", note_start)
    archive.index(stream, fps=20, dry_run=True)

    assert clip_starts == [0, 0, 0, 0]


def test_the_dry_run_counts_only_what_is_left_to_do(archive):
    archive.index()
    archive.a.rename(archive.videos / "moved.mp4")
    archive.b.unlink()
    scripted.write_video(archive.videos / "c.mp4", "rg")
    estimate = archive.index(dry_run=True)

    assert [estimate[name] for name in ("videos", "frames", "moved", "removed")] == [1, 2, 1, 1]


def test_the_commands_print_what_they_did(archive, encoder, cli, caplog):
    caplog.set_level(logging.INFO)
    command = ["index", archive.videos, "--index", archive.folder, "--encoder", encoder]

    assert "0:00:22" in cli(*command, "--dry-run").out
    assert "Videos in the index: 2, which last 0:00:22." in cli(*command).out
    assert json.loads(cli(*command, "--json").out)["embedded"] == 0
