"""Saving a fit now and then, so that the same command can resume it after an interruption."""

import time
from pathlib import Path
from typing import Any

import torch

from model_store.common.files import replacing
from training.fit import distributed

_INTERVAL_SECONDS = 10.0
# Saving may take this share of the time at most, however large the table.
_TIME_SHARE = 0.05


class Checkpoint:
    def __init__(self, path: Path | None, parts: dict[str, Any]) -> None:
        """Each of `parts` has `state_dict` and `load_state_dict`."""
        self._path = path
        self._parts = parts
        self._due = time.monotonic() + _INTERVAL_SECONDS

    def restore(self) -> dict[str, Any] | None:
        """The history that was saved with the parts, if every process has the same one."""
        saved = (
            torch.load(self._path, weights_only=True, mmap=True)
            if self._path and self._path.exists()
            else None
        )
        if len(set(distributed.all_gather(saved and saved["history"]["step"]))) > 1 or not saved:
            return None
        for name, part in self._parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])
        history: dict[str, Any] = saved["history"]
        return history

    def save_if_due(self, history: dict[str, Any]) -> None:
        started = time.monotonic()
        if self._path and distributed.all_gather(started > self._due)[0]:
            state = {name: part.state_dict() for name, part in self._parts.items()}
            with replacing(self._path) as file:
                torch.save(state | {"history": history, "random": torch.get_rng_state()}, file)
            self._due = time.monotonic() + max(
                _INTERVAL_SECONDS, (time.monotonic() - started) / _TIME_SHARE
            )
