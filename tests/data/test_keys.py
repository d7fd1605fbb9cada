import pickle
import subprocess
import sys

import helpers
from hypothesis import given
from hypothesis import strategies as st

from video_opd import load_samples

ROW = st.fixed_dictionaries(
    {"video": st.sampled_from("ab"), "query": st.sampled_from("xy")},
    optional={
        "spans": st.sampled_from(["1-2", "1-3"]),
        "source": st.sampled_from("st"),
        "id": st.just(1),
    },
)


@given(rows=st.lists(ROW, min_size=1, max_size=12), others=st.lists(ROW, max_size=6))
def test_keys_differ_and_stay_when_other_rows_come(rows, others, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")

    def keys(rows):
        return [s.key for s in load_samples(helpers.write_rows(folder / "keys.jsonl", rows))]

    others = [row for row in others if row not in rows]
    assert len(set(keys(rows))) == len(rows)
    assert keys(others + rows + rows)[len(others) :][: len(rows)] == keys(rows)


def test_a_key_is_the_same_in_another_process_and_wherever_the_videos_lie(demo, tmp_path):
    samples = load_samples(demo.test)
    program = "import sys, video_opd; print(*(s.key for s in video_opd.load_samples(sys.argv[1])))"
    moved = helpers.write_rows(tmp_path / "moved.jsonl", helpers.read_rows(demo.test))
    assert subprocess.check_output([sys.executable, "-c", program, moved], text=True).split() == [
        s.key for s in samples
    ]
    assert pickle.loads(pickle.dumps(samples[0])).key == samples[0].key


def test_a_users_own_format_version_is_not_taken_for_ours(tmp_path):
    row = {"format_version": "2.1", "chosen": True, "video_path": "a", "query": "x"}
    assert [
        sample.query for sample in load_samples(helpers.write_rows(tmp_path / "a.jsonl", [row]))
    ] == ["x"]
