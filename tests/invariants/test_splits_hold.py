"""No video's content is in two parts of a split, and nothing that happens later moves a video."""

import shutil
import tempfile
from pathlib import Path

import helpers
from data.small_videos import labelled_row, write_videos
from hypothesis import given, settings
from hypothesis import strategies as st

from video_opd import load_samples, split

PARTS = ("train", "val", "test")


class Project:
    """A folder of videos with a table of them, and the changes that a user makes to it."""

    def __init__(self, root, video_count, by, seed):
        self.folder = root / "project"
        self.out = "split"
        self._settings = {"val": 0.3, "test": 0.3, "by": by, "seed": seed}
        self._rows = []
        self._changes = 0
        self._video_count = 0
        self._add_videos(video_count)

    def split(self, data=None):
        """Split into the current output folder, and return the parts of each content."""
        table = helpers.write_rows(self.folder / "all.jsonl", self._rows)
        split(data or table, self.folder / self.out, videos=self.folder, **self._settings)

        parts_of_content = {}
        for part in PARTS:
            for sample in load_samples(self.folder / self.out / f"{part}.jsonl", self.folder):
                parts_of_content.setdefault(sample.path.read_bytes(), set()).add(part)
        return parts_of_content

    def change_and_split(self, change):
        """Make a change, and split again."""
        self._changes += 1
        return self.split(getattr(self, change)())

    def add(self):
        self._add_videos(3)

    def copy(self):
        for row in self._rows[::2]:
            name = f"copy {self._changes} {len(self._rows)}.mp4"
            shutil.copy(self.folder / row["video"], self.folder / name)
            self._rows.append(row | {"video": name})

    def rename(self):
        for index, row in enumerate(self._rows):
            name = f"renamed {self._changes} {index}.mp4"
            (self.folder / row["video"]).rename(self.folder / name)
            row["video"] = name

    def reorder(self):
        self._rows.reverse()

    def move(self):
        self.folder = self.folder.rename(self.folder.with_name(f"moved {self._changes}"))

    def split_the_output(self):
        earlier_out = self.folder / self.out
        self.out = f"split {self._changes}"
        return earlier_out

    def _add_videos(self, count):
        batch = f"batch {self._changes}"
        for name in write_videos(self.folder / batch, count, first_number=self._video_count):
            self._rows.append(labelled_row(f"{batch}/{name}", person=self._video_count // 2))
            self._video_count += 1


CHANGES = st.sampled_from(["add", "copy", "rename", "reorder", "move", "split_the_output"])
COLUMNS = st.sampled_from([None, "person"])
SEEDS = st.integers(0, 1000)


@settings(max_examples=20)
@given(st.lists(CHANGES, min_size=2, max_size=4), COLUMNS, SEEDS)
def test_each_content_stays_in_its_one_part_whatever_is_done(changes, by, seed):
    with tempfile.TemporaryDirectory() as root:
        project = Project(Path(root), 6, by, seed)
        before = project.split()

        for change in changes:
            after = project.change_and_split(change)
            assert all(len(parts) == 1 for parts in after.values())
            assert {content: after[content] for content in before} == before
            before = after


@settings(max_examples=10)
@given(st.sampled_from(["copy", "rename", "reorder", "move"]), COLUMNS, SEEDS)
def test_the_same_videos_get_the_same_parts_in_a_new_folder(change, by, seed):
    with tempfile.TemporaryDirectory() as root:
        project = Project(Path(root), 8, by, seed)
        before = project.split()

        project.out = "new folder"
        assert project.change_and_split(change) == before
