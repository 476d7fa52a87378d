"""Records drawn field by field from what the model knows, so that none is a user's row."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from model_store.features.schema import Schema
from training.data.vocabulary import values_of

_PROBES = 32
_UNSEEN = "a value that no log has"
# Anyone may read the example, so it names a real value only where few exist: never a user's id.
_PUBLIC_VALUES = 32


def _draw_category(known: pa.ChunkedArray, random: np.random.Generator) -> str:
    if not len(known) or random.random() < 0.1:
        return f"{_UNSEEN} {random.integers(1000)}"
    return str(known[int(len(known) ** random.random()) - 1].as_py())


def draw_probes(schema: Schema, vocabulary: pa.Table) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    records: list[dict[str, Any]] = [{} for _ in range(_PROBES)]
    for field, place in zip(schema.fields, schema.places, strict=True):
        draw_category = partial(_draw_category, values_of(vocabulary, place.vocabulary), random)
        for record in records:
            record[field.name] = (
                None if random.random() < 0.05 else field.draw(random, draw_category)
            )
    return records


def add_examples(schema: Schema, vocabulary: pa.Table) -> None:
    for field, place in zip(schema.fields, schema.places, strict=True):
        known = values_of(vocabulary, place.vocabulary)
        is_public = 0 < len(known) <= _PUBLIC_VALUES
        field.example = field.make_example(known[0].as_py() if is_public else "example")
