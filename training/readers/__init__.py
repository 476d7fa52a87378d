"""Log files of any supported format, as batches of text columns."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from model_store.common.errors import UserError
from training.readers.batch import Batch
from training.readers.delimited import read_delimited
from training.readers.parquet import read_parquet
from training.readers.records import SPARSE_LINE, read_json_lines, read_sparse
from training.readers.source import Source

_HEAD_CHARACTERS = 1 << 18


def _read_file(source: Source) -> Iterator[Batch]:
    with source.open_bytes() as stream:
        start = stream.read(4)
    if start == b"PAR1":
        return read_parquet(source)
    if start == b"PK\x03\x04":
        raise UserError(f"{source.path} is a zip archive or a workbook; save it as CSV.")
    with source.open_text() as text:
        head = text.read(_HEAD_CHARACTERS)
    if "\0" in head:
        raise UnicodeError("it holds zero bytes")
    lines = [line for line in head.splitlines() if line.strip()]
    if not lines:
        return iter(())
    if lines[0].lstrip().startswith("{") or lines[0].replace(" ", "").startswith("[{"):
        return read_json_lines(source)
    if lines[0].strip() == "[":
        raise UserError(f"{source.path} is a JSON array; save one record a line (JSON Lines).")
    if SPARSE_LINE.fullmatch(lines[0]):
        return read_sparse(source, lines[:-1] or lines)
    return read_delimited(source, head)


def read_batches(paths: Iterable[Path], encoding: str = "utf-8") -> Iterator[Batch]:
    try:
        encoding = codecs.lookup(encoding).name
        "".encode(encoding)
    except LookupError:
        raise UserError(f"There is no text encoding named {encoding!r}.") from None
    paths = list(paths)
    empty = True
    for path in paths:
        try:
            for batch in filter(len, _read_file(Source(path, encoding))):
                empty = False
                yield batch
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {encoding} text ({error}). Name its encoding, as in "
                "--encoding utf-16 or --encoding windows-1252."
            ) from None
        except (OSError, pa.ArrowException, csv.Error) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
    if empty:
        raise UserError(f"There are no rows in {', '.join(map(str, paths))}.")
