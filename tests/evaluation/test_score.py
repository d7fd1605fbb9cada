import json

import helpers
import pytest

from video_opd.evaluation.score import score
from video_opd.utils.errors import UserError

LABELS = [
    ("a", "A door opens.", [0, 10]),
    ("a", "A dog.", [0, 40]),
    ("b", "A cat.", [10, 30]),
    ("c", "x", [0, 10]),
]
GUESSES = [[[0, 10], [20, 30]], [[0, 20]], [[30, 10]]]  # IoU 1, 0.5, reversed; none for the last
SCORES = {"samples": 4, "miou": 37.5, "r@0.5": 50, "r@0.7": 25, "unparsed": 1, "missing": 1}
CASES = list(enumerate(zip(LABELS, GUESSES, strict=False)))

FILES = {
    "video-opd": [
        {"video": v, "query": q, "answer": json.dumps(guess)} for _, ((v, q, _), guess) in CASES
    ],
    "timelens": [
        {f"{v}.mp4>>>{q.rstrip('.')}>>>{label}": {"timestamps": g}}
        for _, ((v, q, label), g) in CASES
    ],
    "moment-detr": [
        {"qid": 7 + i, "pred_relevant_windows": [[*span, 0.5] for span in g]} for i, (_, g) in CASES
    ],
    "table": [
        {"video": v, "query": q, "start": g[0][0], "end": g[0][1]} for _, ((v, q, _), g) in CASES
    ],
    "timechat": {
        str(i): {"timestamp": g, "query": q, "vid": f"{v}.mp4"} for i, ((v, q, _), g) in CASES
    },
}


@pytest.fixture
def data(tmp_path):
    rows = [
        {
            "qid": 7 + i,
            "vid": v,
            "query": q,
            "relevant_windows": [label],
            "duration": 30 * i + 30,
            "source": v,
        }
        for i, (v, q, label) in enumerate(LABELS)
    ]
    return helpers.write_rows(tmp_path / "labels.jsonl", rows)


def saved(path, content):
    return helpers.write_rows(path, content[::-1] if isinstance(content, list) else [content])


@pytest.mark.parametrize("form", FILES)
def test_every_format_scores_alike_and_what_is_missing_is_a_miss(form, data, tmp_path):
    result = score([saved(tmp_path / "p", FILES[form])], data)
    assert {name: result[name] for name in ["format", *SCORES]} == {"format": form, **SCORES}
    assert [miss["status"] for miss in result["misses"]] == ["reversed", "missing"]
    assert {
        a: {k: (p["samples"], p["miou"]) for k, p in parts.items()}
        for a, parts in result["by"].items()
    } == {
        "source": {"a": (2, 75), "b": (1, 0), "c": (1, 0)},
        "video_length": {"up to 30 s": (1, 100), "30 s to 2 min": (3, pytest.approx(50 / 3))},
        "moment_length": {"up to 10 s": (2, 50), "10 to 30 s": (1, 0), "over 30 s": (1, 50)},
    }


def test_timelens_needs_no_data_and_c1_a_late_label_is_scored_as_published(tmp_path):
    entries = {
        "a.mp4>>>x>>>[20.0, 40.0]": {"timestamps": [[20, 30]], "answers": "1 - 2", "duration": 30},
        "a.mp4>>>y >>> z>>>(0, 8)": {"answers": "The event happens in 0 - 2 seconds."},
        "a.mp4>>>w>>>[0, 8]": {},
    }
    for content in (entries, [{key: value} for key, value in entries.items()] * 2):
        result = score([saved(tmp_path / "p", content)])
        assert (result["samples"], result["miou"], result["unparsed"]) == (3, 25, 1)


def test_timechats_numbers_are_not_trusted_against_its_queries(data, tmp_path):
    shifted = {str(int(key) + 1): entry for key, entry in FILES["timechat"].items()}
    assert score([saved(tmp_path / "p", shifted)], data)["miou"] == 37.5


@pytest.mark.parametrize(
    ("field", "values"),
    [("video", ["cam1/v.mp4", "cam2/v.mp4"]), ("id", [1, 2]), ("clip", [[0, 20], [20, 40]])],
)
def test_samples_that_share_a_query_keep_their_own_predictions(field, values, tmp_path):
    rows = [
        {"video": "v", "query": "x", field: value, "spans": [[9 * i, 9 * i + 5]]}
        for i, value in enumerate(values)
    ]
    clips = [
        dict(zip(("clip_start", "clip_end"), row.get("clip", ()), strict=False)) for row in rows
    ]
    data = helpers.write_rows(
        tmp_path / "d", [row | clip for row, clip in zip(rows, clips, strict=True)]
    )
    assert score([saved(tmp_path / "p", rows)], data, join_rows=False)["miou"] == 100
    assert [
        score([saved(tmp_path / "p", [row])], data, join_rows=False)["miou"] for row in rows
    ] == [50, 50]


def test_a_retry_replaces_the_first_try_and_other_fields_do_not_matter(data, tmp_path):
    row = {"video": "a", "query": "A dog.", "status": "ok", "correct": True}
    tries = helpers.write_rows(
        tmp_path / "p", [row | {"answer": ""}, row | {"answer": [[0, 40, 0.9]]}]
    )
    assert score([tries], data)["miou"] == 25
    ours = {"format_version": 1, "index": 0, "labels": [[0, 40]], "spans": [[0, 40]]}
    assert (
        score([helpers.write_rows(tmp_path / "p", [FILES["video-opd"][1] | ours] * 2)])["samples"]
        == 1
    )


def test_a_paired_interval_sees_what_two_separate_ones_do_not(cli, tmp_path):
    def file(name, gain, count):
        entries = {f"{i}>>>x>>>[0, 100]": {"timestamps": [[0, 2 * i + gain]]} for i in range(count)}
        return saved(tmp_path / name, entries)

    result = json.loads(cli("score", file("a", 1, 40), file("b", 3, 40), "--json").out)
    assert result["second"]["intervals"]["miou"][0] < result["first"]["miou"]
    assert result["difference"]["intervals"]["miou"] == pytest.approx([2, 2])
    assert "+2.00" in cli("score", tmp_path / "a", tmp_path / "b").out
    assert score([file("short", 1, 30), tmp_path / "a"])["first"]["missing"] == 10


def test_answers_to_questions(tmp_path):
    asked = {"question": "Which?\nA. up\nB. down", "answer": "B. down"}
    rows = {
        "v": {
            "speed": [asked | {"prediction": text} for text in ("B", "up")],
            "order": [asked | {"prediction": ""}],
        }
    }
    result = score([saved(tmp_path / "p", rows)])
    assert (result["accuracy"], result["unparsed"]) == (pytest.approx(100 / 3), 1)
    assert {name: part["accuracy"] for name, part in result["by"]["category"].items()} == {
        "speed": 50,
        "order": 0,
    }


def test_a_mistake_is_named(data, tmp_path):
    cut = saved(tmp_path / "cut", FILES["timelens"])
    cut.write_text(cut.read_text()[:-20])
    assert score([cut], data)["missing"] == 2
    for path, labels, message in [
        (cut, None, "line 3: not valid JSON"),
        (saved(tmp_path / "a", FILES["moment-detr"]), None, "holds no labels"),
        (
            saved(tmp_path / "b", [{"video": "z", "query": "z", "answer": ""}]),
            data,
            "right file and split",
        ),
        (data, data, "no predictions in a known format"),
        (
            saved(tmp_path / "c", [FILES["video-opd"][0] | {"format_version": 9}]),
            data,
            "format version 9",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            score([path], labels)
