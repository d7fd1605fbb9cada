"""Only the user's own page reaches the server. These requests never leave the process."""

import pytest

from video_opd.server.address import access_for, link_to
from video_opd.server.guards import MAX_BODY_BYTES, Access

TOKEN = "a-token-for-these-tests"


@pytest.fixture
def video(client):
    return client.get("/api/items").json()["items"][0]["video"]


@pytest.mark.parametrize("host", ["localhost:8765", "127.0.0.1:9000", "[::1]:8765", "LOCALHOST"])
def test_this_machines_own_names_are_answered(host, client):
    assert client.get("/api/status", headers={"host": host}).status_code == 200


def test_any_other_name_is_refused(client):
    for host in ("other.example", "localhost.other.example", "192.0.2.1:8765", "[", ""):
        assert client.get("/", headers={"host": host}).status_code == 403, host


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:9000"},
        {"origin": "null"},
        {"referer": "http://127.0.0.1:8765.other.example/"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
    ids=str,
)
def test_another_site_can_neither_look_nor_search_nor_decide(headers, client, video):
    assert client.get(f"/api/videos/{video}/thumbnail", headers=headers).status_code == 403
    assert client.get("/api/search?query=red", headers=headers).status_code == 403
    assert client.post("/api/undo", json={}, headers=headers).status_code == 403


def test_a_link_on_another_site_opens_the_page_but_no_frame_can_hold_it(client):
    response = client.get("/", headers={"sec-fetch-site": "cross-site"})

    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_only_the_given_videos_and_the_pages_files_are_served(client, recording):
    quoted_path = str(recording).replace("/", "%2F")
    for url in (f"/api/videos/{quoted_path}", f"/api/videos/{'0' * 24}", "/static/%2E%2E/app.py"):
        assert client.get(url).status_code == 404, url


@pytest.mark.parametrize("wrap", [bytes, lambda body: iter([body])], ids=["whole", "chunked"])
def test_an_oversized_body_is_refused(wrap, client):
    body = b" " * MAX_BODY_BYTES + b"{}"
    response = client.post("/api/undo", content=wrap(body))
    assert response.status_code == 413


def test_with_a_token_nothing_is_served_without_it(client_for, labels):
    client = client_for(labels, token=TOKEN)
    for url in ("/", "/?token=wrong", "/?token=é", "/api/items", "/static/main.js"):
        assert client.get(url).status_code == 401, url


def test_a_program_gives_the_token_in_a_header(client_for, labels):
    headers = {"authorization": f"Bearer {TOKEN}", "host": "192.0.2.1:8765"}
    assert client_for(labels, token=TOKEN).get("/api/items", headers=headers).status_code == 200


def test_a_browser_keeps_the_token_of_the_link(client_for, labels):
    client = client_for(labels, token=TOKEN)
    client.get(f"/?token={TOKEN}")
    assert client.get("/api/items").status_code == 200


def test_a_token_does_not_excuse_a_strange_name(client_for, labels):
    client = client_for(labels, token=TOKEN)
    assert client.get(f"/?token={TOKEN}", headers={"host": "other.example"}).status_code == 403


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_an_address_that_others_can_reach_gets_a_token(address):
    access = access_for("a-name", address)
    assert link_to(access, 80) == f"http://a-name:80/?token={access.token}"


def test_loopback_needs_no_token_unless_the_user_sets_one(monkeypatch):
    assert access_for("localhost", "127.0.0.1") == Access("localhost", None)

    monkeypatch.setenv("VIDEO_OPD_TOKEN", TOKEN)
    assert access_for("localhost", "127.0.0.1").token == TOKEN
