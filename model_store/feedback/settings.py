"""The settings of the feedback loop."""

from pydantic import Field, PositiveFloat

from model_store.common.data_models import Stored, Strict
from model_store.common.files import read_model, write_model
from model_store.registry.damage import aside_if_damaged
from model_store.registry.paths import StorePaths


class LoopSettings(Strict):
    log_impressions: bool = Field(False, description="Store each request's features and scores")
    attribution_seconds: float | None = Field(
        None,
        gt=0,
        le=1e9,
        description="How long a click may take, for the whole store [default: as before, or 1800]",
    )
    log_keys: str | None = Field(
        None, description="The only unused keys to log, parted by commas, or none [default: all]"
    )
    log_max_mb: PositiveFloat = Field(10_000, description="Size of the logged requests")
    history_max_mb: PositiveFloat = Field(10_000, description="Size of the joined rows")
    log_max_days: PositiveFloat = Field(30, description="Age at which both are removed")
    monitor_seconds: PositiveFloat = Field(3600, description="Span of live accuracy and drift")


class _Window(Stored):
    attribution_seconds: float = 1800


def read_window(paths: StorePaths) -> float:
    """The attribution window, in seconds."""
    with aside_if_damaged(paths, paths.window):
        if window := read_model(paths.window, _Window):
            return window.attribution_seconds
    return _Window().attribution_seconds


def set_window(paths: StorePaths, seconds: float) -> None:
    paths.create_log()
    write_model(paths.window, _Window(attribution_seconds=seconds))
