"""Detection of the header, the delimiter and the rows of delimited text. DuckDB parses the cells."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.readers.columns import ColumnSchema, normalize_name
from mar_gym.readers.messages import UNSUPPORTED_FORMAT_HINT

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MAX_HEADER_LINE = 50
_BLANK_CHARACTERS = ' \t,;|"\xa0\x1a'  # a row of only these is empty
_COMMENT_CHARACTERS = "#%/"
_COMMENT_PATTERN = r"# |//|%[ %]|[#%]$"
_IGNORED_LINE_PATTERN = re.compile(f"\n(?:[{_BLANK_CHARACTERS}]+|(?:{_COMMENT_PATTERN})[^\n]*)$", re.MULTILINE)
_CSV_OPTIONS = "header = false, hive_partitioning = false"


class NoHeaderError(InputError):
    """Raised if delimited text has no header with the required columns."""


class TextLayout(NamedTuple):
    """The header, delimiter and column count of a text file. Files with equal layouts can be parsed as one table."""

    header_line: str | None
    column_names: tuple[str, ...]  # empty unless `header_line` is None
    delimiter: str
    column_count: int


class TextTable(NamedTuple):
    """The content of a delimited text file, in which comments and blank rows are replaced by empty lines."""

    origin: object
    layout: TextLayout
    content: bytes
    line_numbers: Array  # of each non-empty line, in the original text
    offsets: Array  # of each non-empty line, in `content`

    def get_line(self, index: int) -> str:
        """Return the first 80 characters of the non-empty line at `index`."""
        start = self.offsets[index]
        return self.content[start : start + 320].partition(b"\n")[0].decode(errors="replace")[:80]


class TextParser:
    """A parser that loads delimited text into the table `cells` of `db`, using a file in `temporary_directory`."""

    def __init__(self, db: DuckDBPyConnection, schema: ColumnSchema, temporary_directory: Path) -> None:
        self._db, self._schema, self._path = db, schema, temporary_directory / "table.csv"
        self._dialects: dict[str, tuple[str, int]] = {}

    def scan_text(self, text: str, origin: object) -> TextTable:
        """Detect the layout and the row offsets of `text`. `origin` identifies the source in error messages."""
        text = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
        top_lines = text[:1_000_000].split("\n")[:_MAX_HEADER_LINE]
        column_names, first_line = _find_header(top_lines, self._schema, origin)
        text = text[sum(len(line) + 1 for line in top_lines[:first_line]) :]
        # Ignored lines are emptied and not removed, so that every row keeps its line number.
        text = _IGNORED_LINE_PATTERN.sub(
            "\n", "\n" + (text if column_names else text.lstrip(_COMMENT_CHARACTERS + " "))
        )
        first_rows = [match[0].strip(" ") for match in itertools.islice(re.finditer(r"[^\n]+", text), 2)]
        if not first_rows:
            raise InputError(f"{origin} has no rows")
        layout = self._detect_layout(first_rows, tuple(column_names), origin)
        if layout.delimiter == " ":
            text = re.sub(r" {2,}", " ", text).replace("\n ", "\n")
        content = text.replace(" \n", "\n").rstrip(" ").encode()
        del text
        newlines = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        nonempty = np.flatnonzero(np.diff(newlines, append=len(content)) > 1)
        table = TextTable(origin, layout, content, (nonempty + first_line + 1).astype(np.int32), newlines[nonempty] + 1)
        _reject_ambiguous_comment_lines(table)
        return table

    def load_cells(self, tables: Sequence[TextTable]) -> tuple[Sequence[str], list[Array]]:
        """Create the DuckDB table `cells` from `tables`, which must have the same layout.

        Return the header, and the line numbers of the rows of each table.
        """
        db, layout = self._db, tables[0].layout
        with self._path.open("wb") as file:
            file.writelines(table.content for table in tables)  # each starts with a newline
        is_row = "c0 IS NOT NULL" if layout.column_count == 1 else "true"  # with one column, an empty line is a row
        db.execute(
            f"CREATE TABLE cells AS SELECT * FROM read_csv(?, delim = ?, columns = ?, {_CSV_OPTIONS}, "
            "auto_detect = false, quote = '\"', escape = '\"', store_rejects = true, rejects_limit = 100) "
            f"WHERE {is_row}",
            [str(self._path), layout.delimiter, {f"c{k}": "VARCHAR" for k in range(layout.column_count)}],
        )
        rejects = db.execute("SELECT line_byte_position - 1, error_message FROM reject_errors ORDER BY line LIMIT 1")
        if reject := rejects.fetchone():
            raise _build_row_error(tables, *reject)
        line_numbers = [table.line_numbers for table in tables]
        if len(db.table("cells")) != sum(map(len, line_numbers)):
            line_numbers = list(map(_find_row_start_line_numbers, tables))
        if layout.header_line is None:
            return layout.column_names, line_numbers
        [header] = db.execute("SELECT * FROM cells LIMIT 1").fetchall()
        columns = self._schema.assign_roles(header).values()
        is_header = " AND ".join(f"c{k} = ?" for k in columns) or "false"
        db.execute(f"DELETE FROM cells WHERE {is_header}", [header[k] for k in columns])  # includes repeated headers
        return header, line_numbers

    def _detect_layout(self, first_rows: list[str], column_names: tuple[str, ...], origin: object) -> TextLayout:
        row = first_rows[0]
        delimiter, column_count = self._sniff_dialect(row)
        if not column_names:
            if column_count == 1:  # the values of a single column may contain spaces
                return TextLayout(row, (), "\t", 1)
            is_trailing = row.endswith(delimiter) and first_rows[-1].count(delimiter) == row.count(delimiter) - 1
            return TextLayout(row, (), delimiter, column_count - 1 if is_trailing else column_count)
        name_count = len(column_names)
        is_match = column_count == name_count or (column_count == name_count + 1 and row.endswith(delimiter))
        # Space-delimited values may contain commas, as in Rocketfuel's "Paris,+France1".
        if len(row.split()) == name_count and (not is_match or ",+" in row):
            return TextLayout(None, column_names, " ", name_count)
        if not is_match:
            raise InputError(f"{origin} has {column_count} columns, but {name_count} column names are specified")
        return TextLayout(None, column_names, delimiter, name_count)

    def _sniff_dialect(self, row: str) -> tuple[str, int]:
        """Return the delimiter and the column count of `row`. The sniffer is slow, so results are cached by pattern."""
        if (pattern := re.sub(r"[\w.+-]+", "a", row)) not in self._dialects:
            # With ignore_errors the sniffer would adapt the dialect to a ragged row, so it gets only the first row.
            self._path.write_bytes(f"{row}\n".encode())
            query = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {_CSV_OPTIONS}, all_varchar = true)"
            [(delimiter, column_count)] = self._db.execute(query, [str(self._path)]).fetchall()
            # DuckDB does not try a space as the delimiter.
            self._dialects[pattern] = (delimiter, column_count) if column_count > 1 else (" ", len(row.split()))
        return self._dialects[pattern]


def split_rows(lines: Sequence[str]) -> list[list[str]]:
    """Return the cells of `lines`, split at the delimiter of the first row. Skip comments and blank lines."""
    lines = [line for line in lines if line.strip(_BLANK_CHARACTERS + "\r") and not re.match(_COMMENT_PATTERN, line)]
    lines = [line.strip(" \r") for line in lines]
    first_line = lines[0] if lines else ""
    # If spaces separate the values, a comma is part of a name, as in Rocketfuel's "Paris,+France1".
    candidates = "\t;|" if re.search(r"[^,] +[^,]", first_line) else "\t;|,"
    delimiter = next((character for character in candidates if character in first_line), None)
    cells = csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if delimiter else map(str.split, lines)
    try:
        rows = [[cell.strip() for cell in row] for row in cells]
    except csv.Error:  # the text is not a table
        return []
    return rows if any(row[-1] for row in rows) else [row[:-1] for row in rows]


def _reject_ambiguous_comment_lines(table: TextTable) -> None:
    """Raise `InputError` if some but not all rows of `table` start with # or %, which may mark a comment."""
    first_bytes = np.frombuffer(table.content, np.uint8)[table.offsets]
    indices = np.flatnonzero(np.isin(first_bytes, list(b"#%")))
    row_count = len(first_bytes) if table.layout.header_line is None else len(first_bytes) - 1
    if 0 < len(indices) < row_count:
        raise InputError(
            f"{table.origin}, line {table.line_numbers[indices[0]]}: {table.get_line(indices[0])!r} may be a comment "
            "or a row: add a space after the # or % of a comment, or enclose the value in quotes"
        )


