"""A sample has a key that stays the same, and tells an absent query from an unlabelled one."""

import pickle
import subprocess
import sys

import helpers
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import check, load_samples
from video_opd.grounding.spans import Span

# There are so few values that many rows come out equal.
ROW = st.fixed_dictionaries(
    {"video": st.sampled_from("ab"), "query": st.sampled_from("xy")},
    optional={
        "spans": st.sampled_from(["1-2", "1-3"]),
        "source": st.sampled_from("st"),
        "id": st.just(1),
    },
)
ROWS = st.lists(ROW, min_size=1, max_size=12)


@pytest.fixture(scope="module")
def keys_of(tmp_path_factory):
    """Return a function that gives the keys of rows, as they are read from a file."""
    path = tmp_path_factory.mktemp("keys") / "rows.jsonl"

    def keys_of(rows):
        return [sample.key for sample in load_samples(helpers.write_rows(path, rows))]

    return keys_of


@given(rows=ROWS)
def test_every_row_has_a_key_of_its_own(rows, keys_of):
    assert len(set(keys_of(rows))) == len(rows)


@given(rows=ROWS, further_rows=st.lists(ROW, max_size=6))
def test_keys_stay_when_other_rows_come_before_and_repeats_after(rows, further_rows, keys_of):
    other_rows = [row for row in further_rows if row not in rows]

    keys = keys_of(other_rows + rows + rows)

    first = len(other_rows)
    assert keys[first : first + len(rows)] == keys_of(rows)


@pytest.fixture
def data(tmp_path):
    """Return an annotation file that has its video beside it."""
    folder = tmp_path / "with_video"
    folder.mkdir()
    (folder / "a.mp4").touch()
    rows = [{"video": "a.mp4", "query": query, "start": 1, "end": 2.5} for query in ("x", "y")]
    return helpers.write_rows(folder / "rows.jsonl", rows)


@pytest.mark.slow
def test_a_key_is_the_same_in_another_process_and_wherever_the_video_lies(data, tmp_path):
    moved = helpers.write_rows(tmp_path / "moved.jsonl", helpers.read_rows(data))
    program = (
        "import sys, video_opd\n"
        "for sample in video_opd.load_samples(sys.argv[1]):\n"
        "    print(sample.key)"
    )

    output = subprocess.check_output([sys.executable, "-c", program, moved], text=True)

    assert output.split() == [sample.key for sample in load_samples(data)]


def test_a_key_survives_pickling(data):
    sample = load_samples(data)[0]

    assert pickle.loads(pickle.dumps(sample)).key == sample.key


def test_a_users_own_format_version_is_not_taken_for_ours(tmp_path):
    row = {"format_version": "2.1", "chosen": True, "video_path": "a", "query": "x"}

    (sample,) = load_samples(helpers.write_rows(tmp_path / "a.jsonl", [row]))

    assert sample.query == "x"


@pytest.mark.parametrize("cells", ["none,", "None,none", "N/A,N/A", "[],", "n/a,"])
def test_absent_is_a_label_and_an_empty_cell_is_not(cells, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f"video,query,start,end\na,x,1,2\na,y,{cells}\na,z,,\n")

    samples = load_samples(path)

    assert [sample.absent for sample in samples] == [False, True, False]
    assert [sample.labelled for sample in samples] == [True, True, False]
    assert check(path)["problems"] == []


def test_an_empty_list_and_a_span_of_zeros_are_absent(tmp_path):
    rows = []
    for spans in ([[1, 2], [5, 6]], [], [[0, 0]], None):
        rows.append({"video": "a", "query": "x", "spans": spans})

    samples = load_samples(helpers.write_rows(tmp_path / "a.jsonl", rows))

    assert [len(sample.spans) for sample in samples] == [2, 0, 0, 0]
    assert [sample.absent for sample in samples] == [False, True, True, False]
    assert [sample.problem for sample in samples] == [None] * 4


def test_a_correction_that_leaves_two_labels_in_a_row_is_a_problem(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('video,query,start,end,spans,labelled_by\na,x,5,8,none,\na,y,,,"[[1,2]]",\n')

    with_two_labels, with_one_label = load_samples(path)

    assert "empty one or the other" in with_two_labels.problem
    assert with_one_label.spans == (Span(1, 2),)
