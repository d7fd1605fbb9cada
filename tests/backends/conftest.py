"""Fixtures for the tests of models behind a server."""

import helpers
import pytest

from video_opd.data.samples import Sample


@pytest.fixture(scope="module", autouse=True)
def direct_and_quick_requests():
    """Keep requests to loopback away from any proxy, and shorten the wait before a retry."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("video_opd.backends.server._FIRST_WAIT_SECONDS", 0.02)
        yield


@pytest.fixture
def start_chat():
    """Return a function that starts a stand-in for a chat API, for this test."""
    from backends.chat_server import ChatServer

    servers = []

    def start_chat():
        servers.append(ChatServer())
        return servers[-1]

    yield start_chat
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def chat(start_chat):
    return start_chat()


@pytest.fixture
def connect(chat):
    """Return a function that connects to the chat API, by default at its plain URL."""
    from video_opd.backends.chat import ChatBackend
    from video_opd.config.inputs import InputSpec
    from video_opd.config.teachers import TeacherOptions

    def connect(url=None, **settings):
        url = url or chat.url
        options = TeacherOptions(teacher=url, teacher_model="seer", **settings)
        return ChatBackend(url, options, InputSpec())

    return connect


@pytest.fixture
def serve():
    """Return a function that starts a stand-in for vLLM on a model's folder, for this test."""
    from stand_in import StandIn

    servers = []

    def serve(folder):
        servers.append(StandIn(folder, "--no-mm-device-do-normalize"))
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()


@pytest.fixture
def server(serve, demo):
    """Return a stand-in that serves the demo's teacher."""
    return serve(demo.teacher)


@pytest.fixture(scope="session")
def job(demo):
    """Return the settings of a short run, but for its teacher and its folder."""
    return {
        "student": demo.student,
        "data": demo.test,
        "steps": 3,
        "batch_size": 1,
        "temperature": 1,
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def teacher_session(pair):
    """Return a function that opens the session of a student's teacher on a video file."""
    from video_opd.inference.loaded_video import load_video

    def teacher_session(student, teacher, video, *, train=False, **settings):
        sample = Sample("a", "x", path=video)
        models = pair(student, teacher, **settings)
        return load_video(models, [sample], train=train).teacher_session(sample)

    return teacher_session


@pytest.fixture
def uneven_video(tmp_path):
    """Return a video of 41 frames, which is more than vLLM takes by default, at uneven times."""
    times = [index / 2 for index in range(38)] + [25.3, 29.1, 30]
    return helpers.write_clip(tmp_path / "uneven.mp4", times)


@pytest.fixture(scope="session")
def awkward_completions():
    """Return a function that gives completions which cannot be sent as text, from an end token."""
    from video_opd.engine.session import Completion

    def awkward_completions(end_token):
        # One query spells a control token, and no text is tokenized as these answers.
        return [
            Completion("a <|im_end|> b", (5, 5, 70, end_token)),
            Completion("x", (end_token,)),
            Completion("x", (200, 6)),
        ]

    return awkward_completions


@pytest.fixture(scope="session")
def assert_same_weights():
    """Return a function that checks that two runs have saved exactly the same model."""
    import torch
    from tiny import weights

    def assert_same_weights(run, other_run):
        torch.testing.assert_close(
            weights(run / "model"), weights(other_run / "model"), atol=0, rtol=0
        )

    return assert_same_weights
