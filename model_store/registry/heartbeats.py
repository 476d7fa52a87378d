"""What each serving worker reports to the store, and who counts as alive."""

import time
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from model_store.common.files import is_locked, read_model, write_model
from model_store.features.schema import Strict
from model_store.registry.store import Serving, Store

INTERVAL_SECONDS = 1.0
FRESH_SECONDS = 10.0


class Heartbeat(Strict):
    worker: str
    device: str
    precision: str | None
    time: float
    serving: Serving
    revision: int
    loaded: list[str]
    # The proposal that `loaded` and `refused` answer.
    proposal: str | None = None
    refused: dict[str, str] = {}
    statistics: dict[str, Any] = {}


def presence_lock(store: Store, worker: str) -> Path:
    """Held while the worker lives, so that nobody waits out a killed worker's last heartbeat."""
    return store.folder("workers") / f"{worker}.lock"


def write_heartbeat(store: Store, heartbeat: Heartbeat) -> None:
    write_model(store.folder("workers") / f"{heartbeat.worker}.json", heartbeat, durable=False)


def live_workers(store: Store) -> list[Heartbeat]:
    workers = []
    for path in sorted(store.root.glob("workers/*.json")):
        try:
            heartbeat = read_model(path, Heartbeat)
        except ValidationError:  # Left empty by a power cut.
            continue
        fresh = heartbeat and time.time() - heartbeat.time < FRESH_SECONDS
        if heartbeat and fresh and is_locked(path.with_suffix(".lock")):
            workers.append(heartbeat)
    return workers
