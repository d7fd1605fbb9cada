"""Users' own CSV and Parquet files are read as people and programs save them."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from user_files import CSV_FILES, EXPECTED, HEADER, ROWS, as_bytes, essentials

from video_opd import load_samples
from video_opd.data.readers.annotations import read_annotations
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Return a function that gives the samples of a file with this content and no suffix."""
    path = tmp_path_factory.mktemp("tables") / "labels"

    def read(content):
        path.write_bytes(as_bytes(content))
        return read_annotations(path).samples

    return read


@pytest.mark.parametrize("name", CSV_FILES)
def test_a_variant_gives_the_clean_files_samples(name, read):
    assert essentials(read(CSV_FILES[name])) == EXPECTED


def test_parquet_gives_the_clean_files_samples(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a")

    assert essentials(load_samples(tmp_path / "a")) == EXPECTED


WORDS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8)
QUERIES = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)

# A query, with its start and its length in hundredths of a second.
EVENTS = st.tuples(QUERIES, st.integers(0, 10**6), st.integers(1, 10**5))


@given(
    events=st.lists(EVENTS, min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_reads_back(read, events, delimiter, encoding):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(HEADER.split(","))

    expected = []
    for query, start, length in events:
        span = (start / 100, (start + length) / 100)
        writer.writerow(["a", query, *span])
        expected.append(("a", query, (span,)))

    assert essentials(read(file.getvalue().encode(encoding))) == expected


# Labels and clips


@pytest.mark.parametrize(
    "cell",
    [
        '"[[1, 2], [5, 9]]"',
        "1-2; 5-9",
        "0:01 to 2s; 5-9",
        '"1 - 2,5 - 9"',
        '"[(1.0, 2.0), (5.0, 9.0)]"',
        "[[1. 2.] [5. 9.]]",
    ],
)
def test_a_cell_may_hold_several_spans(cell, read):
    (sample,) = read(f"video,query,spans,source\na,x,{cell},mine")

    assert sample.spans == ((1, 2), (5, 9))
    assert sample.source == "mine"


@pytest.mark.parametrize("cell", ["1-2; 9-5", "1-2; 5-", "around 1-2", '"[(1, 2), (5,)]"'])
def test_no_span_is_dropped_in_silence(cell, read):
    (sample,) = read(f"video,query,spans\na,x,{cell}")

    assert sample.problem


def test_a_clip_does_not_shift_the_label(read):
    (sample,) = read("video,query,spans,clip_start,clip_end\na,x,1-2; 5-9,1:00,1:30")

    assert sample.clip == (60, 90)
    assert sample.spans == ((1, 2), (5, 9))


def test_a_file_with_unknown_empty_columns_is_unlabelled_with_a_warning(read, caplog):
    (sample,) = read("video,query,Anfang,Schluss\na,x,,")

    assert sample.spans == ()
    assert "read as unlabelled" in caplog.text


# Quotes and encodings


@pytest.mark.parametrize(
    ("cell", "query"),
    [
        ('the 5" nail', 'the 5" nail'),
        ('"Stop" is shown', '"Stop" is shown'),
        ('"Stop, thief" she shouts', '"Stop, thief" she shouts'),
        ('""Stop" is shown"', '"Stop" is shown'),
        ('"a 12" pipe"', 'a 12" pipe'),
        ('"Stop" and "Go"', '"Stop" and "Go"'),
        ('"he says "hi" and goes"', 'he says "hi" and goes'),
        (r'"he says \"hi\""', 'he says "hi"'),
        ('"he says ""hi"", twice" ', 'he says "hi", twice'),
    ],
)
def test_quotes_in_a_cell_are_kept(cell, query, read):
    samples = read(f'{HEADER}\n"a.mp4",{cell},2,6\nb.mp4,x,1,2\n')

    assert essentials(samples) == [("a.mp4", query, ((2, 6),)), ("b.mp4", "x", ((1, 2),))]


# Its only letter outside ASCII comes after 360 kB.
LATE_ACCENT = "video,query,notes\n" + f"a,x,{'y' * 9000}\n" * 40 + "b,café,\n"


def test_utf8_far_down_a_file_is_read(read):
    samples = read(LATE_ACCENT.encode("utf-8"))

    assert samples[-1].query == "café"


def test_another_encoding_far_down_a_file_is_refused_with_its_line(read):
    with pytest.raises(UserError, match=r"line 42: .* Save the file as UTF-8"):
        read(LATE_ACCENT.encode("cp1252"))


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "gbk", "utf-16-le"])
def test_text_that_is_not_utf8_and_has_no_mark_is_refused(encoding, read):
    with pytest.raises(UserError, match="as UTF-8"):
        read(f"{HEADER}\na.mp4,дверь открывается,1,2\n".encode(encoding))


