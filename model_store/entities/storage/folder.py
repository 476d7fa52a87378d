"""A folder whose manifest names its sorted files and its journals.

A change is appended to the last journal. Now and then the journals are sealed and folded into new
sorted files. Nothing is ever changed in place, so readers take no lock.
"""

import os
import secrets
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import Field

from model_store.common.data_models import Stored
from model_store.common.files import is_locked, locked, sync, write_model
from model_store.entities.storage.journal import Tail, append_entry

_MANIFEST, _WRITE_LOCK, _BUILD_LOCK = "manifest.json", "write.lock", "building.lock"
# Workers on other hosts may read a file for this long after it has been replaced.
GRACE_SECONDS = 10.0


def new_name() -> str:
    return f"part-{secrets.token_hex(8)}"


class Contents(Stored):
    parts: list[str] = []  # Folders of sorted files
    journals: list[str] = Field(default_factory=lambda: [new_name()])


class Followed[Manifest: Contents](ABC):
    manifest_type: type[Manifest]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: Manifest | None = None
        # Why some or all of it cannot be read
        self.damage: str | None = None
        self._manifest_text = b""
        self._tails: dict[str, Tail] = {}
        self._following = threading.RLock()
        self._clear()

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _open_parts(self, manifest: Manifest) -> None:
        """Also drops what came from journals that the manifest no longer names."""

    @abstractmethod
    def _take(self, journal: str, entries: list[bytes]) -> None: ...

    @abstractmethod
    def _show(self, manifest: Manifest) -> None:
        """Give readers all that has changed, at once."""

    def refresh(self) -> None:
        with self._following:
            changed = self._follow_manifest()
            for name, tail in self._tails.items():
                if entries := tail.read():
                    self._take(name, entries)
                    changed = True
            if changed and self.manifest:
                self._show(self.manifest)

    def _follow_manifest(self) -> bool:
        try:
            text = (self.folder / _MANIFEST).read_bytes()
        except FileNotFoundError:
            if self.manifest:  # It has been removed.
                self.manifest = self.damage = None
                self._manifest_text = b""
                self._tails = {}
                self._clear()
            return False
        if text == self._manifest_text and not self.damage:
            return False
        self.damage = None
        try:
            self.manifest = manifest = self.manifest_type.model_validate_json(text)
        except ValueError:
            self.damage = f"{self.folder / _MANIFEST} is damaged"
            return False
        self._manifest_text = text
        self._open_parts(manifest)
        self._tails = {
            name: self._tails.get(name) or Tail(self.folder / name) for name in manifest.journals
        }
        return True

    @contextmanager
    def _noting_damage(self, part: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, FileNotFoundError):
            self.damage = f"{self.folder / part} is damaged"

    def lock(self, name: str) -> Path:
        """Only the owner may read the folder, since it holds users' features."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.folder / name

    @contextmanager
    def writing(self) -> Iterator[None]:
        """As the only writer, and with every earlier change read."""
        self.refresh()  # So that there is little left to read under the lock
        with locked(self.lock(_WRITE_LOCK)):
            self.refresh()
            yield

    def append(self, entry: bytes) -> None:
        """While `writing`."""
        assert self.manifest
        append_entry(self.folder / self.manifest.journals[-1], entry)

    def sync_journal(self) -> None:
        for name in self.manifest.journals if self.manifest else ():
            with suppress(FileNotFoundError):
                sync(self.folder / name)

    def commit(self, manifest: Manifest) -> None:
        """While `writing`."""
        before = self.manifest
        for name in {*before.parts, *before.journals} if before else ():
            with suppress(FileNotFoundError):
                os.utime(self.folder / name)  # Its grace begins now.
        write_model(self.folder / _MANIFEST, manifest)
        self.refresh()

    def remove(self) -> None:
        with self.writing():
            (self.folder / _MANIFEST).unlink(missing_ok=True)
            sync(self.folder)
            for path in self.folder.glob("part-*"):
                _remove(path)

    def seal(self) -> Manifest:
        """Start a new journal, so that the others no longer change."""
        with self.writing():
            assert self.manifest
            journals = [*self.manifest.journals, new_name()]
            self.commit(self.manifest.model_copy(update={"journals": journals}))
            return self.manifest

    @contextmanager
    def building(self) -> Iterator[Path]:
        """A new part. It is swept away unless it is committed within the block."""
        part = self.lock(new_name())
        part.mkdir()
        with locked(part / _BUILD_LOCK):
            yield part

    def sweep(self, grace: float = GRACE_SECONDS) -> None:
        """Remove what has been replaced, or left by a killed process."""
        old = []
        for path in self.folder.glob("part-*"):
            with suppress(FileNotFoundError):
                is_built = path.is_dir() and is_locked(path / _BUILD_LOCK)
                if time.time() - path.stat().st_mtime >= grace and not is_built:
                    old.append(path)
        self.refresh()
        if (manifest := self.manifest) and not self.damage:
            for path in old:
                if path.name not in (*manifest.parts, *manifest.journals):
                    _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync_part(part: Path) -> None:
    for path in [*part.iterdir(), part, part.parent]:
        sync(path)
