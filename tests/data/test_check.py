import json

import helpers

from video_opd import check

TABLE = """video,query,start,end,duration
good,fine,1,2,4
good,reversed,3,2,4
good,ends late,1,9,4
good,unlabelled,,,4
longer,x,1,2,30
absent,x,1,2,
broken,x,1,2,
twice,x,1,2,
"""


def test_check_lists_each_problem_with_its_line(cli, tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    for name in ("good.mp4", "longer.mp4", "twice.mp4", "twice.mkv"):
        helpers.steady(tmp_path / name, 4, 5)
    (tmp_path / "broken.mp4").touch()
    alone = json.loads(cli("check", tmp_path / "a.csv", "--json").out)
    assert [alone[name] for name in ("format", "videos", "samples", "total", "labelled")] == [
        "csv",
        5,
        7,
        8,
        6,
    ]
    assert [problem["line"] for problem in alone["problems"]] == [3]

    done = cli("check", tmp_path / "a.csv", "--videos", tmp_path)
    expected = {
        3: "not before its end",
        4: "ends at 9 s, after the end of good at 4.0 s (kept)",
        6: "is 4.0 s long, and the file says 30.0 s (kept)",
        7: "not found",
        8: "not a video",
        9: "could be",
    }
    assert done.code == 0 and "usable     4" in done.out
    for text, (line, problem) in zip(
        done.out.split("\n\n")[0].splitlines()[7:], expected.items(), strict=True
    ):
        assert text.startswith(f"a.csv, line {line}: ") and problem in text


def test_a_video_under_two_names_counts_once_and_unsure_labels_are_counted(demo):
    row = {"query": "x", "start": 1, "end": 2, "labelled_by": "model:m"}
    rows = [
        row | {"video": name, "confidence": sure}
        for name, sure in ((demo.video.stem, 0.2), (demo.video.name, 0.9))
    ]
    result = check(rows, demo.folder)
    assert (result["videos"], result["unsure"]) == (1, 1)
