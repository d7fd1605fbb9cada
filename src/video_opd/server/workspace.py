"""What the routes share: the index, the review, the videos and the queues."""

import shlex
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request

from video_opd.config.model import InferenceOptions
from video_opd.config.settings import warn_of_unused
from video_opd.config.values import is_url, model_name
from video_opd.data.readers import ColumnNames
from video_opd.retrieval.index import Index, check_label_flags
from video_opd.review.review import Review
from video_opd.server.catalog import Catalog
from video_opd.server.work_queue import WorkQueue
from video_opd.utils.errors import UserError

_RUN_FOLDER = "runs/reviewed"


@dataclass(frozen=True)
class LabelSource:
    """The labels to review, if there are any, and how to read them."""

    file: Path | None = None
    videos: Path | None = None
    columns: ColumnNames = None


class Workspace:
    """Everything that one server holds."""

    def __init__(
        self, review: Review, index: Index | None, *, has_labels: bool, student: str | None = None
    ) -> None:
        """`student` is the model that the page proposes to train."""
        self.review = review
        self.index = index
        self.has_labels = has_labels
        self._student = student or "STUDENT"
        self._working_folder = Path.cwd()

        self.catalog = Catalog([*review.videos, *(index.videos if index else [])])
        self.models_loaded = threading.Event()

        self.searches = WorkQueue(workers=1)
        self.decisions = WorkQueue(workers=2)
        self.playback = WorkQueue(workers=2)
        self.thumbnails = WorkQueue(workers=2)

    def load_models(self) -> None:
        """Load the index's encoder and its grounding model. Searches wait for this."""
        if self.index:
            self.index.load()
        self.models_loaded.set()

    @property
    def saved_file(self) -> Path:
        """The file of the decisions, relative to the working folder if it lies under that."""
        path = self.review.path
        if path.is_relative_to(self._working_folder):
            return path.relative_to(self._working_folder)
        return path

    @property
    def train_command(self) -> str:
        """The command that trains on what has been saved, if it is run in the working folder."""
        flags = ["--student", self._student, "--method", "sft", "--data", str(self.saved_file)]
        return shlex.join(["video-opd", "train", *flags, "--out", self._unused_run_folder()])

    def _unused_run_folder(self) -> str:
        """Return a folder for a new run. An earlier round's would refuse the changed data."""
        folder = _RUN_FOLDER
        round_number = 1
        while (self._working_folder / folder).exists():
            round_number += 1
            folder = f"{_RUN_FOLDER}-{round_number}"
        return folder


def open_workspace(
    index_folder: Path | None,
    model: Any,
    labels: LabelSource,
    out: Path | None,
    settings: Mapping[str, Any],
) -> Workspace:
    """Check the arguments of `serve`, and open its index and its labels. No model is loaded."""
    if model is not None and not index_folder:
        raise UserError(
            "--model checks the results of a search, so it needs --index. "
            "To review a model's labels, run `video-opd label`, and give its output as --labels."
        )
    if not index_folder and not labels.file:
        raise UserError(
            "There is nothing to show. Give --index to search the folder that "
            "`video-opd index` made, or --labels to review a file."
        )
    check_label_flags(labels.file, labels.videos, labels.columns)

    index = None
    if index_folder:
        index = Index(index_folder, model, **settings)
    else:
        options = InferenceOptions.from_flat(**settings)
        warn_of_unused(options.non_default(*settings), "without --model")

    review = Review(
        labels.file, videos=labels.videos, columns=labels.columns, index=index_folder, out=out
    )

    # A model on a server cannot be trained here.
    student = None
    if model is not None and not is_url(model_name(model)):
        student = model_name(model)
    return Workspace(review, index, has_labels=labels.file is not None, student=student)


async def _workspace_of(request: Request) -> Workspace:
    return request.app.state.workspace


# A route that has a parameter of this type is given the workspace.
CurrentWorkspace = Annotated[Workspace, Depends(_workspace_of)]
