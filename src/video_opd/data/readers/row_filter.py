"""`--columns 'where subset=train'` chooses rows, and a mixture of subsets is never read unasked."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from video_opd.data.readers.column_sources import column_in, value_under
from video_opd.data.readers.columns import field_of, fields_of, header_of, list_names
from video_opd.data.samples import normalize_column_name
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

FILTER_PREFIX = "where "

HeldOut = Literal["val", "test"]  # what a command's second file is for
RowTest = Callable[[JsonObject], bool]

# How a row names its subset, as in "training", "val_2" or "Test set".
_SUBSET_NAME = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)"
    r"|(?P<val>val(?:id(?:ation|ate)?)?|dev(?:el(?:opment)?)?)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?|h[eo]ld[ _-]?out))"
    r"(?:[ _-]?(?:\d+|set|data|split)|[_-][a-z\d]+)?"
)

# A column of yes and no, such as "is_train". The group is the subset that it marks.
_FLAG_COLUMN = re.compile(r"(?:is|in|for)?(train|val|test)(?:ing|idation)?(?:set)?")
_FLAG_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

# Under one of these names, a column tells subsets apart even if it has other values too.
_SUBSET_COLUMN = re.compile(r".*(?:split|subset|partition).*|(?:data)?set|fold|phase|part|usage")

_MAX_NOTED_VALUES = 100  # of one column


@dataclass(frozen=True)
class Condition:
    """What one column must hold, or must not."""

    column: str
    values: frozenset[str]  # in lower case
    negated: bool

    def holds_for(self, text: str) -> bool:
        """Return whether a cell with this text meets the condition."""
        return (text in self.values) != self.negated

    def chooses_subsets(self) -> bool:
        """Return whether it is about the rows for training, validation and testing."""
        return all(_subset_of(self.column, value) for value in self.values)


@dataclass(frozen=True)
class Mixture:
    """A column by which the rows that were read belong to several subsets."""

    column: str
    values_by_subset: dict[str, list[str]]  # such as {"train": ["training"], "test": ["testing"]}

    def filter_for(self, subset: str) -> dict[str, str]:
        """Return the pair of `--columns` that chooses one of its subsets."""
        return {FILTER_PREFIX + self.column: "|".join(self.values_by_subset[subset])}


class RowFilter:
    """It chooses the rows of one file or folder, and notes what it has seen in them."""

    def __init__(self, pairs: Mapping[str, str], held_out: HeldOut | None = None) -> None:
        self.conditions: list[Condition] = []
        for name, text in pairs.items():
            if not name.startswith(FILTER_PREFIX):
                continue

            # The subset that was chosen to train on is not the one to score on.
            condition = _parse_condition(name, text)
            if not (held_out and condition.chooses_subsets()):
                self.conditions.append(condition)

        self.columns_seen: dict[str, None] = {}
        self._values_tested: dict[Condition, dict[str, None]] = {}
        self._subset_values: dict[str, dict[str, None]] = {}  # by column, of the rows that are kept

    def choose(self, pair: Mapping[str, str]) -> None:
        """Add a condition, and forget the subsets that were seen without it."""
        for name, text in pair.items():
            self.conditions.append(_parse_condition(name, text))
        self._subset_values.clear()

    def for_table(self, first_rows: Sequence[JsonObject]) -> RowTest:
        """Return the test for the rows of a table that begins with these."""
        header = header_of(first_rows)
        self.columns_seen |= dict.fromkeys(header)

        # A condition on a column that the table lacks may be meant for another of the files.
        conditions = []
        for condition in self.conditions:
            if column_in(condition.column, header) is not None:
                conditions.append(condition)
                self._values_tested.setdefault(condition, {})

        # The user may ask for several subsets at once, and those are then no mistake.
        chosen_names = {normalize_column_name(condition.column) for condition in conditions}
        subset_columns = []
        for column in _subset_columns(first_rows, header):
            if normalize_column_name(column) not in chosen_names:
                subset_columns.append(column)

        def keeps(row: JsonObject) -> bool:
            for condition in conditions:
                text = _text_of(value_under(condition.column, row))
                _note(self._values_tested[condition], text)
                if not condition.holds_for(text):
                    return False

            for column in subset_columns:
                text = _text_of(value_under(column, row))
                if _subset_of(column, text):
                    _note(self._subset_values.setdefault(column, {}), text)
            return True

        return keeps

    def mixture(self) -> Mixture | None:
        """Return the first column by which the rows that were kept are of several subsets."""
        for column, values in self._subset_values.items():
            values_by_subset: dict[str, list[str]] = {}
            for value in values:
                subset = _subset_of(column, value)
                values_by_subset.setdefault(subset, []).append(value)
            if len(values_by_subset) > 1:
                return Mixture(column, values_by_subset)
        return None

    def require_columns(self, data_name: str) -> None:
        """Raise if a condition is on a column that no table had, and so has chosen nothing."""
        for condition in self.conditions:
            if condition not in self._values_tested:
                raise UserError(
                    f"{data_name} has no column {condition.column!r}, by which --columns chooses "
                    f"rows; its fields: {list_names(self.columns_seen)}."
                )

    def why_empty(self) -> str:
        """Return sentences on what the tested columns hold, for data of which no row was kept."""
        sentences = ""
        for condition, values in self._values_tested.items():
            sentences += (
                f" --columns chooses rows by {condition.column!r}, which has {list_names(values)}."
            )
        return sentences


def subset_in_name(stem: str) -> str:
    """Return the subset that a file is named for, as "charades_train" is, and otherwise ""."""
    words = re.split(r"[\W_]+", stem.casefold())
    return _subset_of("", words[-1]) or _subset_of("", words[0])


def _parse_condition(name: str, text: str) -> Condition:
    # In "where Tier!=notes", the name ends in the exclamation mark.
    column = name.removeprefix(FILTER_PREFIX).removesuffix("!").strip()
    if column.endswith(("<", ">")):
        raise UserError(f"--columns compares only with = and !=, and cannot read {name}={text}.")

    values = frozenset(map(_text_of, text.split("|")))
    return Condition(column, values, negated=name.endswith("!"))


def _text_of(value: Any) -> str:
    """Return a cell as a condition compares it: as text in lower case, and 3.0 as "3"."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).casefold().split())


