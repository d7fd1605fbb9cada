"""A recording with its labels, apps that serve them, and a browser."""

import threading
from contextlib import ExitStack

import helpers
import pytest
from fastapi.testclient import TestClient
from server import servers

from video_opd.review.review import Review
from video_opd.server.app import make_app
from video_opd.server.guards import Access
from video_opd.server.workspace import Workspace


@pytest.fixture(autouse=True)
def _no_token_of_the_users(monkeypatch):
    monkeypatch.delenv("VIDEO_OPD_TOKEN", raising=False)


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    return servers.write_recording(tmp_path_factory.mktemp("cameras") / "gate.ts")


@pytest.fixture
def labels(recording, tmp_path):
    """Return a model's labels. From least to most confident, they begin at 14, 10 and 4 s."""
    rows = [
        servers.label_row(recording, 4, 8, 0.9),
        servers.label_row(recording, 10, 12, 0.7, "the blue square"),
        servers.label_row(recording, 14, 17, 0.6, "another red square"),
    ]
    return helpers.write_rows(tmp_path / "labels.jsonl", rows)


@pytest.fixture
def index(recording):
    index = servers.ScriptedIndex(recording)
    yield index
    index.may_load.set()
    index.may_answer.set()


@pytest.fixture
def app_for(tmp_path):
    """Return a function that makes the app for some labels, an index or both."""

    def app_for(labels=None, index=None, token=None, out="reviewed.jsonl"):
        review = Review(labels, out=tmp_path / out)
        workspace = Workspace(review, index, has_labels=labels is not None)
        threading.Thread(target=workspace.load_models, daemon=True).start()
        return make_app(workspace, Access(token=token))

    return app_for


@pytest.fixture
def client_for(app_for):
    """Return a function that gives a client of such an app. It uses no socket."""
    with ExitStack() as clients:

        def client_for(labels=None, index=None, token=None):
            client = TestClient(app_for(labels, index, token), "http://127.0.0.1:8765")
            return clients.enter_context(client)

        yield client_for


@pytest.fixture
def client(client_for, labels, index):
    return client_for(labels, index)
