"""Where a key or a URL's token may go, tried with servers on loopback."""

import pytest
from backends.chat_server import error

from video_opd.backends.server import Server
from video_opd.config.teachers import TeacherOptions
from video_opd.config.urls import public_url
from video_opd.utils.errors import UserError

VLLM_PAGES = {"/version": {"version": "0.35.0"}}


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", "for-chat")
    monkeypatch.setenv("VLLM_API_KEY", "for-vllm")
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")


def as_vllm(url):
    return Server(url, timeout=10, retries=0)


# Keys


def test_a_chat_api_gets_its_own_key_alone(chat, connect):
    connect()
    assert chat.authorizations == {None, "Bearer for-chat"}


def test_a_chat_api_gets_no_other_key_if_its_own_is_missing(chat, connect, monkeypatch):
    monkeypatch.delenv("TEACHER_API_KEY")
    connect()
    assert chat.authorizations == {None}


@pytest.mark.parametrize("pages", [{}, {"/v1/models": {"data": [{"id": "seer"}]}}])
def test_a_chat_api_gets_no_key_if_its_model_is_forgotten(pages, chat):
    chat.pages = pages

    with pytest.raises(UserError, match="give --teacher-model"):
        _ = as_vllm(chat.url).card

    assert chat.authorizations == {None}


def test_vllm_gets_its_own_key_even_as_a_chat_api(chat, connect):
    chat.pages = VLLM_PAGES
    connect()
    assert chat.authorizations == {None, "Bearer for-vllm"}


def test_one_key_is_not_shared_among_hosts(chat, start_chat, connect):
    with pytest.raises(UserError, match="TEACHER_API_KEY would go to each"):
        connect(experts={"a": start_chat().url})


def test_a_redirect_takes_nothing_to_another_address(chat, start_chat, connect):
    other = start_chat()
    chat.redirect_to = f"http://{other.address}"

    with pytest.raises(UserError, match="which is not followed"):
        connect()

    assert not other.authorizations


# URLs


@pytest.mark.parametrize(("user", "header"), [("a:b", "Basic YTpi"), ("a%2Fb", "Bearer a/b")])
def test_a_user_part_takes_the_place_of_the_key(user, header, chat, connect):
    connect(f"http://{user}@{chat.address}/v1")
    assert chat.authorizations == {header}


@pytest.mark.parametrize("path", ["/a", "/a/", "/a/chat/completions"])
def test_a_chat_apis_query_string_is_kept(path, chat, connect):
    connect(f"http://{chat.address}{path}?api-version=1")
    assert {request.route for request in chat.requests} == {"/a/chat/completions?api-version=1"}


def test_vllms_query_string_is_kept(chat):
    chat.pages = {"/v1/models?key=a": {"data": [{"id": "tuned", "root": "folder"}]}}
    assert as_vllm(f"{chat.url}?key=a#tuned").card.root == "folder"


def test_a_token_that_the_server_quotes_is_hidden(chat, connect):
    chat.override = lambda request: (404, error(f"No {request.route} for {request.authorization}"))

    with pytest.raises(
        UserError, match=r"No /\*\*\*/v1/chat/completions\?key=\*\*\* for Bearer \*"
    ):
        connect(f"http://{chat.address}/s3cret/v1?key=s3cret2")


@pytest.mark.parametrize(
    "url",
    [
        "https://s3cret@host/v1",
        "https://me:s3cret@host",
        "https://host/s3cret/v1",
        "https://host/v1/s3cret#adapter",
        "https://host/v1?key=s3cret",
        "https://host/v1?api-version=1&s3cret",
    ],
)
def test_settings_are_stored_without_a_token(url):
    stored = TeacherOptions(teacher=url, experts={"a": url}).to_flat("json")

    assert "s3cret" not in str(stored)
    assert TeacherOptions(**stored).to_flat("json") == stored


@pytest.mark.parametrize(
    "url", ["http://[::1]:8000#tuned", "https://host/openai/v1/", "https://host/v1?api-version=1"]
)
def test_a_usual_url_is_stored_whole(url):
    assert public_url(url) == url


def test_two_paths_on_one_host_keep_different_names():
    assert public_url("https://host/a/v1") != public_url("https://host/b/v1")


def test_a_stored_url_asks_to_be_given_whole(chat, connect):
    with pytest.raises(UserError, match="Give the whole URL again"):
        connect(public_url(f"http://{chat.address}/s3cret/v1"))


def test_a_malformed_url_is_refused_without_being_quoted():
    with pytest.raises(UserError, match="is like http") as refusal:
        TeacherOptions(teacher="https://me:s3cret/x@host")

    assert "s3cret" not in str(refusal.value)
