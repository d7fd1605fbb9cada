"""A search learns a query from people's labels, where that ranks better than its text."""

import logging
import shutil
from dataclasses import replace

import helpers
import numpy as np
import pytest
import scripted
from sklearn.linear_model import Ridge

import video_opd
from video_opd import Index, load_samples
from video_opd.grounding.spans import Span, iou
from video_opd.retrieval import examples, probe, shards
from video_opd.retrieval.examples import examples_of
from video_opd.review.items import Moment
from video_opd.review.review import Review
from video_opd.utils.errors import UserError

# The encoder has never seen this word. To the labeller, it means blue.
QUERY = "sky"
BLUE_SPANS = [(2, 4), (10, 13), (20, 22), (29, 31)]
LABELLED = "..bb..rr..bbb..gg...bb..rrr..bb..gg."
OTHER = "..rr...gg...bbb...r..."


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    videos = [
        scripted.write_video(folder / "labelled.mp4", LABELLED),
        scripted.write_video(folder / "other.mp4", OTHER),
    ]
    video_opd.index(videos, index=folder / "index", encoder=encoder, skip_unchanged=False)
    return folder


@pytest.fixture(scope="module")
def index(folder):
    return Index(folder / "index")


def rows_for(video, spans=BLUE_SPANS, query=QUERY, **cells):
    return [
        {"video": str(video), "query": query, "start": start, "end": end, **cells}
        for start, end in spans
    ]


def best_in_other_video(index, labels, query=QUERY):
    hits = index.search(query, top=20, labels=labels)
    return next((hit for hit in hits if hit.video.endswith("other.mp4")), None)


def is_learned(index, rows, query=QUERY):
    return index.search(query, labels=load_samples(rows))[0].is_learned


def targets_by_second(index, samples):
    found = examples_of(samples, index.snapshot)
    starts = index.snapshot.times[found.rows, 0]
    return dict(zip(starts.tolist(), found.targets.tolist(), strict=True))


def test_a_query_that_the_encoder_does_not_know_is_learned_for_other_videos(index, folder):
    before = best_in_other_video(index, [])
    after = best_in_other_video(index, load_samples(rows_for(folder / "labelled.mp4")))

    assert before is None or iou(before.span, Span(12, 15)) < 0.5
    assert after.span == pytest.approx((12, 15), abs=0.3)


def test_the_direction_of_a_change_is_learned(encoder, tmp_path):
    # Red after green is the event. Red after blue is the same picture, and is not.
    labelled = scripted.write_video(tmp_path / "labelled.mp4", "..gr.br..gr.br..gr.br..gr.br..")
    other = scripted.write_video(tmp_path / "other.mp4", "..br...gr...br..")
    video_opd.index([labelled, other], index=tmp_path / "index", encoder=encoder)

    rows = rows_for(labelled, [(3, 4), (10, 11), (17, 18), (24, 25)], "red")
    best = best_in_other_video(Index(tmp_path / "index"), load_samples(rows), "red")
    assert best.span == pytest.approx((8, 9), abs=0.3)


def test_a_query_that_the_text_ranks_perfectly_keeps_its_hits(index, folder):
    labels = load_samples(rows_for(folder / "labelled.mp4", query="blue"))
    assert index.search("blue", labels=labels) == index.search("blue")


def test_one_wrong_label_does_not_spoil_a_good_query(index, folder):
    # The last span is red.
    spans = [(2, 4), (10, 13), (20, 22), (6, 8)]
    labels = load_samples(rows_for(folder / "labelled.mp4", spans, "blue"))
    best = best_in_other_video(index, labels, "blue")
    assert best.span == pytest.approx((12, 15), abs=0.3)


def test_too_few_labels_change_nothing(index, folder):
    labels = load_samples(rows_for(folder / "labelled.mp4", BLUE_SPANS[:2]))
    assert index.search(QUERY, labels=labels) == index.search(QUERY)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"labelled_by": "model:some"}, "4 of its 4 are a model's"),
        ({"query": "sea"}, "have 0 with just these words"),
        ({"video": "not-found.mp4"}, "--videos"),
        ({"start": 100, "end": 102}, "too few of its 4"),
    ],
)
def test_labels_that_teach_nothing_are_explained(cells, reason, index, folder, caplog):
    caplog.set_level(logging.INFO, "video_opd")
    rows = [row | cells for row in rows_for(folder / "labelled.mp4")]

    assert not is_learned(index, rows)
    assert reason in caplog.text


def test_trimmed_clips_teach_a_query_too(encoder, tmp_path):
    clips = [scripted.write_video(tmp_path / f"{size}.mp4", "b" * size) for size in (2, 3, 4)]
    other = scripted.write_video(tmp_path / "other.mp4", OTHER)
    video_opd.index([*clips, other], index=tmp_path / "index", encoder=encoder)

    rows = []
    for clip in clips:
        rows += rows_for(clip, [(0, int(clip.stem))])
    best = best_in_other_video(Index(tmp_path / "index"), load_samples(rows))
    assert best.span == pytest.approx((12, 15), abs=0.3)


def test_a_query_is_known_however_it_is_typed(index, folder):
    assert is_learned(index, rows_for(folder / "labelled.mp4", query="The  sky."), "the sky")


def test_labels_may_name_a_copy_of_an_indexed_video(index, folder, tmp_path):
    copy = shutil.copy(folder / "labelled.mp4", tmp_path / "copy.mp4")
    assert is_learned(index, rows_for(copy))


def test_the_labels_of_a_video_that_was_replaced_teach_nothing(archive):
    archive.index()
    scripted.write_video(archive.a, LABELLED)
    samples = load_samples(rows_for(archive.a))
    assert examples_of(samples, Index(archive.folder).snapshot).event_count == 0


