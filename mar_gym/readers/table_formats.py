"""Conversion of workbooks, SUMO XML and GeoLife tracks to delimited text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from xml.parsers import expat

from mar_gym.common import limits
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import get_format_suffix, read_bytes, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".plt", ".parquet", ".xlsx")
_GEOLIFE_PREAMBLE_LINES, _GEOLIFE_HEADER = 6, "latitude,longitude,zero,altitude,days,date,time"
_NONEMPTY_CELL_PATTERN = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)["'][^>]*(?<!/)>""")


def read_table_text(path: Path) -> str:
    """Return the table at `path` as delimited text, in which each row keeps its line or row number."""
    readers = {".xlsx": _read_workbook, ".xml": _read_sumo_fcd, ".plt": _read_geolife_track}
    return readers.get(get_format_suffix(path), read_text)(path)


def _read_workbook(path: Path) -> str:
    from python_calamine import CalamineError, CalamineWorkbook

    content = read_bytes(path)
    try:
        _check_workbook_size(zipfile.ZipFile(io.BytesIO(content)), path)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
        tables = {name: rows for name, sheet in sheets.items() if (rows := sheet.to_python(skip_empty_area=False))}
    except (zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"{path} is not a valid workbook: {error}") from None
    if len(tables) > 1:
        raise InputError(f"{path} has data in the sheets {', '.join(map(repr, tables))}: save each in a separate file")
    return _format_csv(map(_convert_integral_float_to_int, row) for row in next(iter(tables.values()), []))


def _convert_integral_float_to_int(cell: object) -> object:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _check_workbook_size(archive: zipfile.ZipFile, path: Path) -> None:
    """Raise `InputError` if the workbook `archive`, read from `path`, exceeds the size limits.

    Calamine allocates the entire cell range of a sheet, including empty cells.
    """
    uncompressed_bytes = sum(member.file_size for member in archive.infolist())
    limits.check_limit(f"uncompressed bytes in {path}", uncompressed_bytes, limits.MAX_FILE_BYTES)
    for sheet in (member for member in archive.infolist() if "worksheets/" in member.filename):
        columns, last_row, cell_count = {b"A"}, 1, 0
        for cell in _NONEMPTY_CELL_PATTERN.finditer(archive.read(sheet)):
            columns.add(cell[1])
            last_row, cell_count = max(last_row, int(cell[2])), cell_count + 1
        last_column = max(columns, key=lambda letters: (len(letters), letters))
        column_count = sum((letter - ord("A") + 1) * 26**k for k, letter in enumerate(reversed(last_column)))
        if column_count * last_row > max(limits.MAX_SPARSE_SHEET_CELLS, 20 * cell_count):
            raise InputError(
                f"{path}: a sheet extends to cell {last_column.decode()}{last_row}, but only {cell_count:,} cells "
                "have a value: delete the cells outside the table"
            )


def _read_geolife_track(path: Path) -> str:
    rows = read_text(path).splitlines()[_GEOLIFE_PREAMBLE_LINES:]
    return "\n" * (_GEOLIFE_PREAMBLE_LINES - 1) + "\n".join([_GEOLIFE_HEADER, *rows])


def _read_sumo_fcd(path: Path) -> str:
    """Return SUMO's floating car data (FCD) at `path`, with one row per vehicle or person and time step."""
    lines, time, parser = ["user,time,x,y"], "", expat.ParserCreate()

    def handle_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal time
        if tag == "timestep":
            time = attributes.get("time", "")
        elif tag in ("vehicle", "person") and time:
            lines.extend([""] * (parser.CurrentLineNumber - len(lines) - 1))  # pads to the element's line number
            lines.append(_format_csv([[attributes.get("id"), time, attributes.get("x"), attributes.get("y")]]).rstrip())

    parser.StartElementHandler = handle_element
    try:
        parser.Parse(read_text(path).lstrip(), True)
    except expat.ExpatError as error:
        raise InputError(f"{path} is not valid XML: {error}") from None
    if len(lines) == 1:
        raise InputError(f"{path} is not SUMO FCD output: it has no vehicle or person element in a timestep element")
    return "\n".join(lines)


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()