def _note(values: dict[str, None], text: str) -> None:
    if len(values) < _MAX_NOTED_VALUES:
        values[text] = None


def _subset_of(column: str, text: str) -> str:
    """Return "train", "val" or "test" for a cell that names that subset, and otherwise ""."""
    if text not in _FLAG_VALUES:
        name = _SUBSET_NAME.fullmatch(text)
        return str(name.lastgroup) if name else ""

    flag = _FLAG_COLUMN.fullmatch(normalize_column_name(column))
    if not flag:
        return ""
    if _FLAG_VALUES[text]:
        return flag[1]
    return "test" if flag[1] == "train" else "train"


def _subset_columns(rows: Sequence[JsonObject], header: Sequence[str]) -> list[str]:
    """Return the columns that tell subsets apart, by their names or by all of their values."""
    # The parts that `split` writes are divided anew, whatever the rows' own columns say.
    if "format_version" in header and "labelled_by" not in fields_of(header):
        return []

    values_by_column: dict[str, set[str]] = {}
    for row in rows:
        for column, value in _plain_cells(row).items():
            values_by_column.setdefault(column, set()).add(_text_of(value))

    columns = []
    for column, values in values_by_column.items():
        # A query may well be "train".
        if field_of(column) in ("query", "video"):
            continue

        filled_values = values - {""}
        has_only_subsets = all(_subset_of(column, value) for value in filled_values)
        has_usual_name = _SUBSET_COLUMN.fullmatch(normalize_column_name(column))
        if has_usual_name or (filled_values and has_only_subsets):
            columns.append(column)
    return columns


def _plain_cells(row: JsonObject) -> JsonObject:
    """Return a row's single values, with those one object down under names like "meta.split"."""
    plain_cells = {}
    for column, value in row.items():
        if isinstance(value, dict):
            for key, cell in value.items():
                if not isinstance(cell, list | dict):
                    plain_cells[f"{column}.{key}"] = cell
        elif not isinstance(value, list):
            plain_cells[column] = value
    return plain_cells
