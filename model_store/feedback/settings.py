"""The settings of the feedback loop, which a store's replicas must share."""

from pydantic import Field, PositiveFloat

from model_store.common.data_models import Strict


class LoopSettings(Strict):
    log_impressions: bool = Field(False, description="Store each request's features and scores")
    attribution_seconds: PositiveFloat = Field(1800, description="How long a click may take")
    log_max_days: PositiveFloat = Field(30, description="Age at which logged rows are removed")
    log_max_mb: PositiveFloat = Field(10_000, description="Size of all logged rows")
    monitor_seconds: PositiveFloat = Field(3600, description="Span of live accuracy and drift")
