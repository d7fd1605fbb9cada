"""`search` ranks moments, writes them as `ground` does, and says what it leaves out."""

import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import helpers
import pytest
import scripted

import video_opd
from video_opd import Index
from video_opd.data.filters import is_unsure, mark_partial
from video_opd.data.samples import MIN_CONFIDENCE
from video_opd.retrieval import snapshot
from video_opd.utils.errors import UserError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import duration_of


@pytest.fixture
def indexed(archive):
    archive.index()
    return archive


def test_json_is_one_list_with_the_best_first(indexed, cli):
    entries = json.loads(cli("search", "red", "green", "--index", indexed.folder, "--json").out)
    scores = [entry["score"] for entry in entries]

    assert list(entries[0]) == ["query", "video", "start", "end", "score"]
    assert {entry["query"] for entry in entries} == {"red", "green"}
    assert scores == sorted(scores, reverse=True)


def test_top_counts_for_each_distinct_query(indexed):
    hits = Index(indexed.folder).search(["red", " red ", "green"], top=1)
    assert sorted(hit.query for hit in hits) == ["green", "red"]


def test_the_text_shows_times_as_a_player_does(indexed, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "queries.txt").write_text("blue\n")
    done = cli("search", "--queries", "queries.txt", "--index", "index", "--top", 1)
    assert done.out.endswith("0:00:08.0  0:00:10.0  videos/a.mp4\n")


def test_a_table_has_the_hits_in_their_order(indexed, tmp_path):
    entries = video_opd.search(["red", "green"], index=indexed.folder, out=tmp_path / "hits.csv")
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))

    assert [float(row["score"]) for row in rows] == [entry["score"] for entry in entries]


@pytest.mark.parametrize("name", ["hits.csv", "hits.jsonl"])
def test_the_written_hits_are_a_models_labels_and_can_be_scored(name, indexed, tmp_path):
    video_opd.search("blue", index=indexed.folder, top=1, out=tmp_path / name)
    (sample,) = video_opd.load_samples(tmp_path / name)
    label = {"video": str(indexed.a), "query": "blue", "start": 8, "end": 10}

    assert (sample.path, sample.spans, sample.by_model) == (indexed.a, ((8, 10),), True)
    assert video_opd.score(tmp_path / name, data=[label])["miou"] == 100


@pytest.mark.parametrize("name", ["hits.csv", "hits.jsonl"])
def test_training_takes_unchecked_hits_as_unsure_and_incomplete(name, indexed, tmp_path):
    video_opd.search("blue", index=indexed.folder, top=1, out=tmp_path / name)
    (sample,) = mark_partial(video_opd.load_samples(tmp_path / name), exhaustive=False)

    assert is_unsure(sample, MIN_CONFIDENCE)
    assert sample.partial


def test_subtitles_are_written_only_for_the_videos_of_the_latest_search(indexed, tmp_path):
    video_opd.search("red", index=indexed.folder, top=2, out=tmp_path / "hits.srt")
    assert sorted(path.name for path in tmp_path.glob("*.srt")) == ["hits-a.srt", "hits-b.srt"]

    video_opd.search("blue", index=indexed.folder, top=1, out=tmp_path / "hits.srt")
    (subtitles,) = tmp_path.glob("*.srt")
    assert subtitles.name == "hits-a.srt"
    assert "00:00:08,000 --> 00:00:10,000" in subtitles.read_text()


def test_a_file_of_the_users_is_not_replaced(indexed, tmp_path):
    (tmp_path / "hits.csv").write_text("mine")
    with pytest.raises(UserError, match="not ours to replace"):
        video_opd.search("red", index=indexed.folder, out=tmp_path / "hits.csv")


def test_clips_are_cut_and_are_not_taken_for_new_footage(indexed):
    video_opd.search("blue", index=indexed.folder, top=1, clips=indexed.videos / "clips")
    (clip,) = (indexed.videos / "clips").glob("*.mp4")

    assert duration_of(ClipRef(clip)) == pytest.approx(2)
    assert Index(indexed.folder).changes().message is None
    assert indexed.index()["videos"] == 2


