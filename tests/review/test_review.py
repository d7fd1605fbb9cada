"""Listing and deciding, in several tabs and sessions."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import helpers
import pytest
from review_files import MODEL, make_videos, model_row

from video_opd import load_samples, split
from video_opd.grounding.spans import Span
from video_opd.review.items import Conflict, Counts, Kind, Moment, Status
from video_opd.review.review import Review
from video_opd.utils.errors import DiskFull, UserError


def item_of(review, query, index=0):
    return [item for item in review.items() if item.query == query][index]


def accept(review, query, span=None, index=0, tab=""):
    item = item_of(review, query, index)
    return review.accept(item.id, item.version, span, tab=tab)


def reject(review, query, index=0, tab=""):
    item = item_of(review, query, index)
    return review.reject(item.id, item.version, tab=tab)


def saved(review, query):
    return [sample for sample in load_samples(review.path) if sample.query == query]


def edit_rows(path, query, **cells):
    rows = helpers.read_rows(path)
    helpers.write_rows(path, [row | cells if row["query"] == query else row for row in rows])


def test_there_is_an_item_for_each_span_and_the_least_confident_comes_first(labels):
    items = Review(labels).items()

    assert [(item.query, item.kind, item.span) for item in items] == [
        ("unsure", Kind.SPAN, (26, 28)),
        ("never", Kind.NONE, None),
        ("twice", Kind.SPAN, (10, 14)),
        ("twice", Kind.SPAN, (50, 54)),
        ("unlabelled", Kind.UNLABELLED, None),
        ("by hand", Kind.SPAN, (1, 3)),
        ("reversed", Kind.FAULTY, None),
    ]


def test_a_table_from_another_tool_is_sorted_by_its_confidence_and_keeps_it(videos, tmp_path):
    table = tmp_path / "detections.csv"
    table.write_text("video,query,start,end,Confidence\na.mp4,sure,1,2,0.9\na.mp4,unsure,1,2,20%\n")
    review = Review(table, videos=videos)
    unsure, sure = review.items()
    review.accept(unsure.id, unsure.version)

    assert (unsure.confidence, sure.confidence) == (0.2, 0.9)
    assert [row.get("confidence") for row in helpers.read_rows(review.path)] == [0.9, None]


def test_opening_writes_nothing(labels):
    Review(labels).items()

    assert list(labels.parent.iterdir()) == [labels]


def test_an_accepted_span_is_a_persons_and_its_neighbour_stays_the_models(labels):
    review = Review(labels)
    accept(review, "twice", Span(11, 15))

    rows = [(row.spans, row.labelled_by, row.confidence) for row in saved(review, "twice")]
    assert rows == [(((11, 15),), "", None), (((50, 54),), MODEL, 0.9)]


def test_further_columns_stay(labels):
    review = Review(labels)
    reject(review, "twice")

    rows = [row for row in helpers.read_rows(review.path) if row["query"] == "twice"]
    assert [row["camera"] for row in rows] == ["north", "north"]


def test_edges_that_leave_their_window_widen_it(labels):
    review = Review(labels)
    accept(review, "unsure", Span(27, 35))

    (sample,) = saved(review, "unsure")
    assert (sample.clip, sample.label_in_video) == ((24, 35), ((27, 35),))


def test_a_rejection_says_none_of_its_span_alone(labels):
    review = Review(labels)
    reject(review, "unsure")

    (sample,) = saved(review, "unsure")
    assert (sample.absent, sample.clip) == (True, (26, 28))


@pytest.mark.parametrize("query", ["never", "unlabelled", "reversed"])
def test_a_rejected_item_with_no_span_is_left_out(labels, query):
    review = Review(labels)

    assert reject(review, query).status == Status.REJECTED
    assert not saved(review, query)


def test_a_rejected_label_after_the_videos_end_is_left_out(labels, videos):
    review = Review(labels)
    review.reject(Moment(videos / "a.mp4", "late", Span(500, 502)), 0)

    assert not saved(review, "late")


@pytest.mark.parametrize("query", ["never", "unlabelled", "reversed"])
def test_any_item_can_be_given_a_span(labels, query):
    review = Review(labels)
    accept(review, query, Span(2, 9))

    (sample,) = saved(review, query)
    assert (sample.spans, sample.problem, sample.by_model) == (((2, 9),), None, False)


def test_a_confirmed_none_is_a_persons(labels):
    review = Review(labels)
    accept(review, "never")

    (sample,) = saved(review, "never")
    assert (sample.absent, sample.clip, sample.by_model) == (True, None, False)


@pytest.mark.parametrize("span", [None, (5, 5), (-1, 2), (1, float("nan")), (130, 140)])
def test_what_is_no_span_is_refused_and_nothing_is_saved(labels, span):
    review = Review(labels)

    with pytest.raises(UserError):
        accept(review, "unlabelled", span and Span(*span))
    assert not review.path.exists()


def test_a_table_with_its_own_headers_is_saved_to_be_read_with_no_flags(
    tmp_path, videos, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("Film;Was;Von;Bis\na;Tür;0:01,5;0:03\nb;Tür;0:04;0:06\n")
    review = Review("log.csv", videos=videos, columns="video=Film,query=Was,start=Von,end=Bis")
    accept(review, "Tür")

    monkeypatch.chdir(videos.parent)
    samples = load_samples(tmp_path / "log.reviewed.jsonl")
    assert [(sample.path, sample.spans) for sample in samples] == [
        (videos / "a.mp4", ((1.5, 3),)),
        (videos / "b.mp4", ((4, 6),)),
    ]


def test_a_hit_is_found_again_in_a_later_session_under_another_spelling(tmp_path, videos):
    (tmp_path / "link").symlink_to(videos)
    hit = Moment(videos / "a.mp4", "A door", Span(4, 6))
    Review(index=tmp_path / "index").accept(hit, 0, Span(5, 7))

    same_hit = Moment(tmp_path / "link" / "a.mp4", "a door.", Span(4.0001, 6))
    item = Review(index=tmp_path / "index").item(same_hit)
    assert (item.status, item.span) == (Status.ACCEPTED, (5, 7))


def test_the_decisions_on_an_index_are_saved_outside_its_folder(tmp_path):
    assert Review(index=tmp_path / "index").path == tmp_path / "index.reviewed.jsonl"


# Undo, tabs and servers


def test_undo_goes_back_step_by_step_after_a_restart(labels, videos):
    review = Review(labels)
    before = [(item.id, item.status, item.span) for item in review.items()]
    accept(review, "twice", Span(11, 15))
    reject(review, "twice")
    reject(review, "reversed")
    review.add(Moment(videos / "c.mp4", "new", Span(1, 2)))

    review = Review(labels)
    statuses = [review.undo().status for _ in range(4)]

    assert statuses == [Status.PENDING, Status.PENDING, Status.ACCEPTED, Status.PENDING]
    assert [(item.id, item.status, item.span) for item in review.items()] == before
    assert review.undo() is None


def test_an_undone_label_is_the_models_again(labels):
    review = Review(labels)
    accept(review, "unsure", Span(27, 35))
    review.undo()

    (sample,) = saved(review, "unsure")
    assert (sample.clip, sample.labelled_by, sample.confidence) == ((24, 32), MODEL, 0.2)


def test_a_stale_decision_is_refused_with_the_present_state(labels):
    first, second = Review(labels), Review(labels)
    stale = item_of(second, "unsure")
    present = accept(first, "unsure", Span(25, 29))

    with pytest.raises(Conflict) as refusal:
        second.reject(stale.id, stale.version)
    assert refusal.value.item == present


def test_a_tab_undoes_its_own_decision_and_not_a_later_one_of_another(labels):
    review = Review(labels)
    accept(review, "unsure", tab="left")
    accept(review, "never", tab="right")

    assert review.undo(tab="left").query == "unsure"


def test_undo_passes_over_an_item_that_another_tab_has_changed_and_says_so(labels):
    review = Review(labels)
    accept(review, "never", tab="left")
    accept(review, "unsure", tab="left")
    reject(review, "unsure", tab="right")

    with pytest.raises(Conflict):
        review.undo(tab="left")
    assert review.undo(tab="left").query == "never"
    assert item_of(review, "unsure").status == Status.REJECTED


def test_one_item_can_be_undone_from_a_new_tab(labels):
    item = reject(Review(labels), "unsure", tab="closed")

    assert Review(labels).undo_item(item.id, item.version).status == Status.PENDING


def test_two_servers_that_decide_at_once_lose_nothing(labels, videos):
    reviews = [Review(labels), Review(labels)]

    def add(number):
        reviews[number % 2].add(Moment(videos / "c.mp4", f"query {number}", Span(1, 2)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert Review(labels).counts() == Counts(pending=7, accepted=12, rejected=0)


_ADD_FOR_EVER = """
import itertools, sys
from video_opd.review.review import Moment, Review, Span
review = Review(sys.argv[1])
for number in itertools.count():
    review.add(Moment(sys.argv[2], f"query {number}", Span(1, 2)))
    print(number, "torch" in sys.modules, flush=True)