def test_a_label_speaks_of_its_span_and_its_flanks_only(index, folder):
    samples = load_samples(rows_for(folder / "labelled.mp4", [(10, 12.5)]))
    expected = {7: 0, 8: 0, 9: 0, 10: 1, 11: 1, 12: 0.5, 13: 0, 14: 0, 15: 0}
    assert targets_by_second(index, samples) == expected


def test_a_label_of_a_clip_says_nothing_outside_it(index, folder):
    rows = rows_for(folder / "labelled.mp4", [(0, 2)], clip_start=10, clip_end=13)
    assert targets_by_second(index, load_samples(rows)) == {10: 1, 11: 1, 12: 0}


def test_an_event_in_anothers_flank_is_still_an_event(index, folder):
    samples = load_samples(rows_for(folder / "labelled.mp4", [(2, 4), (5, 6)]))
    targets = targets_by_second(index, samples)
    assert [targets[second] for second in range(2, 7)] == [1, 1, 0, 1, 0]


def test_a_rejection_speaks_of_its_stretch_only(index, folder, tmp_path):
    review = Review(out=tmp_path / "reviewed.jsonl")
    review.reject(Moment(folder / "labelled.mp4", QUERY, Span(6, 8)), 0)
    samples = load_samples(review.path)
    assert targets_by_second(index, samples) == {6: 0, 7: 0}


def test_very_many_labels_are_thinned_out(index, folder, monkeypatch):
    monkeypatch.setattr(examples, "_MAX_LABELS", 2)
    samples = load_samples(rows_for(folder / "labelled.mp4"))
    targets = targets_by_second(index, samples)
    assert [second for second, target in targets.items() if target] == [2, 3, 29, 30]


def test_the_scan_gives_the_scores_that_the_fit_sees(archive, monkeypatch):
    # Each video gets a shard of its own, and its unchanged seconds share a row.
    monkeypatch.setattr(shards, "_FULL_SHARD_ROWS", 1)
    archive.index()
    snapshot = Index(archive.folder).snapshot
    weights = np.random.default_rng(0).normal(size=(3, snapshot.vectors[0].shape[1]))

    features = probe._features(np.arange(len(snapshot.times)), snapshot)
    expected = features @ weights.ravel() + 0.25
    assert len(snapshot.vectors) == 2
    assert probe.Probe(weights, 0.25).scores(snapshot) == pytest.approx(expected, abs=0.02)


def test_no_change_is_seen_from_one_video_to_the_next(index):
    last_row = index.snapshot.rows_of(0).stop - 1
    neighbours = index.snapshot.neighbours_of(np.array([last_row, last_row + 1]))

    assert neighbours.previous.tolist() == [last_row - 1, last_row + 1]
    assert neighbours.next.tolist() == [last_row, last_row + 2]


@pytest.mark.parametrize("seed", range(3))
def test_the_regression_is_scikit_learns_ridge(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(12, 30)).astype(np.float32)
    targets = rng.random(12)
    row_weights = rng.choice([0, 0.1, 1], 12)
    weights, bias = probe._Regression(features, targets).fit(row_weights)

    with_constant = np.column_stack([features - features.mean(axis=0), np.ones(12)])
    ridge = Ridge(probe._RIDGE, fit_intercept=False).fit(with_constant, targets, row_weights)
    assert features @ weights + bias == pytest.approx(ridge.predict(with_constant), abs=1e-3)


@pytest.fixture
def checked_hit(folder, monkeypatch):
    """Return a function that gives the other video's best learned hit, after a model's check."""

    def checked_hit(script):
        model = scripted.ScriptedModel(script, window=len(LABELLED))

        class ScriptedGrounder:
            def __init__(self, *_, **__):
                self.models = scripted.model_set(model)

        monkeypatch.setattr("video_opd.retrieval.index.Grounder", ScriptedGrounder)
        index = Index(folder / "index", "owner/scripted", confidence="agreement")
        return best_in_other_video(index, load_samples(rows_for(folder / "labelled.mp4")))

    return checked_hit


def test_a_model_that_agrees_with_a_learned_hit_moves_its_edges(checked_hit):
    assert checked_hit(lambda _: "12.5-15").span == (12.5, 15)


@pytest.mark.parametrize("answer", ["2-4", "0-20", "none"])
def test_a_model_that_disagrees_with_a_learned_hit_changes_only_its_confidence(
    answer, checked_hit, index, folder
):
    unchecked = best_in_other_video(index, load_samples(rows_for(folder / "labelled.mp4")))
    hit = checked_hit(lambda _: answer)
    assert replace(hit, confidence=None) == unchecked


def test_the_command_reads_a_table_of_labels(folder, cli, tmp_path):
    lines = ["film,query,start,end"]
    lines += [f"labelled.mp4,{QUERY},{start},{end}" for start, end in BLUE_SPANS]
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    flags = ["--labels", tmp_path / "labels.csv", "--videos", folder, "--columns", "video=film"]
    done = cli("search", QUERY, "--index", folder / "index", *flags)
    assert "learned 'sky', which has 4 labelled spans" in done.err


def test_videos_without_labels_is_refused(folder):
    with pytest.raises(UserError, match="give --labels"):
        video_opd.search(QUERY, index=folder / "index", videos=folder)


def test_an_index_refuses_labels_that_have_not_been_read(index, folder, tmp_path):
    labels = helpers.write_rows(tmp_path / "labels.jsonl", rows_for(folder / "labelled.mp4"))
    with pytest.raises(UserError, match="load_samples"):
        index.search(QUERY, labels=str(labels))