def test_changed_missing_and_new_videos_are_named_and_give_no_hit(indexed, caplog):
    scripted.write_video(indexed.a, "g" * 20)
    indexed.b.unlink()
    scripted.write_video(indexed.videos / "c.mp4", "r")

    assert indexed.search("red") == []
    assert "1 new ('c.mp4'), 1 changed ('a.mp4'), 1 missing ('b.mp4')" in caplog.text


def test_a_query_with_no_hit_is_named(indexed, caplog):
    shutil.rmtree(indexed.videos)
    indexed.search("red")
    assert "No moment is left for 'red'" in caplog.text


def test_a_video_with_new_times_but_the_same_content_has_not_changed(indexed):
    os.utime(indexed.a, (0, 0))
    assert Index(indexed.folder).changes().message is None


def test_a_copy_stands_in_for_a_deleted_video(archive):
    copy = shutil.copy(archive.a, archive.videos / "copy.mp4")
    archive.index()
    archive.a.unlink()
    assert archive.search("blue") == [(str(copy), 8, 10)]


def test_an_open_index_sees_a_later_update(indexed):
    index = Index(indexed.folder)
    index.search("green")
    indexed.b.unlink()
    new_video = scripted.write_video(indexed.videos / "c.mp4", "..g")
    indexed.index()

    assert index.search("green")[0].video == str(new_video)


def test_an_update_between_the_manifest_and_the_arrays_is_no_damage(indexed, monkeypatch):
    read_shard = snapshot.read_shard

    def update_first(*arguments):
        monkeypatch.setattr(snapshot, "read_shard", read_shard)
        indexed.b.unlink()
        indexed.index()
        return read_shard(*arguments)

    monkeypatch.setattr(snapshot, "read_shard", update_first)
    assert Index(indexed.folder).videos == [indexed.a]


def test_an_open_index_survives_a_change_of_the_working_directory(indexed, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    index = Index("index")
    monkeypatch.chdir(indexed.videos)

    assert len(index.videos) == 2


def test_a_query_that_is_no_text_is_named():
    with pytest.raises(UserError, match="not a NoneType"):
        video_opd.search(None, index="index")


def test_threads_can_share_an_index(indexed):
    index = Index(indexed.folder)
    queries = ["red", "green", "blue"] * 2
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(index.search, queries)) == list(map(index.search, queries))


def test_a_query_that_the_encoder_cuts_short_is_warned_of(indexed, caplog):
    indexed.search("the " * 20 + "red square")
    assert "only the first 8 tokens" in caplog.text


def test_a_models_setting_without_a_model_is_warned_of(indexed, caplog):
    indexed.search("red", window=8)
    assert "do nothing without --model: window" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "There is no query"),
        ([" "], "A query is empty"),
        (["red", "--top", 0], "from 1 to 1,000"),
        (["red", "--out", "hits.txt"], ".csv"),
        (["red", "--model", "./nowhere"], "no model folder"),
        (["red", "--index", "nowhere"], "There is no index at nowhere"),
    ],
)
def test_a_mistake_is_named(arguments, message, indexed, cli):
    done = cli("search", "--index", indexed.folder, *arguments)

    assert done.code == 2
    assert message in done.err


def test_with_a_real_model_the_hits_are_the_events(footage, encoder, tmp_path):
    video_opd.index(footage.a, index=tmp_path / "index", encoder=encoder, fps=0.5)
    out = tmp_path / "hits.jsonl"
    video_opd.search("the red square", index=tmp_path / "index", model=footage.model, out=out)

    (line,) = helpers.read_rows(out)
    assert line["labelled_by"] == "model:searcher (search)"
    assert min(line["confidences"][:3]) > 0.5
    for found, true in zip(sorted(line["spans"][:3]), footage.truth["a", "red"], strict=True):
        assert found == pytest.approx(true, abs=0.75)
