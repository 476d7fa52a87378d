"""One log file, opened through its compression, within the limits on its size."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

import pyarrow as pa

from model_store.common.errors import UserError
from model_store.features.requests.limits import MAX_KEYS
from model_store.features.schema import MAX_FIELDS
from training.readers.reading import Reading

# By content, since an upload has no file name.
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
}
MAX_LINE_BYTES = 4 << 20
MAX_COLUMNS = 4096
# Any file may unpack to this much. Past it, the limit is in proportion to its size.
_FREE_BYTES = 64 << 20
_MOST_UNPACKED = 200


@dataclass
class Source:
    path: Path
    encoding: str
    reading: Reading

    def open_bytes(self) -> pa.NativeFile:
        with self.path.open("rb") as file:
            start = file.read(4)
        compression = next(
            (n for magic, n in _COMPRESSIONS.items() if start.startswith(magic)), None
        )
        return pa.input_stream(str(self.path), compression=compression, buffer_size=1 << 16)

    def open_text(self) -> io.TextIOWrapper:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return io.TextIOWrapper(self.open_bytes(), encoding, newline="")

    def lines(self, longest: int) -> Iterator[str]:
        size = 0
        with self.open_text() as text:
            for number, line in enumerate(iter(partial(text.readline, longest), ""), 1):
                if len(line) == longest:
                    raise UserError(
                        f"{self.path}, line {number} passes the limit of {longest >> 20} MB."
                    )
                size += len(line)
                if size > self.most_bytes:
                    self.refuse_size()
                yield line

    @cached_property
    def most_bytes(self) -> int:
        return _FREE_BYTES + _MOST_UNPACKED * self.path.stat().st_size

    def refuse_size(self, times: int = 1) -> NoReturn:
        raise UserError(
            f"{self.path} expands past the limit of {times * self.most_bytes >> 20:,} MB for a "
            "file of its size. If it is a real log, save it as plain CSV or JSON Lines."
        )

    def check_columns(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise UserError(f"{self.path} has more than the limit of {MAX_COLUMNS:,} columns.")

    def known_names(self, names: list[str]) -> list[str]:
        """The columns' names as the log spells them, unless they are too many to train on."""
        names = self.reading.spelt_as_before(names)
        used = sum(self.reading.column(name) != "ignore" for name in names)
        if used > MAX_KEYS and not self.reading.schema:
            raise UserError(
                f'{self.path} has {used:,} columns that are not set to "ignore"; the limit is '
                f"{MAX_KEYS:,}, of which a model takes {MAX_FIELDS:,}."
            )
        return names
