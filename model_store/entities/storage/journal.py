"""Files that any process appends to, and every process follows."""

import os
import struct
from pathlib import Path

import xxhash

from model_store.common.files import sync

# No text holds these bytes, so no user's value can pass for the start of an entry.
_MARK = b"\xfe\xfdctrs\xfd\xfe"
_HEAD = struct.Struct("<8sQQ")  # The mark, the entry's length and its checksum


def append_entry(path: Path, entry: bytes) -> None:
    """The caller holds a lock. What a killed writer left stays, and readers step over it."""
    with path.open("ab") as file:
        is_new = not file.tell()
        file.write(_HEAD.pack(_MARK, len(entry), xxhash.xxh3_64_intdigest(entry)) + entry)
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        sync(path.parent)


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[bytes]:
        """The whole entries that have come since the last call."""
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._offset)
                content = file.read()
        except FileNotFoundError:
            return []
        entries = []
        position = done = 0
        while 0 <= (start := content.find(_MARK, position)) <= len(content) - _HEAD.size:
            _, length, checksum = _HEAD.unpack_from(content, start)
            entry = content[start + _HEAD.size : start + _HEAD.size + length]
            if len(entry) == length and xxhash.xxh3_64_intdigest(entry) == checksum:
                entries.append(entry)
                position = done = start + _HEAD.size + length
            else:
                position = start + 1
        self._offset += done
        return entries
