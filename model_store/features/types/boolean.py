"""True or false: a number with the two knots 0 and 1."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from model_store.features.cells.values import AS_BOOLEAN, MISSING, Cells
from model_store.features.types.base import Column, Guess
from model_store.features.types.number import KnottedField

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample


class BooleanField(KnottedField):
    rule = AS_BOOLEAN
    is_exact = False
    tensor_datatype = "BOOL"

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        """Lone letters and digits may be codes, so only the full words decide."""
        readable = (sample.read(AS_BOOLEAN).status <= MISSING).all()
        has_words = sample.matching("(?i)^(true|false|yes|no)$").any()
        if readable and has_words and not sample.matching("(?i)^none$").any():
            return Guess(Column(type="boolean"), "true or false")
        return None

    def fit(self, cells: Cells, knots: int, is_event_time: bool) -> None:
        self.knots = [0.0, 1.0]

    def draw(self, random: np.random.Generator, draw_category: Callable[[], str]) -> Any:
        return bool(random.integers(2))

    def make_example(self, category: str) -> Any:
        return True
