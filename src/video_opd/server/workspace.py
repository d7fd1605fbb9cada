"""What the routes share: the index, the review, the videos and the queues."""

import shlex
import threading
from typing import Annotated

from fastapi import Depends, Request

from video_opd.retrieval.index import Index
from video_opd.review.review import Review
from video_opd.server.catalog import Catalog
from video_opd.server.work_queue import WorkQueue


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
    def train_command(self) -> str:
        """The command that trains on what has been saved."""
        flags = ["--student", self._student, "--method", "sft", "--data", str(self.review.path)]
        return shlex.join(["video-opd", "train", *flags, "--out", "runs/reviewed"])


async def _workspace_of(request: Request) -> Workspace:
    return request.app.state.workspace


# A route that has a parameter of this type is given the workspace.
CurrentWorkspace = Annotated[Workspace, Depends(_workspace_of)]
