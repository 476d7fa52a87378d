"""One log file, opened through its compression."""

import io
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

# By content, since an upload has no file name.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
MAX_LINE_BYTES = 4 << 20


@dataclass
class Source:
    path: Path
    encoding: str

    def open_bytes(self) -> pa.NativeFile:
        with self.path.open("rb") as file:
            compression = _COMPRESSIONS.get(file.read(2))
        return pa.input_stream(str(self.path), compression=compression, buffer_size=1 << 16)

    def open_text(self) -> io.TextIOWrapper:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return io.TextIOWrapper(self.open_bytes(), encoding, newline="")
