"""What a training run starts from."""

from dataclasses import dataclass
from pathlib import Path

from model_store.bundle.reader import Bundle
from model_store.recipe import Recipe


@dataclass
class Inputs:
    train: list[Path]
    recipe: Recipe
    valid: list[Path] | None = None
    test: list[Path] | None = None
    # The version that a gate will compare with.
    baseline: Bundle | None = None
    keep_schema: bool = False
    warm_start: bool = False
