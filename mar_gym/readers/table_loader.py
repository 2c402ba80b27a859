"""Loading of files and data frames into DuckDB tables."""

import contextlib
import itertools
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import get_format_suffix, read_bytes
from mar_gym.readers.columns import ColumnSchema
from mar_gym.readers.table import RowLocations, Table
from mar_gym.readers.table_formats import read_table_text
from mar_gym.readers.text_parser import TextParser, TextTable

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_MAX_THREADS, _MEMORY_LIMIT_MB = 4, 600  # DuckDB needs about 150 MB per thread, and spills to disk beyond the limit
_BATCH_BYTES = 64_000_000  # the maximum total size of several files that are loaded as one table


@contextlib.contextmanager
def open_table(source: object, schema: ColumnSchema) -> Iterator[Table]:
    """Return a context manager that loads `source` as a `Table` with the columns of `schema`.

    `source` is a path, a data frame or an Arrow table.
    """
    with contextlib.closing(iter_tables([source], schema)) as tables:
        yield next(tables)


def iter_tables(sources: Sequence[object], schema: ColumnSchema) -> Generator[Table]:
    """Yield the tables in `sources`, which are paths, data frames or Arrow tables, with the columns of `schema`.

    Each table is valid until the next is requested. Consecutive files with the same layout are loaded as one table,
    because the fixed cost per table exceeds the cost of a small file.
    """
    import duckdb

    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as db:
        db.execute(
            "SET autoinstall_known_extensions = false; SET TimeZone = 'UTC'; SET enable_progress_bar = false;"
            f"SET threads = least(current_setting('threads'), {_MAX_THREADS});"
            f"SET memory_limit = '{_MEMORY_LIMIT_MB}MB'"
        )
        db.execute("SET temp_directory = ?", [directory])
        loader = _TableLoader(db, schema, Path(directory))
        try:
            yield from loader.load_sources(sources)
        except duckdb.Error as error:
            raise InputError(f"{loader.origin} cannot be read as a table: {str(error).splitlines()[0]}") from None


class _TableLoader:
    def __init__(self, db: DuckDBPyConnection, schema: ColumnSchema, temporary_directory: Path) -> None:
        self._db, self._schema, self._directory = db, schema, temporary_directory
        self._parser = TextParser(db, schema, temporary_directory)
        self.origin: object = None  # the source being loaded, for error messages

    def load_sources(self, sources: Sequence[object]) -> Iterator[Table]:
        """Yield the tables in `sources`, in order."""
        for kind, group in itertools.groupby(sources, _get_table_source_kind):
            if kind == "frame":
                yield from map(self._load_data_frame, group)
            elif kind == "parquet":
                yield from self._load_parquet_files([Path(str(source)) for source in group])
            else:
                yield from map(
                    self._load_text_tables, self._iter_text_table_batches(Path(str(source)) for source in group)
                )

    def _iter_text_table_batches(self, paths: Iterable[Path]) -> Iterator[list[TextTable]]:
        batch, batch_bytes = list[TextTable](), 0
        for path in paths:
            self.origin = path
            text = self._parser.scan_text(read_table_text(path), path)
            if batch and (text.layout != batch[0].layout or batch_bytes + len(text.content) > _BATCH_BYTES):
                yield batch
                batch, batch_bytes = [], 0
            batch.append(text)
            batch_bytes += len(text.content)
        del text  # so that `batch` has the only reference to the content
        yield batch

    def _load_text_tables(self, texts: list[TextTable]) -> Table:
        self._db.execute("DROP TABLE IF EXISTS cells")
        self.origin, delimiter = texts[0].origin, texts[0].layout.delimiter
        header, line_numbers = self._parser.load_cells(texts)
        origins = [text.origin for text in texts]
        texts.clear()  # frees the content while the table is in use
        unit = "row" if get_format_suffix(Path(str(self.origin))) == ".xlsx" else "line"
        return Table(self._db, self._schema, header, _build_row_locations(origins, line_numbers, unit), delimiter)

    def _load_data_frame(self, frame: object) -> Table:
        self.origin = f"the {type(frame).__name__}"
        relation = self._db.register("frame", frame).table("frame")
        return self._load_relation(relation, [self.origin], [len(relation)])

    def _load_parquet_files(self, paths: list[Path]) -> Iterator[Table]:
        self.origin = paths[0] if len(paths) == 1 else f"one of the {len(paths)} files starting with {paths[0]}"
        # DuckDB would interpret * or = in a path, so it reads copies.
        copies = [str(self._directory / f"{k}.parquet") for k in range(len(paths))]
        for path, copy in zip(paths, copies, strict=True):
            Path(copy).write_bytes(read_bytes(path))
        schema_query = "SELECT file_name, list((name, type)) FROM parquet_schema(?) GROUP BY 1"
        count_query = "SELECT file_name, num_rows FROM parquet_file_metadata(?)"
        schemas, row_counts = (dict(self._db.execute(sql, [copies]).fetchall()) for sql in (schema_query, count_query))
        for _, group in itertools.groupby(zip(paths, copies, strict=True), lambda pair: schemas[pair[1]]):
            origins, files = zip(*group, strict=True)
            relation = self._db.read_parquet(list(files), hive_partitioning=False)
            yield self._load_relation(relation, origins, [row_counts[file] for file in files])

    def _load_relation(self, relation: DuckDBPyRelation, origins: Sequence[object], row_counts: list[int]) -> Table:
        limits.check_limit("rows", sum(row_counts), limits.MAX_TRACE_ROWS)
        self._db.execute("DROP TABLE IF EXISTS cells")
        relation.project(", ".join(f"#{k + 1}::VARCHAR AS c{k}" for k in range(len(relation.columns)))).create("cells")
        numbers = [np.arange(1, row_count + 1, dtype=np.int32) for row_count in row_counts]
        return Table(self._db, self._schema, relation.columns, _build_row_locations(origins, numbers, "row"))


def _get_table_source_kind(source: object) -> str:
    if not isinstance(source, Path):
        return "frame"
    return "parquet" if get_format_suffix(source) == ".parquet" else "text"


def _build_row_locations(origins: Sequence[object], numbers: list[Array], unit: str) -> RowLocations:
    origin_index = np.arange(len(origins), dtype=np.min_scalar_type(len(origins))).repeat(list(map(len, numbers)))
    return RowLocations(origins, origin_index, np.concatenate(numbers), unit)
