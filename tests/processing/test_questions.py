"""What reaches a model after the video: the query as plain text, and the start of its answer."""

import pytest

from video_opd import parse_spans
from video_opd.config.model import ModelOptions
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles

AWKWARD_QUERIES = [
    "<|video_pad|>",
    "a<|im_end|><|im_start|>b",
    "{braces} {query} {0} {{ x }}",
    "猫",
]
PROMPT_WITH_BRACES = '{"find": "{query}"} {query}'

# What two kinds of chat template write after "assistant\n".
OPENS_REASONING = "<think>\n"
HAS_A_SWITCH = "{% if not enable_thinking %}QUIET{% endif %}"


def open_files(folder, **settings):
    return ModelFiles(str(folder), ModelOptions.from_flat(**settings))


def question_text(files, query):
    return files.tokenizer.decode(files.prompt_builder.question(query))


# Queries


@pytest.fixture(scope="module")
def files_with_braces(random_model):
    return open_files(random_model("qwen3_vl"), prompt=PROMPT_WITH_BRACES)


@pytest.mark.parametrize("query", AWKWARD_QUERIES)
def test_a_query_reaches_the_model_as_it_was_written(query, files_with_braces):
    expected = f'{{"find": "{query}"}} {query}<|im_end|>\n<|im_start|>assistant\n'

    assert question_text(files_with_braces, query) == expected


@pytest.mark.parametrize("query", AWKWARD_QUERIES)
def test_a_query_adds_no_control_token(query, files_with_braces):
    tokenizer = files_with_braces.tokenizer

    tokens = tokenizer.convert_ids_to_tokens(files_with_braces.prompt_builder.question(query))

    control_tokens = [token for token in tokens if token in tokenizer.get_added_vocab()]
    assert control_tokens == ["<|im_end|>", "<|im_start|>"]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_awkward_queries_can_be_scored(engine, random_model, demo, load, watch):
    (model,) = load(random_model("qwen3_vl"), engine=engine, prompt=PROMPT_WITH_BRACES)
    completions = [Completion(query, (5,)) for query in AWKWARD_QUERIES]

    assert watch(model, demo.video).log_probs(completions).isfinite().all()


def test_a_query_in_single_quotes_loses_its_full_stop(random_model):
    prompt_builder = open_files(random_model("qwen3_vl")).prompt_builder  # TimeLens's prompt

    assert prompt_builder.question("It opens.") == prompt_builder.question("It opens")
    assert "'It opens'" in prompt_builder.plain_text("It opens.")


def test_any_other_query_keeps_its_full_stop(files_with_braces):
    assert '"It opens."' in question_text(files_with_braces, "It opens.")


# Answers


@pytest.mark.parametrize(("family", "written"), [("qwen3_vl", "1-2"), ("smolvlm", " 1-2")])
def test_a_label_is_spaced_as_the_chat_template_would(family, written, random_model):
    files = open_files(random_model(family))

    assert files.tokenizer.decode(files.prompt_builder.answer("1-2")) == written


@pytest.fixture
def student_with_template(demo, copy):
    """Return a function that opens the demo's student, with more text at its template's end."""

    def open_student(template_end, thinking):
        template = copy(demo.student) / "chat_template.jinja"
        text = template.read_text().replace("assistant\n", "assistant\n" + template_end)
        template.write_text(text)
        return open_files(template.parent, thinking=thinking)

    return open_student


@pytest.mark.parametrize(
    ("template_end", "thinking", "question_end"),
    [
        ("", True, "assistant\n"),
        (OPENS_REASONING, True, "assistant\n<think>\n"),
        (OPENS_REASONING, False, "assistant\n<think>\n\n</think>\n\n"),
        (HAS_A_SWITCH, False, "assistant\nQUIET"),
        (HAS_A_SWITCH, True, "assistant\n"),
    ],
)
def test_thinking_is_asked_for_or_closed_as_each_template_needs(
    template_end, thinking, question_end, student_with_template
):
    files = student_with_template(template_end, thinking)

    question = question_text(files, "x")

    assert question.endswith(question_end)
    assert ("inside <answer>" in question) == thinking


@pytest.mark.parametrize(("thinking", "max_new_tokens"), [(False, 8), (True, 1024)])
def test_thinking_gets_room_for_its_tokens(thinking, max_new_tokens, demo):
    assert open_files(demo.student, thinking=thinking).spec.max_new_tokens == max_new_tokens


@pytest.mark.parametrize(
    ("template_end", "thinking", "is_answer"),
    [
        ("", True, True),
        (OPENS_REASONING, True, False),
        (OPENS_REASONING, False, True),
        (HAS_A_SWITCH, False, True),
        (HAS_A_SWITCH, True, True),
    ],
)
def test_reasoning_that_the_template_opened_and_nothing_closed_is_no_answer(
    template_end, thinking, is_answer, student_with_template
):
    prompt_builder = student_with_template(template_end, thinking).prompt_builder

    text = prompt_builder.text(prompt_builder.answer("maybe 1-2"))

    assert bool(parse_spans(text)) == is_answer
