"""Records drawn field by field from what the model knows, so that none is a user's row."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from model_store.features.schema import Field, Schema
from training.data.vocabulary import values_of

_PROBES = 32
_UNSEEN = "a value that no log has"
_SOME_TIME = 1_700_000_000
# Anyone may read the example, so it names a real value only where few exist: never a user's id.
_PUBLIC_VALUES = 32


def _draw(field: Field, known: pa.ChunkedArray, random: np.random.Generator) -> Any:
    def value() -> str:
        if not len(known) or random.random() < 0.1:
            return f"{_UNSEEN} {random.integers(1000)}"
        return str(known[int(len(known) ** random.random()) - 1].as_py())

    if field.type == "boolean":
        return bool(random.integers(2))
    if field.type == "vector":
        return random.normal(field.means, field.deviations).tolist()
    if field.type == "list":
        return [value() for _ in range(random.integers(1, 4))]
    if field.knots:
        number = float(np.interp(random.random(), np.linspace(0, 1, len(field.knots)), field.knots))
        return (
            datetime.fromtimestamp(number or _SOME_TIME, UTC).isoformat()
            if field.type == "time"
            else number
        )
    return value()


def draw_probes(schema: Schema, vocabulary: pa.Table) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    records: list[dict[str, Any]] = [{} for _ in range(_PROBES)]
    for field, owner in zip(schema.fields, schema.vocabulary_owners, strict=True):
        known = values_of(vocabulary, owner)
        for record in records:
            record[field.name] = None if random.random() < 0.05 else _draw(field, known, random)
    return records


def add_examples(schema: Schema, vocabulary: pa.Table) -> None:
    for field, owner in zip(schema.fields, schema.vocabulary_owners, strict=True):
        known = values_of(vocabulary, owner)
        value = known[0].as_py() if 0 < len(known) <= _PUBLIC_VALUES else "example"
        field.example = {
            "number": float(f"{np.median(field.knots or 0):.3g}"),
            "boolean": True,
            "time": "2025-01-31T18:30:00Z",
            "list": [value],
            "vector": [0.0] * field.slots,
        }.get(field.type, value)
