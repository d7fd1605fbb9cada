"""Users' own JSON and JSON Lines files are read in any nesting, and after editing by hand."""

import json

import pytest
from user_files import EXPECTED, JSON_FILES, ROWS, as_bytes, essentials

from video_opd import load_samples
from video_opd.utils.errors import UserError

TOO_DEEP = "[" * 100_000


@pytest.fixture
def read(tmp_path):
    """Return a function that gives the samples of a file with this content and no suffix."""

    def read(content):
        (tmp_path / "labels").write_bytes(as_bytes(content))
        return load_samples(tmp_path / "labels")

    return read


@pytest.mark.parametrize("name", JSON_FILES)
def test_a_variant_gives_the_clean_files_samples(name, read):
    assert essentials(read(JSON_FILES[name])) == EXPECTED


@pytest.mark.parametrize("ending", [",", " , ", ",,", ";"])
@pytest.mark.parametrize("index", range(len(ROWS)))
def test_a_comma_after_a_line_loses_no_row(ending, index, read):
    lines = [json.dumps(row) for row in ROWS]
    lines[index] += ending

    assert essentials(read("\n".join(lines))) == EXPECTED


def test_a_comma_before_a_closing_bracket_is_dropped_except_inside_a_query(read):
    line = '{"video": "a", "query": "x \\",}", "spans": [[1, 2],], }\n'

    assert essentials(read(line * 2)) == [("a", 'x ",}', ((1, 2),))] * 2


def test_a_broken_line_costs_only_itself(read):
    line = json.dumps(ROWS[0])

    cut_off, second, too_deep, number, last = read(
        "\n".join([line[:-9], line, TOO_DEEP, "5", line])
    )

    assert essentials([second, last]) == [EXPECTED[0]] * 2
    assert "not valid JSON" in cut_off.problem
    assert "nested too deeply" in too_deep.problem
    assert "expected an object" in number.problem


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "no samples"),
        ('[{"film": "a", "what": "x"}]', "its fields: 'film', 'what'"),
        ('[\n{"video": "a", "query": "x"}\n{"video": "b"}]', "line 3: not valid JSON"),
        (TOO_DEEP, "nested too deeply"),
    ],
    ids=["an empty list", "unknown keys", "a missing comma", "too deep"],
)
def test_a_file_that_cannot_be_read_says_why(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)
