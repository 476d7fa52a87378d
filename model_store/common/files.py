"""Writes that a crash cannot leave half done, and locks that a dead process cannot keep."""

import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pydantic import BaseModel


def sync(path: Path) -> None:
    """Put a file, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has succeeded."""
    aside = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(aside, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        if durable:
            sync(aside)
        aside.replace(path)
        if durable:
            sync(path.parent)
    finally:
        aside.unlink(missing_ok=True)


def append(path: Path, data: bytes | memoryview) -> None:
    """Add all of the data to a file that has one writer, or none of it, and put it on the disk."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            if file.write(data) != len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
    if not size:
        sync(path.parent)


def write_model(path: Path, value: BaseModel, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(value.model_dump_json(indent=1).encode())


def read_model[Data: BaseModel](path: Path, kind: type[Data]) -> Data | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Wait for a lock, across threads, processes and the hosts that share the file system."""
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


@contextmanager
def locked_if_free(path: Path) -> Iterator[bool]:
    """Says whether it has the lock."""
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_free = False
        else:
            is_free = True
        yield is_free


def is_locked(path: Path) -> bool:
    """Whether anyone holds the lock, shared or not. Another asker may count, for an instant."""
    try:
        with path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def size_of(path: Path) -> int:
    """0 for a file that has just been removed."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
