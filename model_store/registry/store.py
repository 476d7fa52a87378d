"""The store: a folder of versions, and the one file that says which of them serve."""

import json
import os
import re
import secrets
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from model_store.bundle.reader import Bundle
from model_store.common.errors import BadBundle, Conflict, NotFound, NotReady, quoted
from model_store.common.files import locked, read_model, replacing, sync, write_model
from model_store.registry.paths import StorePaths, created
from model_store.registry.state import Serving, State

_VERSION = re.compile(r"v[1-9][0-9]{0,8}")


class Store:
    """As one endpoint sees it."""

    def __init__(self, root: Path, endpoint_folder: str | None = None) -> None:
        self.paths = StorePaths(root, endpoint_folder)
        self.root = self.paths.root
        self.endpoint = self.paths.endpoint  # None for the default one

    @property
    def default(self) -> "Store":
        """Its locks and its workers' heartbeats also stand for what all endpoints share."""
        return Store(self.paths.shared) if self.endpoint else self

    def named_endpoints(self) -> list["Store"]:
        folders = sorted(path.name for path in self.paths.endpoints.glob("[!.]*"))
        stores = (Store(self.paths.shared, folder) for folder in folders)
        return [store for store in stores if os.path.exists(store.paths.marker)]  # noqa: PTH110

    def every_endpoint(self) -> list["Store"]:
        return [self.default, *self.named_endpoints()]

    def qualified(self, version: str) -> str:
        """For a message that may concern any endpoint."""
        return f"{self.endpoint}/{version}" if self.endpoint else version

    def lock(self, name: str, *, shared: bool = False) -> AbstractContextManager[None]:
        """Holding a version's name, shared, keeps retention from removing that version."""
        created(self.paths.locks)
        return locked(self.paths.lock(name), shared=shared)

    @property
    def is_read_only(self) -> bool:
        return self.root.exists() and not os.access(self.root, os.W_OK)

    def versions(self) -> list[str]:
        """Oldest first."""
        names = (path.name for path in self.paths.versions.glob("v*"))
        return sorted(filter(_VERSION.fullmatch, names), key=lambda name: int(name[1:]))

    def bundle(self, version: str | None = None) -> Bundle:
        """A version's bundle; by default the active one's."""
        version = version or self.state().serving.active
        if not version:
            step = "activate one" if self.versions() else "run `ctrserve train`"
            holder = f"endpoint {self.endpoint!r}" if self.endpoint else f"store {self.root}"
            raise NotReady(f"The {holder} has no active version; {step}.")
        path = self.paths.version(version)
        if not _VERSION.fullmatch(version) or not path.is_dir():
            latest = ", ".join(self.versions()[-10:]) or "none"
            raise NotFound(f"There is no version {quoted(version)}. Latest versions: {latest}.")
        return Bundle(path)

    def bundles(self) -> Iterator[Bundle]:
        """The versions that can be read, oldest first."""
        for version in self.versions():
            with suppress(BadBundle, NotFound):
                yield self.bundle(version)

    def state(self) -> State:
        """From its copy, if the file has been damaged or deleted."""
        damaged = []
        for path in (self.paths.state, self.paths.state_copy):
            try:
                if state := read_model(path, State):
                    return state
            except ValidationError:
                damaged.append(str(path))
        if damaged:
            raise Conflict(
                f"The store's state is damaged. Stop the service, delete {' and '.join(damaged)}, "
                "and activate a version."
            )
        # The first version is active from the moment of its rename, so no crash comes between.
        return State(serving=Serving(active=next(iter(self.versions()), None)))

    def rollback_target(self, state: State) -> str | None:
        others = set(self.versions()) - {state.serving.active}
        return next((version for version in reversed(state.history) if version in others), None)

    def write_state(self, state: State) -> None:
        """The caller holds the `rollout` lock."""
        write_model(self.paths.state, state)
        with suppress(OSError):  # The change has happened.
            write_model(self.paths.state_copy, state)

    @contextmanager
    def workspace(self, name: str | None = None) -> Iterator[Path]:
        """A scratch folder on the store's file system.

        A named one survives an interruption, so that the same work can resume in it.
        """
        created(self.paths.work)
        path = self.paths.workspace(name or uuid.uuid4().hex)
        with locked(self.paths.workspace_lock(path.name)):
            path.mkdir(mode=0o700, exist_ok=True)
            keep = False
            try:
                yield path
            except KeyboardInterrupt:
                keep = bool(name)
                raise
            finally:
                if not keep:
                    shutil.rmtree(path, ignore_errors=True)

    def publish(self, staged: Path, history: Path | None = None, *, held: bool = False) -> str:
        """Move a finished bundle and its history into place, under the next version name.

        A store's first version is active at once, unless it is `held`.
        """
        for path in staged.iterdir():  # Workers map these files, so a write would change scores.
            path.chmod(path.stat().st_mode & 0o444)
        for folder in filter(None, (staged, history)):
            for path in [*folder.iterdir(), folder]:
                sync(path)
        if held:
            with self.lock("rollout"):
                self.write_state(self.state())
        with self.lock("publish"):
            if history:
                kept = self.paths.history(Bundle(staged).id)
                created(self.paths.histories)
                if not kept.exists():  # The same model may have been published before.
                    history.rename(kept)
                    sync(self.paths.histories)
            # Retention spares the newest version, so a name is never used twice.
            version = f"v{max((int(name[1:]) for name in self.versions()), default=0) + 1}"
            created(self.paths.versions)
            staged.rename(self.paths.version(version))
            sync(self.paths.versions)
        self.audit("publish", version=version)
        return version

    def audit(self, action: str, **details: Any) -> None:
        """Record an action that has happened; a full disk must not turn it into a failure."""
        entry = {"time": datetime.now(UTC).isoformat(), "action": action, **details}
        with suppress(OSError), self.lock("audit"), self.paths.audit.open("a") as log:
            log.write(json.dumps(entry) + "\n")

    def audit_entries(self, limit: int) -> list[dict[str, Any]]:
        """Newest first."""
        entries = []
        with suppress(FileNotFoundError):
            for line in reversed(self.paths.audit.read_bytes().splitlines()[-limit:]):
                with suppress(ValueError):  # A line that a full disk cut short.
                    entries.append(json.loads(line))
        return entries

    def secret(self, path: Path) -> str:
        """A generated secret, kept in a file that only its owner can read."""
        if not path.exists():
            with self.lock("secrets"):
                if not path.exists():
                    with replacing(path, mode=0o600) as file:
                        file.write(secrets.token_urlsafe(32).encode())
        return path.read_text().strip()
