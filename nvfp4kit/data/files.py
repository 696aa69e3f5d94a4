"""Reads a file or a pipe of UTF-8 text, JSON Lines or Parquet, gzipped or not, up to a limit."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from nvfp4kit.arguments import StrPath
from nvfp4kit.errors import InputError, first_line

MOST_BYTES = 64 << 20  # after any decompression
Records = Iterator[tuple[str, Any]]  # each with its place, for messages
_GZIP = b"\x1f\x8b"
_PARQUET = (".parquet", ".pq")
_RECORDS = (".jsonl", ".ndjson", ".json", *_PARQUET)
_ARRAY = re.compile(r"\s*\[")


def holds_records(path: StrPath) -> bool:
    """Going by its name."""
    return Path(path).name.lower().removesuffix(".gz").endswith(_RECORDS)


def read_file(path: StrPath) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            return decode(file, str(path))
    except OSError as error:
        raise InputError(f"cannot read the text {path}: {error.strerror}") from error


def decode(file: BinaryIO, name: str, limit: int = MOST_BYTES) -> str:
    """UTF-8, with or without a BOM and with any line ends."""
    raw = file.read(limit + 1)
    try:
        if raw.startswith(_GZIP) and len(raw) <= limit:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
        if len(raw) > limit:
            raise _too_large(name, limit)
        content = io.TextIOWrapper(io.BytesIO(raw), encoding="utf-8-sig").read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error
    if "\0" in content:
        raise InputError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return content


def _too_large(name: StrPath, limit: int) -> InputError:
    return InputError(f"{name} is over the limit of {limit >> 20} MB of text. Use a part of it.")


def read_records(path: StrPath, columns: Container[str] | None = None) -> Records:
    """Of Parquet, only the `columns` with these names in lower case are read, or else all."""
    if Path(path).name.lower().endswith(_PARQUET):
        return _parquet_records(path, columns)
    return json_records(read_file(path), str(path))


def json_records(content: str, name: str) -> Records:
    """From JSON Lines, one JSON array, or one object over several lines."""
    whole = _parsed(content, name) if _ARRAY.match(content) else None
    if whole is None and content.lstrip().startswith("{\n"):
        with suppress(InputError):
            whole = [_parsed(content, name)]
    if whole is not None:
        yield from ((f"{name}, record {n}", record) for n, record in enumerate(whole, 1))
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            place = f"{name}, line {number}"
            # Files that were joined with `cat` keep their BOMs.
            yield place, _parsed(line.lstrip("\ufeff"), place)


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise InputError(f"{place} is not valid JSON: it is nested too deeply") from error
    except json.JSONDecodeError as error:
        place += f", line {error.lineno}" if "\n" in text else ""
        near = text[max(error.pos - 12, 0) : error.pos + 20]
        raise InputError(f"{place} is not valid JSON: {error.msg}, near {near!r}") from error
    except ValueError as error:
        raise InputError(f"{place} is not valid JSON: {first_line(error)}") from error


def _parquet_records(path: StrPath, columns: Container[str] | None) -> Records:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise InputError(f"{path} needs an extra: pip install 'nvfp4kit[parquet]'") from None
    try:
        # Given a name and not an open file, pyarrow would take s3://... for a server's.
        with Path(path).expanduser().open("rb") as opened:
            file = pyarrow.parquet.ParquetFile(opened)
            names = file.schema_arrow.names
            # With no wanted column the first is read, so that its records are refused by name.
            names = [x for x in names if columns is None or x.strip().lower() in columns] or names[
                :1
            ]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = (group.column(at) for group in groups for at in range(group.num_columns))
            read = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in names]
            if sum(x.total_uncompressed_size + 4 * x.num_values for x in read) > MOST_BYTES:
                raise _too_large(path, MOST_BYTES)
            # A dictionary can repeat its longest value in every row, so a batch must stay small.
            longest = max((chunk.total_uncompressed_size for chunk in read), default=1)
            room, number = MOST_BYTES, 0
            for batch in file.iter_batches(
                min(4 * MOST_BYTES // max(longest, 1), 4096), columns=names
            ):
                if (room := room - batch.nbytes) < 0:
                    raise _too_large(path, MOST_BYTES)
                for record in batch.to_pylist():
                    yield f"{path}, row {(number := number + 1)}", record
    except InputError:
        raise
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {path} as Parquet: {reason}") from error
