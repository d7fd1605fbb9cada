"""The JSON API searches, lists, saves and shows, and says what is wrong when it cannot."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import helpers
import pytest
import scripted
from PIL import Image
from server.servers import RED, label_row

import video_opd
from video_opd import load_samples
from video_opd.server import work_queue


def first_item(client):
    return client.get("/api/items").json()["items"][0]


def decide(client, action, item, **more):
    body = {"item": item.get("hit", item["id"]), "version": item["version"]}
    return client.post(f"/api/{action}", json=body | more)


def search(client, query=RED, **more):
    return client.get("/api/search", params={"query": query, **more})


def saved_spans(client, query):
    samples = load_samples(client.get("/api/status").json()["saved_file"])
    return sorted(span for sample in samples if sample.query == query for span in sample.spans)


def wait_until(is_so):
    deadline = time.monotonic() + 20
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_items_come_least_confident_first_and_in_pages(client):
    page = client.get("/api/items?offset=1&limit=1").json()

    assert [item["span"] for item in page["items"]] == [[10, 12]]
    assert page["total"] == 3


def test_a_decided_item_leaves_the_pending_ones(client):
    decide(client, "reject", first_item(client))

    assert client.get("/api/items?pending_only=true").json()["total"] == 2
    assert client.get("/api/items").json()["total"] == 3


def test_a_corrected_span_is_in_the_file_once_it_is_answered(client):
    outcome = decide(client, "accept", first_item(client), span=[13.5, 17]).json()

    assert outcome["counts"] == {"pending": 2, "accepted": 1, "rejected": 0}
    assert saved_spans(client, "another red square") == [(13.5, 17)]


def test_a_search_shows_what_was_decided_about_its_hits(client_for, index):
    client = client_for(index=index)
    best, second = search(client).json()
    decide(client, "accept", best, span=[4.5, 8])
    decide(client, "reject", second)

    hits = search(client).json()
    assert [hit["status"] for hit in hits] == ["accepted", "rejected"]
    assert hits[0]["span"] == [4.5, 8]


@pytest.mark.parametrize(
    ("proposed", "corrected", "status"),
    [
        ((4.2, 8.3), None, "accepted"),
        ((0, 5), (4, 7.5), "accepted"),
        ((7, 12), None, "pending"),
    ],
)
def test_a_hit_is_shown_as_the_decided_moment_that_it_nearly_is(
    proposed, corrected, status, client_for, index
):
    client = client_for(index=index)
    hit = search(client).json()[0]
    earlier_hit = hit | {"hit": hit["hit"] | {"span": proposed}}
    decide(client, "accept", earlier_hit, span=corrected)

    assert search(client).json()[0]["status"] == status


def test_a_recognised_hit_changes_the_decision_that_it_shows(client_for, index):
    client = client_for(index=index)
    hit = search(client).json()[0]
    decide(client, "accept", hit | {"hit": hit["hit"] | {"span": [4.2, 8.3]}})

    outcome = decide(client, "reject", search(client).json()[0]).json()
    assert outcome["counts"] == {"pending": 0, "accepted": 0, "rejected": 1}


def test_a_hit_is_shown_as_the_persons_label_that_it_nearly_is(
    client_for, index, recording, tmp_path
):
    row = {"video": str(recording), "query": RED, "start": 4.2, "end": 8.3}
    client = client_for(helpers.write_rows(tmp_path / "own.jsonl", [row]), index)

    decide(client, "accept", search(client).json()[0])
    assert saved_spans(client, RED) == [(4.2, 8.3)]


def test_a_hit_can_change_a_span_that_was_marked_for_an_unlabelled_query(
    client_for, index, recording, tmp_path
):
    row = {"video": str(recording), "query": RED}
    client = client_for(helpers.write_rows(tmp_path / "own.jsonl", [row]), index)
    decide(client, "accept", first_item(client), span=[4, 8])

    decide(client, "accept", search(client).json()[0], span=[4, 7])
    assert saved_spans(client, RED) == [(4, 7)]


def test_a_decision_that_was_moved_onto_another_hit_is_listed_once(client_for, index):
    client = client_for(index=index)
    decide(client, "accept", search(client).json()[0], span=[14, 17])

    moved, other = search(client).json()
    assert moved["id"] != other["id"]
    assert 14 <= moved["best_time"] <= 17


def test_a_search_learns_from_each_decision_at_once(client_for, encoder, tmp_path):
    video = scripted.write_video(tmp_path / "a.mp4", "..bb..rr..bbb..gg...bb..rrr..bb..gg.")
    video_opd.index(video, index=tmp_path / "index", encoder=encoder)
    client = client_for(index=video_opd.Index(tmp_path / "index"))

    video_id = search(client, "sky").json()[0]["video"]
    for span in ([2, 4], [10, 13], [20, 22]):
        client.post("/api/add", json={"video": video_id, "query": "sky", "span": span})

    hits = search(client, "sky", top=4).json()
    (new_hit,) = [hit for hit in hits if hit["status"] == "pending"]
    assert new_hit["is_learned"]
    assert new_hit["span"] == pytest.approx([29, 31], abs=0.3)


def test_an_added_span_is_saved(client):
    body = {"video": first_item(client)["video"], "query": "nothing moves", "span": [0, 3]}
    client.post("/api/add", json=body)
    assert saved_spans(client, "nothing moves") == [(0, 3)]


def test_a_tab_undoes_only_its_own_decisions(client):
    decide(client, "reject", first_item(client), tab="one")

    assert client.post("/api/undo", json={"tab": "two"}).json()["item"] is None
    assert client.post("/api/undo", json={"tab": "one"}).json()["item"]["status"] == "pending"


def test_a_stale_decision_is_refused_with_the_items_present_state(client):
    item = first_item(client)
    decide(client, "reject", item)
    response = decide(client, "accept", item)

    assert response.status_code == 409
    assert response.json()["item"]["status"] == "rejected"


@pytest.mark.parametrize(
    "faulty_part",
    [
        '"span": [5, 2]',
        '"span": [-1, 2]',
        '"span": [NaN, 2]',
        '"span": [1, 1e999]',
        '"span": [100, 102]',
        '"spans": [1, 2]',
        '"tab": "\\ud800"',
        '"item": "unknown"',
        '"item": {"video": "/etc/hosts", "query": "x", "span": [1, 2]}',
        '"span": ' + "[" * 50_000,
    ],
    ids=lambda part: part[:24],
)
def test_a_faulty_decision_is_explained_and_not_saved(faulty_part, client):
    body = f'{{"item": "{first_item(client)["id"]}", "version": 0, {faulty_part}}}'
    headers = {"content-type": "application/json"}
    response = client.post("/api/accept", content=body, headers=headers)

    assert response.status_code in (400, 404, 422)
    assert isinstance(response.json()["detail"], str)
    assert first_item(client)["status"] == "pending"


@pytest.mark.parametrize("faulty", [{"query": "x" * 1001}, {"query": ""}, {"top": 101}, {"top": 0}])
def test_an_oversized_or_empty_search_does_not_reach_the_index(faulty, client, index):
    assert search(client, **faulty).status_code == 422
    assert index.queries == []


def test_a_search_without_an_index_names_the_flag(client_for, labels):
    assert "--index" in search(client_for(labels)).json()["detail"]


def test_a_search_waits_for_the_models_while_the_status_says_so(client_for, index):
    index.may_load.clear()
    client = client_for(index=index)

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(search, client)
        state = client.get("/api/status").json()["search"]
        index.may_load.set()

    assert state == "loading"
    assert len(answer.result().json()) == 2


def test_slow_searches_queue_up_to_a_limit_and_hold_up_no_decision(
    client_for, labels, index, monkeypatch
):
    monkeypatch.setattr(work_queue, "MAX_WAITING", 2)
    client = client_for(labels, index)
    index.may_answer.clear()

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(search, client) for _ in range(4)]
        try:
            wait_until(lambda: any(answer.done() for answer in answers) and index.queries)
            decision = decide(client, "accept", first_item(client))
            started_count = len(index.queries)
        finally:
            index.may_answer.set()

    assert decision.status_code == 200
    assert started_count == 1
    assert sorted(answer.result().status_code for answer in answers) == [200, 200, 200, 503]


def test_the_saved_file_is_named_from_the_working_folder(client_for, labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status = client_for(labels).get("/api/status").json()

    assert status["saved_file"] == "reviewed.jsonl"
    assert "--data reviewed.jsonl " in status["train_command"]


def test_a_saved_file_elsewhere_keeps_its_full_path(client_for, labels, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    status = client_for(labels).get("/api/status").json()

    assert status["saved_file"] == str(tmp_path / "reviewed.jsonl")


def test_each_round_of_training_is_offered_a_new_folder(client_for, labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = client_for(labels)

    for folder in ("runs/reviewed", "runs/reviewed-2", "runs/reviewed-3"):
        assert client.get("/api/status").json()["train_command"].endswith(f"--out {folder}")
        (tmp_path / folder).mkdir(parents=True)


def test_a_video_keeps_its_id_when_the_server_starts_again(client_for, labels):
    video = first_item(client_for(labels))["video"]
    assert client_for(labels).get(f"/api/videos/{video}").json()["duration"] == 20


@pytest.mark.parametrize(
    ("header", "part"),
    [("10-19", slice(10, 20)), ("10-", slice(10, None)), ("-10", slice(-10, None))],
)
def test_a_range_of_a_segment_can_be_asked_for(header, part, client):
    url = f"/api/videos/{first_item(client)['video']}/segments/1"
    response = client.get(url, headers={"range": f"bytes={header}"})

    assert response.status_code == 206
    assert response.content == client.get(url).content[part]


def test_a_range_beyond_a_segment_is_refused(client):
    url = f"/api/videos/{first_item(client)['video']}/segments/1"
    assert client.get(url, headers={"range": "bytes=99999999-"}).status_code == 416


def test_a_folder_of_frames_has_the_rate_of_its_labels(client_for, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(6):
        Image.fromarray(helpers.numbered(number)).save(tmp_path / "frames" / f"{number}.png")
    row = label_row("frames", 1, 2, 0.5) | {"fps": 2}
    client = client_for(helpers.write_rows(tmp_path / "frames.jsonl", [row]))

    assert client.get(f"/api/videos/{first_item(client)['video']}").json()["duration"] == 3


@pytest.mark.parametrize("part", ["", "/thumbnail", "/segments/0"])
def test_a_file_that_is_no_video_is_explained_and_not_sent(part, client_for, tmp_path):
    (tmp_path / "notes.mp4").write_text("a secret")
    client = client_for(helpers.write_rows(tmp_path / "a.jsonl", [label_row("notes.mp4", 1, 2, 1)]))
    response = client.get(f"/api/videos/{first_item(client)['video']}{part}")

    assert response.status_code == 400
    assert "not a video" in response.json()["detail"]


def test_a_name_that_is_not_utf8_is_shown_played_and_saved(client_for, index, recording, tmp_path):
    index.videos = [shutil.copy(recording, tmp_path / os.fsdecode(b"caf\xe9.ts"))]
    client = client_for(index=index)
    hit, _ = search(client).json()

    assert hit["video_name"].endswith("caf?.ts")
    assert client.get(f"/api/videos/{hit['video']}/thumbnail").status_code == 200
    assert decide(client, "accept", hit).status_code == 200


def test_the_api_describes_itself_without_a_page_from_another_site(client):
    assert "/api/accept" in client.get("/openapi.json").json()["paths"]
    assert client.get("/docs").status_code == 404
