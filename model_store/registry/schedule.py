"""Retraining on joined feedback at intervals."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from model_store.common.data_models import Strict
from model_store.registry.damage import aside_if_damaged
from model_store.registry.paths import StorePaths

LastSeconds = Annotated[
    float | None, Field(gt=0, le=1e9, description="Use only feedback this recent")
]


class Schedule(Strict):
    """Retraining on joined feedback."""

    every_seconds: float = Field(ge=1, le=1e9)
    min_new_rows: int = Field(1000, ge=1)
    last_seconds: LastSeconds = None
    settings: dict[str, Any] = Field({}, description="Whatever a retrain takes, bar its source")

    @property
    def request(self) -> dict[str, Any]:
        return {"last_seconds": self.last_seconds} | self.settings | {"feedback": True}


def read_schedule(paths: StorePaths) -> Schedule | None:
    with aside_if_damaged(paths, paths.schedule), suppress(FileNotFoundError):
        return Schedule.model_validate_json(paths.schedule.read_bytes(), extra="ignore")
    return None
