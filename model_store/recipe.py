"""Training settings, from a TOML file, the command line or a retrain request."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from model_store.bundle.reader import Bundle
from model_store.common.data_models import Strict
from model_store.common.errors import UserError, describe_invalid
from model_store.common.names import fold_name
from model_store.features.cells.dressed_numbers import DecimalMark
from model_store.features.outcomes import MAX_OUTCOMES
from model_store.features.schema import check_options
from model_store.features.types.base import Column

# training/models/backbones.py has the class for each name.
ModelName = Literal[
    "edcn",
    "dcap",
    "autofm",
    "autodeepfm",
    "fnn",
    "snn",
    "lr",
    "fm",
    "deepfm",
    "dcn",
    "dcnv2",
    "xdeepfm",
    "autoint",
    "ipnn",
]
Refine = Literal["frnet", "frnet-vec", "none"]


def _spelt_out(column: Any) -> Any:
    """A bare type is short for a table with only that key."""
    return {"type": column} if isinstance(column, str) and column != "ignore" else column


ColumnSetting = Annotated[
    Annotated[Column, AfterValidator(check_options)] | Literal["ignore"],
    BeforeValidator(_spelt_out),
]


class FitSettings(Strict):
    """How the weights are fitted. What is left unset is scaled to the log or chosen on it."""

    adapt: bool = True
    batch_size: Annotated[int, Field(ge=2)] | None = None
    epochs: Annotated[float, Field(gt=0, le=10_000)] = 100
    patience: PositiveInt = 2
    tolerance: NonNegativeFloat = 1e-4
    monitor: Literal["logloss", "auc"] = "logloss"
    learning_rate: PositiveFloat | None = None
    rate_cut: Annotated[float, Field(gt=0, le=1)] = 1.0
    embedding_penalty: NonNegativeFloat | None = None
    network_penalty: NonNegativeFloat | None = None
    forgetting: NonNegativeFloat | None = None
    embedding_std: PositiveFloat = 0.01
    averaging: NonNegativeFloat = 2.0
    lazy: bool | None = None
    bfloat16: bool | None = None


class GateSettings(Strict):
    """What a retrained version must show before it goes live."""

    margin: NonNegativeFloat = 0.01
    calibration: PositiveFloat = 0.1
    min_clicks: PositiveInt = 50


class Recipe(Strict):
    label: str | None = None
    impressions: str | None = None
    also: list[str] = Field([], max_length=MAX_OUTCOMES, fail_fast=True)
    windows: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = {}
    columns: dict[str, ColumnSetting] = {}
    keep: list[str] = Field([], fail_fast=True)
    optional: list[str] = Field([], fail_fast=True)
    training_only: dict[str, str | int | float] = {}
    time: str | Literal[False] | None = None
    group: str | None = None
    encoding: str = "utf-8"
    header: list[str] = Field([], fail_fast=True)
    decimal: DecimalMark | None = None
    quotes: bool = True
    shown: str | None = None
    clicked: str | None = None
    weight: str | None = None
    negative_rate: Annotated[float, Field(gt=0, le=1)] = 1.0

    tables: list[str] = Field([], max_length=16, fail_fast=True)
    table_times: dict[str, str | Literal[False]] = {}
    live: bool | Annotated[list[str], Field(max_length=256, fail_fast=True)] = False
    live_delay: Annotated[float, Field(ge=1, le=30 * 86_400)] = 300
    user: str | None = None

    min_count: PositiveInt = 2
    max_values: PositiveInt = 10_000_000
    knots: Annotated[int, Field(ge=2, le=256)] = 16
    retire_after: PositiveInt = 30
    reserve: bool = True
    replay_rows: NonNegativeInt = 300_000

    model: ModelName | Literal["auto"] | None = None
    budget: PositiveFloat = 300
    refine: Refine | None = None
    width: Annotated[int, Field(ge=1, le=1024)] | None = None
    first_order: bool | None = None
    network: dict[str, Any] = {}
    frnet: dict[str, Any] = {}
    fit: FitSettings = FitSettings()
    gate: GateSettings = GateSettings()
    precision: Literal["float32", "int8"] = "float32"
    interactions_from: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """These settings with `changes` laid over them; tables are merged key by key."""
        merged = self.model_dump()
        for key, value in changes.items():
            both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if both_tables else value
        try:
            return self.model_validate(merged)
        except ValidationError as error:
            raise UserError(f"Bad settings: {describe_invalid(error)}.") from None

    def column(self, name: str) -> Column | Literal["ignore"] | None:
        """What `columns` says of it, in any letter case."""
        found = (how for key, how in self.columns.items() if fold_name(key) == fold_name(name))
        return next(found, None)

    def window_of(self, outcome: str) -> float | None:
        found = (each for key, each in self.windows.items() if fold_name(key) == fold_name(outcome))
        return next(found, None)

    def inheritable(self) -> Self:
        """The settings without those that describe one data set."""
        return self.updated(
            {"weight": None, "negative_rate": 1.0, "encoding": "utf-8", "decimal": None}
        )


def read_settings(path: Path) -> dict[str, Any]:
    """Only those that the file names."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        Recipe().updated(settings)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, UserError) as error:
        raise UserError(f"{path}: {error}") from None
    return settings


def read_recipe(path: Path) -> Recipe:
    return Recipe().updated(read_settings(path))


def recipe_of(bundle: Bundle) -> Recipe:
    """A version's settings, without any that only a later release knows."""
    try:
        return Recipe.model_validate(bundle.manifest.recipe, extra="ignore")
    except ValidationError as error:
        raise UserError(
            f"{bundle.version} has settings that need a later ctrserve: {describe_invalid(error)}."
        ) from None


def unknown_settings(bundle: Bundle) -> str:
    """Those that `recipe_of` leaves out."""
    try:
        Recipe.model_validate(bundle.manifest.recipe)
    except ValidationError as error:
        return describe_invalid(error)
    return ""