"""


@pytest.mark.slow
def test_a_kill_loses_no_decision_that_returned_and_no_torch_is_loaded(labels, videos):
    command = [sys.executable, "-c", _ADD_FOR_EVER, labels, videos / "c.mp4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(10)]
        process.kill()
        lines += process.stdout.readlines()

    review = Review(labels)
    assert review.counts().accepted in (len(lines), len(lines) + 1)
    assert lines[9].split() == ["9", "False"]
    assert accept(review, "unsure").status == Status.ACCEPTED


def test_a_decision_that_finds_the_disk_full_is_not_shown_as_made(labels, monkeypatch):
    review = Review(labels)
    accept(review, "never")

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fail)
        with pytest.raises(DiskFull):
            accept(review, "unsure")
    assert review.counts().accepted == 1


# Whose file it is


def test_the_original_is_never_changed(labels):
    content = labels.read_bytes()
    reject(Review(labels), "by hand")

    assert labels.read_bytes() == content


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.reviewed.jsonl"])
def test_a_file_that_is_not_ours_is_refused(labels, name):
    out = labels.with_name(name)
    out.write_bytes(labels.read_bytes())

    with pytest.raises(UserError, match="another --out"):
        Review(labels, out=out)


def test_the_saved_file_as_the_labels_continues_it(labels):
    first = Review(labels)
    reject(first, "unsure")

    second = Review(first.path)
    assert (second.path, second.items()) == (first.path, first.items())


def test_a_split_of_the_saved_file_keeps_its_rejections_and_is_not_written_to(labels, videos):
    review = Review(labels)
    reject(review, "unsure")
    split(review.path, labels.parent / "parts", val=0.5, test=0)

    parts = [Review(labels.parent / "parts" / f"{part}.jsonl") for part in ("train", "val")]
    assert sum(part.counts().rejected for part in parts) == 1
    assert parts[0].path.name == "train.reviewed.jsonl"


def test_a_later_releases_file_is_refused(labels):
    review = Review(labels)
    reject(review, "unsure")
    edit_rows(review.path, "by hand", review_format=99)

    with pytest.raises(UserError, match="Upgrade"):
        Review(labels)


# Edits by hand, and changes of the original


def test_lines_that_were_added_by_hand_stay_as_they_are(labels):
    review = Review(labels)
    accept(review, "never")
    added = '{"video": "c.mp4", "Query": "typed", "start": "0:05", "end": 7, "tags": [1]}\n{oops\n'
    review.path.write_text(review.path.read_text() + added)

    accept(review, "unsure")
    assert review.path.read_text().endswith(added)
    assert accept(review, "typed").span == (5, 7)


def test_an_edit_by_hand_is_not_overwritten_by_a_stale_tab_or_by_undo(labels):
    review = Review(labels)
    stale = accept(review, "by hand")
    edit_rows(review.path, "by hand", end=8)

    with pytest.raises(Conflict):
        review.reject(stale.id, stale.version)
    with pytest.raises(Conflict):
        review.undo()
    assert saved(review, "by hand")[0].spans == ((1, 8),)


def test_a_rejection_that_has_lost_its_stretch_is_faulty_and_no_label_for_the_video(labels):
    review = Review(labels)
    reject(review, "unsure")
    edit_rows(review.path, "unsure", shown_from=None, shown_to=None)

    assert "needs the stretch" in saved(review, "unsure")[0].problem


def test_changes_of_the_original_arrive_and_undo_nothing(labels, videos):
    review = Review(labels)
    reject(review, "twice")
    kept_rows = [row for row in helpers.read_rows(review.path) if row["query"] != "unlabelled"]
    helpers.write_rows(review.path, kept_rows)

    # The model has labelled again: every row differs, one is gone, and one has a new span.
    rows = [row | {"take": 2} for row in helpers.read_rows(labels) if row["query"] != "never"]
    rows[1] = model_row(str(videos / "a.mp4"), "twice", [[10, 14], [50, 54], [70, 72]], 0.9)
    rows[0]["end"] = 4
    helpers.write_rows(labels, rows)

    assert [(item.query, item.span, item.status) for item in Review(labels).items()] == [
        ("unsure", (26, 28), Status.PENDING),
        ("twice", (10, 14), Status.REJECTED),
        ("twice", (50, 54), Status.PENDING),
        ("twice", (70, 72), Status.PENDING),
        ("by hand", (1, 4), Status.PENDING),
        ("reversed", None, Status.PENDING),
    ]


def test_a_decided_row_outlives_its_original(labels):
    accept(Review(labels), "unsure")
    labels.write_text(json.dumps(helpers.read_rows(labels)[0]))

    assert [item.query for item in Review(labels).items()] == ["unsure", "by hand"]


def test_a_deleted_saved_file_starts_the_review_again(labels):
    review = Review(labels)
    accept(review, "unsure")
    review.path.unlink()
    accept(review, "never")

    assert Review(labels).counts() == Counts(pending=6, accepted=1, rejected=0)


def test_decisions_follow_videos_that_have_moved(tmp_path):
    old_folder = make_videos(tmp_path / "old", ["a"])
    labels = helpers.write_rows(tmp_path / "labels.jsonl", [model_row("a", "x", [[1, 2]], 0.5)])
    reject(Review(labels, videos=old_folder), "x")
    new_folder = old_folder.rename(tmp_path / "new")

    review = Review(labels, videos=new_folder)
    assert review.counts() == Counts(pending=0, accepted=0, rejected=1)
    assert saved(review, "x")[0].video == str(new_folder / "a.mp4")
