"""The ways in which providers of chat APIs differ, each played by a server on loopback."""

import numpy as np
import pytest
from backends.chat_server import completion, error

from video_opd.utils.errors import UserError
from video_opd.video.decoding import FramePlan, Video

SIZE = (32, 32)


def plan_of(frame_count, size=SIZE):
    return FramePlan(tuple(range(frame_count)), size)


def ask(backend, seeds=(None,), frame_count=4, size=SIZE):
    """Return the answers' texts for a blank video. A seed of None asks for the greedy one."""
    frames = np.zeros((frame_count, *size, 3), np.uint8)
    video = Video(frames, list(range(frame_count)), frame_count)
    session = backend.prepare(video, for_scoring=False, shared={})

    completions = session.answer(["the red square"] * len(seeds), 0.7, seeds)
    return [backend.prompt_builder.text(list(answer)) for _, answer in completions]


@pytest.fixture
def answer_to(chat, connect):
    """Return a function that gives the text which a reply to a real request comes to."""

    def answer_to(reply, status=200):
        chat.override = lambda request: None if request.is_probe else (status, reply)
        (text,) = ask(connect())
        return text

    return answer_to


# Answers


@pytest.mark.parametrize(
    "reasoning",
    [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Perhaps 1 - 2."}]},
        {"type": "reasoning", "text": "Perhaps 1 - 2."},
        {"text": "Perhaps 1 - 2.", "thought": True},
    ],
)
def test_only_the_text_chunks_are_the_answer(reasoning, answer_to):
    chunks = [reasoning, {"type": "text", "text": "3 - "}, {"type": "text", "text": "5"}]
    assert answer_to(completion(chunks)) == "3 - 5"


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "eos_token", "end_turn", None])
def test_each_name_for_a_normal_end_is_accepted(reason, answer_to):
    assert answer_to(completion("3 - 5", reason)) == "3 - 5"


@pytest.mark.parametrize("reason", ["length", "model_length", "content_filter", "SAFETY"])
def test_an_answer_that_did_not_reach_its_end_is_no_answer(reason, answer_to):
    assert answer_to(completion("3 - 5", reason)) == ""


@pytest.mark.parametrize(
    ("status", "reply"),
    [
        (200, {"choices": [{"finish_reason": "content_filter"}]}),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
        (200, {"choices": [], "usage": {"prompt_tokens": 430}}),
        (200, error("Your input was flagged", code=403)),
        (400, error("The response was filtered", code="content_filter")),
        (400, error("This image is not allowed", code="content_policy_violation")),
        (400, error("Not allowed", code="data_inspection_failed")),
        (403, error("This model requires moderation, and your input was flagged")),
    ],
)
def test_a_blocked_video_is_no_answer_and_is_not_sent_again(status, reply, answer_to, chat):
    assert answer_to(reply, status) == ""
    assert len(chat.footage_requests) == 1


def test_a_server_that_blocks_even_a_blank_picture_is_an_error(chat, connect):
    chat.override = lambda request: (403, error("Your account is flagged"))

    with pytest.raises(UserError, match="Your account is flagged"):
        connect()


# Parameters


def test_a_seed_of_none_asks_for_a_greedy_answer_among_sampled_ones(chat, connect):
    texts = ask(connect(), [None, "a", "b", "c"])

    bodies = [request.body for request in chat.footage_requests]
    assert sorted((body["temperature"], body.get("n", 1)) for body in bodies) == [(0, 1), (0.7, 3)]
    assert len(texts) == 4


@pytest.mark.parametrize("status", [400, 422, 500])
def test_a_refused_temperature_is_left_out(status, chat, connect):
    refusal = (status, error("Only the default value is supported", param="temperature"))
    chat.override = lambda request: request.body.get("temperature", 1) != 1 and refusal

    assert ask(connect()) == ["I cannot see it."]
    assert len(chat.footage_requests) == 1


@pytest.mark.parametrize(("status", "max_answers"), [(400, 1), (500, 1), (400, 4), (200, 3)])
def test_answers_that_one_request_cannot_give_come_from_several(status, max_answers, chat, connect):
    refusal = (status, error("n is too high"))
    chat.override = lambda request: request.body.get("n", 1) > max_answers and refusal

    assert ask(connect(), list("abcdefgh")) == ["I cannot see it."] * 8


# Pictures


@pytest.mark.parametrize(("status", "limit"), [(400, 5), (422, 8), (500, 50), (413, 1)])
def test_a_limit_on_pictures_is_found_by_the_probe(status, limit, chat, connect):
    chat.override = lambda request: request.picture_count > limit and (status, error("Too many"))

    with pytest.raises(UserError, match=r"Too many.*--teacher-max-frames"):
        connect().meter.probe([plan_of(4), plan_of(64)])


def test_a_limit_that_no_video_reaches_is_no_obstacle(chat, connect):
    chat.override = lambda request: request.picture_count > 50 and (400, error("Too many"))
    backend = connect()

    backend.meter.probe([plan_of(16)])

    assert ask(backend, frame_count=16) == ["I cannot see it."]


@pytest.mark.parametrize("kept_count", [0, 1, 5, 13])
def test_dropped_pictures_are_found_by_the_probe(kept_count, chat, connect):
    chat.context_pictures = kept_count

    with pytest.raises(UserError, match="for 16 pictures, so it drops"):
        connect().meter.probe([plan_of(16)])


@pytest.mark.parametrize("size", [SIZE, (64, 64)])
def test_pictures_that_are_dropped_later_are_noticed(size, chat, connect):
    backend = connect()
    backend.meter.probe([plan_of(16)])
    chat.context_pictures = 3

    with pytest.raises(UserError, match="so it drops"):
        ask(backend, frame_count=16, size=size)


def test_a_server_that_counts_no_tokens_is_believed(chat, connect):
    chat.override = lambda request: (200, completion("3 - 5") | {"usage": {"prompt_tokens": 0}})
    backend = connect()

    backend.meter.probe([plan_of(16)])

    assert ask(backend) == ["3 - 5"]


# Errors


@pytest.mark.parametrize(
    ("status", "reply"),
    [
        (429, error("Its own words", code="insufficient_quota")),
        (402, error("Its own words")),
        (400, [error("Its own words")]),
        (422, {"detail": "Its own words"}),
        (200, error("Its own words")),
        (200, {"error": "Its own words"}),
        (200, {"object": "error", "message": "Its own words", "code": 400}),
        (200, {"choices": [{"finish_reason": "error", **error("Its own words")}]}),
    ],
)
def test_a_lasting_error_gives_the_servers_message_at_once(status, reply, answer_to, chat):
    with pytest.raises(UserError, match=r"\(Its own words\)"):
        answer_to(reply, status)

    assert len(chat.footage_requests) == 1


@pytest.mark.parametrize(
    "fault",
    [
        (429, error("You exceeded your current quota", status="RESOURCE_EXHAUSTED")),
        (200, error("The provider is down", code=502)),
        (200, completion("3 - ", "abort")),
    ],
)
def test_a_passing_error_is_retried(fault, chat, connect):
    backend = connect()
    faults = iter([fault])
    chat.override = lambda request: next(faults, None)

    assert ask(backend) == ["I cannot see it."]