def _build_row_error(tables: Sequence[TextTable], offset: int, message: str) -> InputError:
    """Return an `InputError` with `message` for the row at the byte `offset` of the concatenated `tables`."""
    for table in tables:
        if offset <= table.offsets[-1] or table is tables[-1]:
            break
        offset -= len(table.content)
    index = min(int(np.searchsorted(table.offsets, offset)), len(table.offsets) - 1)
    location = f"{table.origin}, line {table.line_numbers[index]}"
    return InputError(f"{location}: invalid row {table.get_line(index)!r}: {message}")


def _find_row_start_line_numbers(table: TextTable) -> Array:
    """Return the line number at which each row of `table` starts, given that a quoted cell may span lines."""
    quotes = np.flatnonzero(np.frombuffer(table.content, np.uint8) == ord('"'))
    return np.asarray(table.line_numbers[np.searchsorted(quotes, table.offsets) % 2 == 0])


def _find_header(lines: list[str], schema: ColumnSchema, origin: object) -> tuple[Sequence[str], int]:
    """Find the header in `lines` that matches `schema`, and return `((), header_index)`.

    If there is no header but the column names are specified or can be inferred, return `(column_names, 0)`.
    """
    if schema.explicit_header:
        return schema.explicit_header, 0
    nonblank = {index: line for index, line in enumerate(lines) if line.strip(_BLANK_CHARACTERS)}
    for delimiters, is_comment in itertools.product(("[,;\t|]", " "), (False, True)):
        indices = [k for k, line in nonblank.items() if (line.lstrip()[:1] in _COMMENT_CHARACTERS) == is_comment]
        rows = [re.split(delimiters, lines[index]) for index in indices]
        k = next((k for k, row in enumerate(rows) if schema.is_valid_header(row)), None)
        if k is None:
            continue
        while k + 1 < len(rows) and schema.is_valid_header(rows[k + 1]):  # a caption may name the columns too
            k += 1
        header, index = rows[k], indices[k]
        has_one_letter_name = any(len(normalize_name(header[i])) == 1 for i in schema.assign_roles(header).values())
        if has_one_letter_name and k > 0 and sum(map(bool, rows[k - 1])) == len(header):
            raise InputError(
                f"{origin}, line {index + 1}: {lines[index][:80]!r} may be the header or a row: "
                f"start the file with a header that has {schema.description}"
            )
        return (), index
    if (rows := split_rows(lines)) and (column_names := schema.infer_header(rows)):
        return column_names, 0
    raise NoHeaderError(
        f"{origin}: found no header with columns for {schema.description}; the file starts with "
        f"{next(iter(nonblank.values()), '')[:80]!r}. {UNSUPPORTED_FORMAT_HINT}"
    )
