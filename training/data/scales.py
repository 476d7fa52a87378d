"""The knots of numbers and the scales of vectors, from training rows."""

import numpy as np
import pyarrow as pa

from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.items import split_items
from model_store.features.cells.values import AS_NUMBER
from model_store.features.encoder import ValueReader
from model_store.features.schema import Field

SAMPLE_ROWS = 200_000


def _knots(values: np.ndarray, count: int) -> list[float]:
    """Quantiles. A very common value counts as one bin, leaving knots for the rest."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) <= 1:
        return [float(value) for value in distinct] or [0.0]
    mass = np.cumsum(np.minimum(counts, max(counts.sum() // count, 1)))
    places = np.searchsorted(mass, np.linspace(0, mass[-1], count))
    return [float(value) for value in distinct[np.unique(places)]]


def fit_scale(field: Field, column: pa.Array, knots: int, is_event_time: bool) -> None:
    cells = cells_of([column])
    if field.type == "boolean":
        field.knots = [0.0, 1.0]
    elif field.type in ("number", "time"):
        numbers = ValueReader([field]).read(cells)[1]
        # Requests come after every logged event, so only its hour and weekday carry over.
        field.knots = [0.0] if is_event_time else _knots(numbers, knots)
    elif field.type == "vector":
        numbers = split_items(cells, field)[0].read(AS_NUMBER)[1]
        numbers = numbers[(np.abs(numbers) < 1e150).all(axis=1)]
        numbers = numbers if len(numbers) else np.zeros((1, field.slots))
        field.means = numbers.mean(axis=0).tolist()
        field.deviations = np.where(numbers.std(axis=0) > 0, numbers.std(axis=0), 1).tolist()
