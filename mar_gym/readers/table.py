"""A table of text cells in DuckDB, with validated access to its columns. Errors name the file and the line."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array, compute_segment_positions
from mar_gym.common.errors import InputError
from mar_gym.readers.columns import DEGREE_ALIASES, MISSING_VALUES, ColumnSchema, normalize_name, parse_unit
from mar_gym.readers.messages import UNSUPPORTED_FORMAT_HINT, format_unused_name_notes

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


class RowLocations(NamedTuple):
    """The source file and the line or row number of each of N table rows, for error messages."""

    origins: Sequence[object]  # paths, or descriptions of data frames
    origin_index: Array  # [N]
    numbers: Array  # [N] line or row numbers, from 1
    unit: str  # "line" or "row"

    def select_rows(self, rows: Array) -> RowLocations:
        """Return a `RowLocations` that contains only the rows at the indices `rows`."""
        return self._replace(origin_index=self.origin_index[rows], numbers=self.numbers[rows])

    def format_row_location(self, row: int) -> str:
        """Return the location at the index `row`, such as "trace.csv, line 7"."""
        return f"{self.origins[self.origin_index[row]]}, {self.unit} {self.numbers[row]}"


class Table:
    """A wrapper of the DuckDB table `cells` that accesses columns by role.

    The table contains the rows of one or more files that have the same layout.
    """

    def __init__(
        self,
        db: DuckDBPyConnection,
        schema: ColumnSchema,
        header: Sequence[str | None],
        locations: RowLocations,
        delimiter: str = ",",
    ) -> None:
        self.origin, self.schema, self._db = locations.origins[0], schema, db
        self.decimal_separator, self.thousands_separator = (",", ".") if delimiter == ";" else (".", ",")
        self._names = [(name or "").strip() for name in header]
        self._indices = schema.assign_roles(header)
        self._expressions = {role: f"c{index}" for role, index in self._indices.items()}
        self._used_roles: set[str] = set()
        self._used_indices: set[int] = set()  # of the used columns that have no role
        for index in self._indices.values():
            self._reject_duplicate_name(index)
        if not schema.is_valid_header(header):
            raise InputError(
                f"{self.origin}: expected columns for {schema.description}, but found {', '.join(self._names)}. "
                + UNSUPPORTED_FORMAT_HINT
            )
        self.locations = locations.select_rows(self.fetch_array("rowid"))
        if not len(self):
            raise InputError(f"{self.origin} has no rows")

    def __contains__(self, role: str) -> bool:
        return role in self._expressions

    def __len__(self) -> int:
        return len(self.locations.numbers)

    def get_column_name(self, role: str) -> str:
        """Return the header name of the column that is assigned to `role`."""
        return self._names[self._indices[role]]

    def get_column_unit(self, role: str) -> str | None:
        """Return the unit that the column name of `role` specifies, or None if it specifies no unit."""
        return parse_unit(self.get_column_name(role), role)

    def is_explicit_role(self, role: str) -> bool:
        """Return whether `role` is in `schema.explicit_roles`, or `schema.explicit_header` is non-empty."""
        return role in self.schema.explicit_roles or bool(self.schema.explicit_header)

    def get_unused_columns(self) -> dict[str, str]:
        """Return the SQL expression of each named column that has not been read, by column name."""
        used_indices = self._used_indices | {index for role, index in self._indices.items() if role in self._used_roles}
        return {name: f"c{index}" for index, name in enumerate(self._names) if name and index not in used_indices}

    def describe_columns(self) -> tuple[str, ...]:
        """Return notes that list the role of each column that has been read, and the names of the unused columns."""
        roles = sorted(self._used_roles & self._indices.keys(), key=self._indices.__getitem__)
        summary = ", ".join(f"{self.get_column_name(role)!r} is the {role}" for role in roles)
        return f"columns: {summary}", *format_unused_name_notes(list(self.get_unused_columns()), "columns")

    def mark_column_as_used(self, name: str) -> None:
        """Exclude the column `name`, which has no role in `schema`, from the unused columns."""
        self._reject_duplicate_name(index := self._names.index(name))
        self._used_indices.add(index)

    def get_column_sql(self, role: str) -> str:
        """Return the SQL expression for the column of `role`, and mark that column as used."""
        self._used_roles.add(role)
        return self._expressions[role]

    def get_text_sql(self, role: str) -> str:
        """Return an SQL expression that converts the column of `role` to trimmed text, and NULL to ""."""
        text = f"coalesce(({self.get_column_sql(role)})::VARCHAR, '')"
        is_padded = f"regexp_matches({text}, '^[ \t\xa0]|[ \t\xa0]$')"  # this test is much faster than trim
        return f"CASE WHEN {is_padded} THEN trim({text}, ' \t\xa0') ELSE {text} END"

    def get_number_sql(self, role: str) -> str:
        """Return an SQL expression that parses the column of `role` as a number, or evaluates to NULL on failure.

        The decimal separator may be a period or a comma.
        """
        return f"try_cast(replace(replace({self.get_text_sql(role)}, ',', '.'), '−', '-') AS DOUBLE)"

    def set_column_sql(self, role: str, sql: str) -> None:
        """Set the SQL expression of `role` to `sql`, which defines it as a computed column."""
        self._expressions[role] = sql

    def fetch_array(self, sql: str) -> Array:
        """Return the value of the expression `sql` in each row."""
        return np.asarray(self._db.execute(f"SELECT {sql} AS value FROM cells").fetchnumpy()["value"])

    def fetch_floats(self, sql: str) -> Array:
        """Return the value of the numeric expression `sql` in each row, with NaN for NULL."""
        return self.fetch_array(f"coalesce({sql}, 'NaN')")

    def fetch_row(self, expressions: Sequence[str], row: int = 0) -> tuple[object, ...]:
        """Return the values of the SQL `expressions` at the index `row`."""
        return self._db.execute(f"SELECT {', '.join(expressions)} FROM cells LIMIT 1 OFFSET {row}").fetchall()[0]

    def fetch_text(self, role: str, row: int = 0) -> str:
        """Return the text in the column of `role` at the row index `row`."""
        return str(self.fetch_row([self.get_text_sql(role)], row)[0])

    def fetch_column_texts(self, name: str) -> list[str]:
        """Return the text of each row in the column `name`, with "" for NULL."""
        return list(self.fetch_array(f"coalesce(c{self._names.index(name)}, '')"))

    def has_matching_row(self, condition: str) -> bool:
        """Return whether any row satisfies the SQL `condition`."""
        return bool(self._db.execute(f"SELECT 1 FROM cells WHERE {condition} LIMIT 1").fetchall())

    def is_constant_expression(self, sql: str) -> bool:
        """Return whether the expression `sql` has the same value in all rows."""
        return not np.ptp(self.fetch_array(f"hash({sql})"))

    def fetch_numeric_sample(self, sql: str) -> Array:
        """Return the first 1,000 values of the expression `sql` as floats, with NaN for non-numeric values."""
        number = f"coalesce(try_cast(replace(({sql})::VARCHAR, ',', '.') AS DOUBLE), 'NaN')"
        return np.array(self._db.execute(f"SELECT {number} FROM cells LIMIT 1000").fetchall())[:, 0]

    def reject_row(self, row: int, message: str) -> NoReturn:
        """Raise `InputError` with `message`, prefixed by the file and line of the row index `row`."""
        raise InputError(f"{self.locations.format_row_location(row)}: {message}")

    def check_rows(self, is_valid: Array, role: str, problem: str) -> None:
        """Raise `InputError` for the first row where the mask `is_valid` is false.

        The message contains the value in the column of `role`, followed by the text `problem`.
        """
        if not is_valid.all():
            row = int(is_valid.argmin())
            self.reject_row(row, f"the {role} {self.fetch_text(role, row)!r:.60} {problem}")

    def factorize_column(self, role: str, required: bool = True) -> tuple[list[str], Array]:
        """Return the sorted distinct values in the column of `role`, and the index of each row's value in that list.

        If `required` is true, raise `InputError` for an empty value.
        """
        text = self.get_text_sql(role)
        self._db.execute(f"CREATE OR REPLACE TYPE label AS ENUM (SELECT DISTINCT {text} FROM cells ORDER BY 1)")
        [(labels,)] = self._db.execute("SELECT enum_range(NULL::label)").fetchall()
        codes = self.fetch_array(f"enum_code({text}::label)::INT")
        if required and labels[0] == "":
            self.reject_row(int(codes.argmin()), f"the {role} is missing")
        return labels, codes

    def read_numbers(
        self, role: str, minimum: float = -np.inf, maximum: float = np.inf, required: bool = True
    ) -> Array:
        """Parse the column of `role` as numbers, and raise `InputError` for a value outside [`minimum`, `maximum`].

        A missing value raises `InputError` if `required` is true, and otherwise becomes NaN.
        """
        values = self.fetch_floats(
            f"coalesce(try_cast({self.get_column_sql(role)} AS DOUBLE), {self.get_number_sql(role)})"
        )
        is_valid = (values >= minimum) & (values <= maximum)
        if required:
            is_valid &= np.isfinite(values)
        elif not is_valid.all():
            is_valid |= self.fetch_array(f"lower({self.get_text_sql(role)}) IN {MISSING_VALUES}")
        bounds = f" from {minimum:g} to {maximum:g}" if np.isfinite(maximum) else ""
        self.check_rows(is_valid, role, f"is not a number{bounds}")
        if role not in DEGREE_ALIASES:
            self._reject_thousands_separator(role)
        return values

    def explode_list_column(self, role: str, list_sql: str) -> Array:
        """Expand each row to one row per item of the SQL list `list_sql`, with the item in the column of `role`.

        Return the index of each item within its list.
        """
        item_counts = self.fetch_array(f"greatest(len({list_sql}), 1)")
        limits.check_limit(f"positions in {self.origin}", int(item_counts.sum()), limits.MAX_TRACE_ROWS)
        column, item = (
            self.get_column_sql(role),
            f"unnest(CASE WHEN len({list_sql}) > 0 THEN {list_sql} ELSE [NULL] END)",
        )
        self._db.execute(f"CREATE OR REPLACE TABLE cells AS SELECT * EXCLUDE ({column}), {item} AS {column} FROM cells")
        self.locations = self.locations.select_rows(np.arange(len(item_counts)).repeat(item_counts))
        return compute_segment_positions(item_counts)

    def _reject_duplicate_name(self, index: int) -> None:
        names = list(map(normalize_name, self._names))
        if names.count(names[index]) > 1:
            raise InputError(f"{self.origin}: two columns are named {names[index]!r}: remove or rename one")

    def _reject_thousands_separator(self, role: str) -> None:
        """Raise `InputError` if a value in the column of `role`, such as 1,234, may contain a thousands separator."""
        text = self.get_text_sql(role)
        decimal, thousands = self.decimal_separator, self.thousands_separator
        has_separator = self.fetch_array(
            f"coalesce(contains(({self.get_column_sql(role)})::VARCHAR, '{thousands}'), false)"
        )
        if not has_separator.any():
            return
        is_grouped = self.fetch_array(f"{text} SIMILAR TO '-?[1-9]\\d{{0,2}}[{thousands}]\\d{{3}}'")
        if not (has_separator & ~is_grouped).any() or self.has_matching_row(f"contains({text}, '{decimal}')"):
            self.check_rows(~is_grouped, role, f"is ambiguous: {thousands!r} may be a decimal or thousands separator")
