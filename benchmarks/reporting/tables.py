"""Table output as plain text, HTML, Markdown, LaTeX and CSV. Every format escapes user-defined text."""

import csv
import html
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tabulate

from mar_gym.benchmarks.reporting.latex import escape_latex

# tabulate's escaping omits most characters outside ASCII, so this format disables it in favour of `escape_latex`.
_LATEX_ROW = tabulate.DataRow("", "&", r"\\")
_LATEX_FORMAT = tabulate._table_formats["latex_booktabs"]._replace(headerrow=_LATEX_ROW, datarow=_LATEX_ROW)  # type: ignore[attr-defined]
_LATEX_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_MAX_SINGLE_COLUMN_CHARACTERS = 64
_STICKY_STYLE = "; position: sticky; left: 0; background: var(--jp-layout-color0, Canvas)"  # for the first column


@dataclass(frozen=True)
class Table:
    """A table of formatted cells.

    Attributes:
        header: The column titles.
        rows: The cells of each row.
        notes: Lines to show below the table.
        text_columns: The number of leading columns that are left-aligned. The others are right-aligned.
        bold_cells: The (row, column) indices of the cells to emphasize.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    text_columns: int = 1
    bold_cells: frozenset[tuple[int, int]] = frozenset()

    def to_text(self) -> str:
        """Format the table for a terminal. Control characters are replaced by spaces."""
        header, *body = self._format_table_lines("plain", lambda cell: re.sub(r"[\x00-\x1f\x7f]", " ", cell))
        rule = "─" * max(map(len, [header, *body]))
        footer = ["", *self.notes] if self.notes else []
        return "\n".join([header, rule, *body, *footer])

    def to_html(self) -> str:
        """Format the table as an HTML `table`, with one paragraph for each note."""

        def format_row(cells: Sequence[str], tag: str, row: int) -> str:
            elements = []
            for column, cell in enumerate(cells):
                text = f"<b>{html.escape(cell)}</b>" if (row, column) in self.bold_cells else html.escape(cell)
                alignment = "left" if column < self.text_columns else "right"
                style = f"text-align: {alignment}; white-space: nowrap{'' if column else _STICKY_STYLE}"
                elements.append(f'<{tag} style="{style}">{text}</{tag}>')
            return f"<tr>{''.join(elements)}</tr>"

        body = "".join(format_row(cells, "td", row) for row, cells in enumerate(self.rows))
        table = f"<table><thead>{format_row(self.header, 'th', -1)}</thead><tbody>{body}</tbody></table>"
        return "".join([f'<div style="overflow-x: auto">{table}</div>', *map(_format_html_paragraph, self.notes)])

    def to_markdown(self) -> str:
        """Format the table as a Markdown pipe table, with one paragraph for each note."""
        lines = self._format_table_lines("pipe", escape_markdown, "**%s**")
        return "\n\n".join(["\n".join(lines), *map(escape_markdown, self.notes)]) + "\n"

    def to_latex(self, caption: str = "") -> str:
        """Format the table as a booktabs `tabular`.

        If `caption` is set, wrap it in a `table` environment and scale it down to the line width.
        """
        lines = self._format_table_lines(_LATEX_FORMAT, escape_latex, r"\textbf{%s}")
        if caption:
            is_wide = len(self.to_text().splitlines()[1]) > _MAX_SINGLE_COLUMN_CHARACTERS
            environment = "table*" if is_wide else "table"
            preamble = rf"\begin{{{environment}}}", rf"\caption{{{escape_latex(caption)}}}", r"\centering\footnotesize"
            lines = [*preamble, _LATEX_SHRINK_TO_FIT, *lines[:-1], lines[-1] + "}", rf"\end{{{environment}}}"]
        return "\n".join([*lines, *(f"% {' '.join(note.split())}" for note in self.notes)]) + "\n"

    def split_columns(self, max_width: int) -> list[Table]:
        """Return tables without notes of up to about `max_width` characters, each of which repeats the first column."""
        # A header can wrap between its words, and each column has about three characters of padding.
        widths = [
            3 + max(map(len, [*title.split(), *cells])) for title, *cells in zip(self.header, *self.rows, strict=True)
        ]
        groups = [[0]]
        for column in range(1, len(widths)):
            if len(groups[-1]) > 1 and sum(widths[index] for index in groups[-1]) + widths[column] > max_width:
                groups.append([0])
            groups[-1].append(column)
        return [self._select_columns(group) for group in groups]

    def _select_columns(self, columns: Sequence[int]) -> Table:
        header, *rows = ([row[column] for column in columns] for row in (self.header, *self.rows))
        bold_cells = frozenset((row, columns.index(column)) for row, column in self.bold_cells if column in columns)
        return Table(header, rows, (), sum(column < self.text_columns for column in columns), bold_cells)

    def to_csv(self) -> str:
        """Format the header and the rows as CSV."""
        return format_csv(self.header, self.rows)

    def _format_table_lines(
        self, table_format: str | tabulate.TableFormat, escape: Callable[[str], str], bold_template: str = "%s"
    ) -> list[str]:
        header, *rows = ([escape(cell) for cell in row] for row in (self.header, *self.rows))
        for row, column in self.bold_cells:
            rows[row][column] = bold_template % rows[row][column]
        alignments = ["left" if column < self.text_columns else "right" for column in range(len(header))]
        if table_format == "plain":  # tabulate pads header cells, which widens the table.
            header, rows = [], [header, *rows]
        text = tabulate.tabulate(rows, header, table_format, disable_numparse=True, colalign=alignments if rows else ())
        return [line.rstrip() for line in text.splitlines()]


class Section(NamedTuple):
    """A paragraph of `text` and the `table` below it. Either may be absent."""

    text: str = ""
    table: Table | None = None


def format_sections_as_text(sections: Iterable[Section]) -> str:
    """Format `sections` for a terminal, with a blank line between them."""
    return "\n\n".join("\n".join(filter(None, [text, table.to_text() if table else ""])) for text, table in sections)


def format_sections_as_html(sections: Iterable[Section]) -> str:
    """Format `sections` for a notebook. The two classes stop MathJax from typesetting text between dollar signs."""
    parts = [
        part
        for text, table in sections
        for part in (text and _format_html_paragraph(text), table.to_html() if table else "")
    ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(filter(None, parts))}</div>'


def format_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Format `header` and `rows` as CSV. None becomes an empty cell, and spreadsheet formulas are escaped."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row]
        for row in itertools.chain([header], rows)
    )
    return buffer.getvalue()


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def format_number(value: float | None, format_spec: str) -> str:
    """Format `value` with `format_spec`. None and NaN become a dash."""
    return "–" if value is None or math.isnan(value) else format(value, format_spec)


def format_estimate(mean: float | None, half_width: float | None, format_spec: str = ".2f") -> str:
    """Format `mean` ± `half_width` with `format_spec`. A `half_width` of None or NaN is omitted."""
    if half_width is None or math.isnan(half_width):
        return format_number(mean, format_spec)
    return f"{format_number(mean, format_spec)} ± {half_width:{format_spec.replace('.4g', '.2g')}}"


def _format_html_paragraph(text: str) -> str:
    return f'<p style="white-space: pre-wrap">{html.escape(text)}</p>'


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))
