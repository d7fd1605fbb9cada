"""In a conversation about a video, the query and the video are found inside the turns."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from exported_files import ASSISTANT_TURN, DOOR, QUESTION, USER_TURN, load_labels, save

from video_opd import load_samples

NUM_FRAMES = 4


def test_parquet_may_hold_the_turns_as_json_text(tmp_path):
    record = {"messages": json.dumps([USER_TURN, ASSISTANT_TURN]), "videos": ["a.mp4"]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a")

    assert load_labels(tmp_path / "a") == [DOOR]


@pytest.mark.parametrize(
    "question",
    [
        'When does the man say "hello"?',
        'a sign reads: "stop"',
        'when he says: "hi" to her',
        'When is it? Answer as: "1 - 2"',
    ],
)
def test_quoted_words_that_are_not_the_query_leave_the_turn_whole(question, tmp_path):
    turns = [{"role": "user", "content": question}, ASSISTANT_TURN]
    path = save(tmp_path, [{"messages": turns, "videos": ["a"]}])

    assert load_labels(path) == [("a", question, ((2, 6),))]


@pytest.fixture
def frame_folder(tmp_path):
    folder = tmp_path / "a"
    folder.mkdir()
    for number in range(NUM_FRAMES):
        (folder / f"{number}.jpg").touch()
    return folder


def sample_of_frames(frame_folder, num_frames, **rate):
    """Return the sample of a conversation whose video is a list of the folder's first frames."""
    frames = [f"{frame_folder.name}/{number}.jpg" for number in range(num_frames)]
    parts = [{"type": "video", "video": frames, **rate}, {"text": QUESTION}]
    record = {"messages": [{"role": "user", "content": parts}]}

    (sample,) = load_samples(save(frame_folder.parent, [record]))
    return sample


def test_a_list_of_frames_is_their_folder(frame_folder):
    sample = sample_of_frames(frame_folder, NUM_FRAMES, sample_fps=2)

    assert sample.problem is None
    assert sample.path == frame_folder
    assert sample.frame_rate == 2


def test_a_list_of_frames_needs_a_rate(frame_folder):
    sample = sample_of_frames(frame_folder, NUM_FRAMES)

    assert "--columns fps=" in sample.problem


def test_a_list_of_only_some_of_a_folders_frames_is_faulty(frame_folder):
    sample = sample_of_frames(frame_folder, NUM_FRAMES - 1, fps=2)

    assert "not all those of one folder" in sample.problem
