"""After any decisions, undos and restarts, training sees what the person said, and no more."""

from pathlib import Path
from random import Random

import helpers
import pytest
from review_files import make_videos, model_row, prepared

import video_opd
from video_opd.grounding.sets import subtract_spans
from video_opd.grounding.spans import Span, overlaps_any
from video_opd.review.items import Conflict, Moment, Status
from video_opd.review.review import Review

STUDENT = Path(video_opd.__file__).parent / "demo" / "models" / "student"
QUERIES = ("red", '=1, "größer"')
STEPS = 25


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_videos(tmp_path_factory.mktemp("videos"))


def draw_span(rng):
    start = rng.randrange(0, 80) / 2
    return Span(start, start + rng.choice([1, 2, 5, 20]))


def write_labels(folder, rng):
    """Write unsure labels, which training leaves out until they are decided, and one sure one."""
    rows = [{"video": "c", "query": "anchor", "start": 60, "end": 64}]
    for video in "ab":
        for query in QUERIES:
            spans = [draw_span(rng) for _ in range(rng.randint(1, 3))]
            rows.append(model_row(video, query, spans, rng.choice([0.1, 0.3])))
    return helpers.write_rows(folder / "labels.jsonl", rows)


def play(labels, videos, rng):
    """Decide at random in two tabs of two servers. Return one, and what stands decided."""
    reviews = [Review(labels, videos=videos), Review(labels, videos=videos)]
    decisions = {}  # by id, the (tab, item) of each decision that stands
    for _ in range(STEPS):
        server = rng.randrange(2)
        if rng.random() < 0.15:
            reviews[server] = Review(labels, videos=videos)
        review = reviews[server]
        tab = rng.choice(["left", "right"])

        action = rng.choice(["accept", "move", "reject", "reject", "undo"])
        if action == "undo":
            try:
                item = review.undo(tab=tab)
            except Conflict:
                continue
            if item:
                undone_tab, _ = decisions[item.id].pop()
                assert undone_tab == tab
            continue

        hit = Moment(videos / f"{rng.choice('abc')}.mp4", rng.choice(QUERIES), draw_span(rng))
        ids = [item.id for item in review.items() if item.query != "anchor"]
        target = rng.choice([hit, rng.choice(ids)])
        version = review.item(target).version
        if action == "reject":
            item = review.reject(target, version, tab=tab)
        else:
            span = draw_span(rng) if action == "move" else None
            item = review.accept(target, version, span, tab=tab)
        decisions.setdefault(item.id, []).append((tab, item))

    standing = [steps[-1][1] for steps in decisions.values() if steps]
    return reviews[0], standing


def spans_of(items, status, sample):
    spans = []
    for item in items:
        if (item.status, item.path, item.query) == (status, sample.path, sample.query):
            spans.append(item.span)
    return spans


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_training_sees_the_decisions_that_stand(seed, videos, tmp_path):
    rng = Random(seed)
    review, standing = play(write_labels(tmp_path, rng), videos, rng)

    listed = [item for item in Review(review.path).items() if item.status != Status.PENDING]
    assert {(item.id, item.status, item.span) for item in listed} == {
        (item.id, item.status, item.span) for item in standing
    }

    exhaustive = bool(seed % 2)
    window = [0, 8][seed // 2 % 2]
    run = prepared(review.path, STUDENT, window=window, exhaustive_labels=exhaustive)
    samples = [sample for sample in run.samples if sample.query != "anchor"]

    for sample in samples:
        accepted = spans_of(standing, Status.ACCEPTED, sample)
        rejected = spans_of(standing, Status.REJECTED, sample)
        for span in sample.label_in_video or ():
            assert sum(piece.length for piece in subtract_spans(span, accepted)) < 1e-3
        if not sample.absent:
            continue

        # Only --exhaustive-labels, in a video with an accepted span, reaches beyond a rejection.
        assert not overlaps_any(sample.clip, accepted)
        assert (exhaustive and accepted) or not subtract_spans(sample.clip, rejected)

    for item in standing:
        own = [row for row in samples if (row.path, row.query) == (item.path, item.query)]
        labelled = [span for row in own for span in row.label_in_video or ()]
        if item.status == Status.ACCEPTED:
            assert overlaps_any(item.span, labelled)
        elif not overlaps_any(item.span, spans_of(standing, Status.ACCEPTED, item)):
            assert overlaps_any(item.span, [row.clip for row in own if row.absent])