@pytest.mark.parametrize(
    ("query", "saved_as", "named"),
    [("Tür", "cp1252", "cp1252"), ("дверь", "cp1251", "cp1251"), ("Tür", "utf-8", "cp1252")],
)
def test_a_named_encoding_is_for_the_files_that_are_not_utf8(query, saved_as, named, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text(f"{HEADER}\na.mp4,{query},1,2\n", encoding=saved_as)

    (sample,) = load_samples(path, columns={"encoding": named})

    assert sample.query == query


def test_an_unknown_encoding_is_refused(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text(f"{HEADER}\na.mp4,Tür,1,2\n", encoding="cp1252")

    with pytest.raises(UserError, match="knows no encoding 'western'"):
        load_samples(path, columns="encoding=western")


# Faulty rows


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("a,x,5,2", "not before its end"),
        ("a,x,-1,2", "before the video"),
        ("a,,1,2", "query is missing"),
        (",x,1,2", "video is missing"),
        ("a,x,1,", "end is missing"),
        ("a,x,soon,2", "'soon' is not a time"),
        ("a,x,#REF!,#REF!", "error #REF!"),
        ("a,x,#N/A,#N/A", "error #N/A"),
        ("a,#NAME?,1,2", "error #NAME?"),
        ("#REF!,,,", "error #REF!"),
        ("a,x,0.00075,0.00093", "fractions of a day"),
        ("a,x,1,1:75", "not a time"),
        ("a,x,1,inf", "not a time"),
        ("a,x,1,1:05:00 AM", "not a time"),
        ('a,x,1,"1,250"', "could be 1.250 or 1250 seconds"),
        ("a,x, and y,1,2", "more cells than the header"),
        ("https://example.com/a.mp4,x,1,2", "nothing is fetched"),
        (f"a,{'x' * 10_001},1,2", "the limit is 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_row_is_named_with_its_line_and_costs_only_itself(row, problem, read):
    # A title and a cell of two lines come first, so the faulty row is on line 5.
    first, faulty, last = read(f'Title\n{HEADER}\na,"two\nlines",1,2\n{row}\na,x,1,2')

    assert problem in faulty.problem
    assert faulty.line == 5
    assert first.problem is None
    assert last.problem is None


def test_a_very_long_cell_costs_at_most_its_own_sample(read):
    long_text = "x" * 300_000

    long_note, long_query, plain = read(
        f'{HEADER},notes {long_text}\na,x,2,6,"{long_text}"\nb,{long_text},2,6,\nc,y,1,2,\n'
    )

    assert essentials([long_note, plain]) == [("a", "x", ((2, 6),)), ("c", "y", ((1, 2),))]
    assert "the limit is 10,000" in long_query.problem


# Files that are refused


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("video,query\n", "no samples"),
        ("a.mp4,a door opens,1,2", "has no header row"),
        ("video,query,start,video length\na,x,1,2", "no column for end; .* --columns end=NAME"),
        ("video,query,start,Start,end\na,x,1,2,3", "could be the start"),
        ("video,query,start (mm.ss),end (mm.ss)\na,x,1.05,2", "could be seconds or 1:05"),
        (b"PK\x03\x04", "Save it as CSV"),
        (b"PAR1 cut off", "not a whole Parquet file"),
        (b"\x00\x00\x00\x18ftypmp42\x00", "not text"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_file_that_cannot_be_read_says_why(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        pytest.param('a,"x,1,2\nb,y,1,2\n', 2, id="never closed"),
        pytest.param('a,"x,1,2\nb,y,1,2\nc,z",1,2\n', 2, id="closed two rows later"),
        pytest.param('a,"x,1,2\nb,a TV of 50",1,2\n', 2, id="closed by an inch sign"),
        pytest.param('b.mp4,x,1,2\na.mp4,"a door opens,2,6\n', 3, id="in the last row"),
    ],
)
def test_a_stray_quote_is_refused_with_its_line(rows, line, read):
    with pytest.raises(UserError, match=f"line {line}: .* closing quote"):
        read(f"{HEADER}\n{rows}")


def test_a_file_of_over_2_gib_is_refused(tmp_path):
    # The file is sparse, so it takes no room.
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate((2 << 30) + 1)

    with pytest.raises(UserError, match="the limit is 2 GiB"):
        load_samples(tmp_path / "huge.csv")


def test_parquet_with_too_many_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("video_opd.data.readers.records.MAX_ROWS", len(ROWS) - 1)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a")

    with pytest.raises(UserError, match="unpacks to more than"):
        load_samples(tmp_path / "a")
