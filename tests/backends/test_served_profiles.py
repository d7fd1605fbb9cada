"""A published model behind a URL is asked as it would be here."""

import json

import helpers
import pytest
import torch
from named_models import TIMELENS2_PROMPT, VIDEO_ORA_PROMPT, copy_as_published

from video_opd import Grounder
from video_opd.engine.session import Completion


@pytest.fixture
def video_ora(demo, tmp_path):
    return copy_as_published(demo.teacher, tmp_path / "Video-ORA-9B")


@pytest.mark.parametrize("flags", [{}, {"teacher_system_prompt": "Be brief."}])
def test_a_served_teacher_scores_as_the_local_one(flags, video_ora, serve, teacher_session, demo):
    completions = [Completion("The red square.", (5, 6, 7))]
    settings = {"train": True, "video_tokens": 2048, **flags}

    scores = []
    for teacher in (serve(video_ora).url, str(video_ora)):
        session = teacher_session(demo.student, teacher, demo.video, **settings)
        scores.append(session.token_log_probs(completions))

    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)


def test_a_served_model_gets_its_profiles_prompt(video_ora, serve, demo):
    server = serve(video_ora)
    grounder = Grounder(server.url, video_tokens=2048, max_new_tokens=2, confidence="none")

    grounder.ground(demo.video, "A door opens.")

    _, last_body = server.requests[-1]
    _, text_part = last_body["messages"][0]["content"]
    assert text_part["text"] == VIDEO_ORA_PROMPT.replace("{query}", "A door opens")


def test_a_served_teacher_that_we_trained_passes_on_its_licences(demo, copy, serve, pair):
    folder = copy(demo.teacher)
    helpers.edit_json(folder / "video_opd.json", restrictions=["Academic use only."])
    url = serve(folder).url

    assert pair(demo.student, url).teacher_files[url].restrictions == ["Academic use only."]


def test_a_chat_api_is_asked_with_its_profiles_prompt_and_our_system_prompt(
    chat, demo, teacher_session, caplog
):
    flags = {"teacher_model": "MCG-NJU/TimeLens2-8B", "teacher_system_prompt": "Be brief."}

    teacher_session(demo.student, chat.url, demo.video, **flags).answer(["red"])

    sent = json.dumps(chat.requests[-1].body)
    assert json.dumps(TIMELENS2_PROMPT.replace("{query}", "red")) in sent
    assert json.dumps({"role": "system", "content": "Be brief."}) in sent
    assert "academic use only" in caplog.text
