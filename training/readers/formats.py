"""Which format a file has, by its content."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NoReturn

from model_store.common.errors import UserError
from training.readers.batch import Batch
from training.readers.delimited.rows import read_delimited
from training.readers.parquet import read_parquet
from training.readers.records import read_json_document, read_json_lines
from training.readers.source import Source
from training.readers.sparse import SPARSE_LINE, read_sparse

_HEAD_CHARACTERS = 1 << 18
_HEAD_BYTES = 512
_MOST_TITLES = 10
_JSON_LINE = re.compile(r'\{\s*["}]')
# What a file begins with, as a regular expression
_UNREAD_BINARY = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"ARROW1|FEA1|\xff\xff\xff\xff": "in Arrow's IPC format (Feather)",
    rb"ORC[\x00-\x08\x0a-\x1f]": "in the ORC format",
    rb"Obj\x01": "in the Avro format",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"\xff\x06\x00\x00sNaPpY": "compressed with Snappy",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar *\x00": "an archive",
    rb"SQLite format 3": "an SQLite database",
    rb"SEQ[\x04-\x06]": "a Hadoop sequence file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "in the HDF5 format",
    rb".{3}\x00{5}.{4}\n": "in the TFRecord format",
}
_UNREAD_TEXT = {
    r"([+-]?[\d.]+ +){1,3}('?\S*)?\|\S* .*|\|\w* .*": "in Vowpal Wabbit's text format",
    r"(?i)<(\?xml|!doctype|html).*": "XML or HTML",
    r"(?i)@relation .*": "in the ARFF format",
}


def _refuse_format(source: Source, name: str) -> NoReturn:
    raise UserError(
        f"{source.path} is {name}, which is not supported; save it as CSV, JSON Lines or Parquet."
    )


def _is_json(line: str) -> bool:
    """Unlike a CSV row that begins with a Postgres array."""
    return bool(re.fullmatch(r'\{\s*"[^"]*"\s*:.*\}', line))


def _read_text(source: Source) -> Iterator[Batch]:
    with source.open_text() as text:
        head = text.read(_HEAD_CHARACTERS)
    if "\0" in head:
        raise UnicodeError("it holds zero bytes")
    lines = [line.strip() for line in head.splitlines() if line.strip()]
    if not lines:
        return read_json_lines(source)  # It passes over any blank lines.
    if re.match(r"\s*(\[\s*[{\]]|\{\s*\n)", head):
        return read_json_document(source)
    titles = len(list(takewhile(lambda line: not _JSON_LINE.match(line), lines[:_MOST_TITLES])))
    rest = lines[titles:]
    if not titles or (titles < _MOST_TITLES and rest and all(map(_is_json, rest[:2]))):
        source.reading.count("Lines skipped as a title", titles)
        return read_json_lines(source, titles)
    uncommented = [line for line in lines[:-1] or lines if not line.startswith("#")]
    if uncommented and SPARSE_LINE.fullmatch(uncommented[0]):
        return read_sparse(source, uncommented)
    for pattern, name in _UNREAD_TEXT.items():
        if re.fullmatch(pattern, lines[0][:_HEAD_BYTES]):
            _refuse_format(source, name)
    return read_delimited(source, head)


def read_file(source: Source) -> Iterator[Batch]:
    with source.open_bytes() as stream:
        start = stream.read(_HEAD_BYTES)
    if start.startswith(b"PAR1"):
        return read_parquet(source)
    for pattern, name in _UNREAD_BINARY.items():
        if re.match(pattern, start, re.DOTALL):
            _refuse_format(source, name)
    return _read_text(source)
