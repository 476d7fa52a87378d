"""Creating, finding and deleting endpoints.

Each has a folder under a name that is never used again, so that a process which still writes to a
deleted endpoint cannot reach its successor.
"""

import re
import secrets
import shutil
import time
from contextlib import suppress
from typing import Any

from model_store.common.errors import Conflict, NotFound, TooLarge, UserError, quoted
from model_store.common.files import is_locked, replacing, sync
from model_store.registry.heartbeats import wait_for_workers
from model_store.registry.jobs import Jobs
from model_store.registry.paths import created
from model_store.registry.store import Store

DEFAULT_NAME = "ctr"
NAME_PATTERN = r"[a-z0-9][a-z0-9_-]{0,62}"
MAX_ENDPOINTS = 100
_LOCK = "endpoints"
_WAIT_SECONDS = 30
_LEFTOVER_SECONDS = 60


def default_name(store: Store) -> str:
    """What the service last called the default endpoint."""
    with suppress(FileNotFoundError):
        return store.paths.default_name.read_text(errors="replace") or DEFAULT_NAME
    return DEFAULT_NAME


def name_default(store: Store, name: str) -> None:
    if any(each.endpoint == name for each in store.named_endpoints()):
        raise Conflict(f"An endpoint is named {quoted(name)}, so --name must be another.")
    if name != default_name(store) and not store.is_read_only:
        created(store.root)
        with replacing(store.paths.default_name) as file:
            file.write(name.encode())


def find_endpoint(store: Store, name: str | None) -> Store | None:
    if name is None or name == default_name(store):
        return store.default
    if not re.fullmatch(NAME_PATTERN, name):
        raise UserError(
            f"{quoted(name)} cannot name an endpoint. Use up to 63 lower-case letters, digits, "
            "`-` and `_`, starting with a letter or a digit."
        )
    return next((each for each in store.named_endpoints() if each.endpoint == name), None)


def open_endpoint(store: Store, name: str | None) -> Store:
    if found := find_endpoint(store, name):
        return found
    names = [default_name(store), *(each.endpoint or "" for each in store.named_endpoints())]
    raise NotFound(f"There is no endpoint {quoted(name or '')}. The store has: {', '.join(names)}.")


def _wait_until_served(endpoint: Store, is_served: bool) -> None:
    folder = endpoint.root.name
    wait_for_workers(
        endpoint.default,
        lambda worker: worker.endpoints is None or (folder in worker.endpoints) == is_served,
        _WAIT_SECONDS,
    )


def create_endpoint(store: Store, name: str, actor: str) -> Store:
    """Unless it exists. Returns once every running worker has it."""
    find_endpoint(store, name)  # A bad name must not even create the store.
    with store.default.lock(_LOCK):
        if not (endpoint := find_endpoint(store, name)):
            if len(store.named_endpoints()) >= MAX_ENDPOINTS:
                raise TooLarge(f"A store has at most {MAX_ENDPOINTS} named endpoints.")
            folder = f"{name}.{secrets.token_hex(4)}"
            staged, endpoint = (Store(store.paths.shared, each) for each in (f".{folder}", folder))
            created(staged.root)
            staged.paths.marker.touch()
            sync(staged.root)
            staged.root.rename(endpoint.root)
            sync(store.paths.endpoints)
            store.default.audit("create endpoint", actor=actor, endpoint=name)
    if endpoint.endpoint:
        _wait_until_served(endpoint, True)
    return endpoint


def delete_endpoint(store: Store, name: str, actor: str, *, force: bool = False) -> None:
    with store.default.lock(_LOCK):
        endpoint = open_endpoint(store, name)
        if not endpoint.endpoint:
            raise Conflict(f"{quoted(name)} is the default endpoint, which always exists.")
        jobs = Jobs(endpoint)
        open_jobs = [job for job in jobs.read_all() if job.is_open]
        if (endpoint.versions() or open_jobs) and not force:
            raise Conflict(
                f"Deleting {quoted(name)} would remove its {len(endpoint.versions())} versions, "
                f"{len(open_jobs)} open jobs and its feedback for good. If that is meant, force it."
            )
        paths = endpoint.paths
        if not force and any(is_locked(paths.workspace_lock(n)) for n in paths.workspace_names()):
            raise Conflict(f"{quoted(name)} is being trained. To delete it all the same, force it.")
        for job in open_jobs:
            with suppress(UserError):
                jobs.cancel(job.job_id)
        endpoint.paths.marker.unlink()
        sync(endpoint.root)
        store.paths.endpoints.touch()  # Workers look again when this folder changes.
        store.default.audit("delete endpoint", actor=actor, endpoint=name)
    _wait_until_served(endpoint, False)
    shutil.rmtree(endpoint.root, ignore_errors=True)


def prune_deleted(store: Store, grace: float = _LEFTOVER_SECONDS) -> None:
    """What a killed deletion, or a process that was late to notice one, has left."""
    if not store.paths.endpoints.exists():
        return
    with store.default.lock(_LOCK):
        for folder in store.paths.endpoints.iterdir():
            marker = Store(store.paths.shared, folder.name).paths.marker
            with suppress(OSError):  # One that cannot be read may be alive.
                is_gone = folder.name.startswith(".") or marker not in folder.iterdir()
                if is_gone and time.time() - folder.stat().st_mtime >= grace:
                    shutil.rmtree(folder)


def describe_endpoints(store: Store) -> list[dict[str, Any]]:
    described = []
    for each in store.every_endpoint():
        entry = {"name": each.endpoint or default_name(store), "default": not each.endpoint}
        try:
            found = each.state().serving.model_dump() | {"versions": len(each.versions())}
        except (UserError, OSError) as error:
            found = {"damaged": str(error)}
        described.append(entry | found)
    return described
