import json

import helpers
import pytest

from video_opd import load_samples, split, train
from video_opd.utils.errors import UserError

ROWS = [
    {"video": f"{video}.mp4", "query": query, "start": 1, "end": 2, "Person": f"p{video % 30}"}
    for video in range(300)
    for query in "xy"
]


def parts(folder, field="video"):
    return {
        part: {row[field] for row in helpers.read_rows(folder / f"{part}.jsonl")}
        for part in ("train", "val", "test")
    }


def test_no_video_is_in_two_parts_and_no_row_is_lost(cli, tmp_path):
    data = helpers.write_rows(tmp_path / "all.jsonl", ROWS)
    result = json.loads(cli("split", data, "--out", tmp_path / "a", "--val", 0.2, "--json").out)
    sizes = [len(videos) for videos in parts(tmp_path / "a").values()]
    assert sum(sizes) == 300 and sizes == pytest.approx([210, 60, 30], abs=21) == [
        its["videos"] for its in result.values()
    ]
    back = [row for its in result.values() for row in helpers.read_rows(tmp_path / its["out"])]
    assert sorted([row[name] for name in ROWS[0]] for row in back) == sorted(
        [*row.values()] for row in ROWS
    )


def test_added_rows_move_none_and_a_seed_does(tmp_path):
    for name, rows, seed in (("few", ROWS[:200], 0), ("all", ROWS[::-1], 0), ("other", ROWS, 1)):
        split(rows, tmp_path / name, seed=seed)
    few, every, other = (parts(tmp_path / name) for name in ("few", "all", "other"))
    assert all(few[part] < every[part] != other[part] for part in few)


def test_videos_with_no_label_go_to_training(tmp_path):
    result = split(
        ROWS[:20] + [{"video": f"bare {n}.mp4", "query": "x"} for n in range(99)], tmp_path
    )
    assert [its["samples"] - its["labelled"] for its in result.values()] == [99, 0, 0]


def test_by_a_column(tmp_path):
    split(ROWS, tmp_path, by="Person")
    assert sum(map(len, parts(tmp_path, "Person").values())) == 30
    with pytest.raises(UserError, match=r"600 of 600 samples .* have no 'site'"):
        split(ROWS, tmp_path, by="site")


@pytest.mark.parametrize("by", [None, "Source", "ID"])
def test_columns_that_are_named_like_ours_are_read_back(by, tmp_path):
    rows = [
        {"Video": "x", "Video file": f"{n}.mp4", "Query": "y", "Source": n, "ID": n, "Query ID": 1}
        for n in range(9)
    ]
    parts = [its["out"] for its in split(rows, tmp_path, by=by).values()]
    assert sorted((s.video, s.source) for s in load_samples(parts)) == [
        (f"{n}.mp4", str(n)) for n in range(9)
    ]


def test_one_file_under_several_names_stays_together_and_few_videos_fill_every_part(tmp_path):
    (tmp_path / "v").mkdir()
    for name in "abc":
        (tmp_path / "v" / f"{name}.mp4").touch()
    rows = [
        {"video": form.format(name), "query": "x"}
        for name in "abc"
        for form in ("{}", "v/{}.mp4", "{}.mp4")
    ]
    result = split(rows, tmp_path / "out", videos=tmp_path)
    assert [len({s.path for s in load_samples(its["out"])}) for its in result.values()] == [1, 1, 1]
    with pytest.raises(UserError, match="3 parts need as many videos, and there are 2"):
        split(rows[:6], tmp_path / "out", videos=tmp_path)


def test_it_replaces_only_what_it_wrote(tmp_path):
    split(ROWS[:100], tmp_path)
    split(ROWS, tmp_path)
    with pytest.raises(UserError, match="would replace the input"):
        split(tmp_path / "train.jsonl", tmp_path)
    (tmp_path / "val.jsonl").write_text("mine")
    with pytest.raises(UserError, match="not ours to replace"):
        split(ROWS, tmp_path)
    with pytest.raises(UserError, match=r"shares such as 0\.1"):
        split(ROWS, tmp_path, val=10)


def test_train_holds_out_labelled_videos_and_warns_of_shared_ones(demo, tmp_path, caplog):
    rows = [
        row if at < 8 else {"video": row["video"], "query": row["query"]}
        for at, row in enumerate(helpers.read_rows(demo.test))
    ]
    how = {"student": demo.student, "method": "sft", "videos": demo.folder, "steps": 1}
    summary = train(data=rows, val_share=0.1, out=tmp_path / "a", **how)
    (held,) = {
        row["video"] for row in helpers.read_rows(tmp_path / "a" / "validation" / "before.jsonl")
    }
    assert held in {row["video"] for row in rows[:8]} and "miou" in summary["best"]
    assert helpers.metrics(tmp_path / "a", "videos") == [1] and "share videos" not in caplog.text
    (tmp_path / "copy.mp4").write_bytes(demo.video.read_bytes())
    train(
        data=rows, val_data=[rows[0] | {"video": tmp_path / "copy.mp4"}], out=tmp_path / "b", **how
    )
    assert "share videos" in caplog.text and "copy.mp4" in caplog.text
