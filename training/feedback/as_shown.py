"""Joined rows scored again: for further outcomes, and with the real values of training-only fields.

A reply's scores assume a fixed value for those, such as the first position, so they cannot be
compared with the clicks.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import compress, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import UserError
from model_store.common.names import fold_name
from model_store.features.cells.from_json import ABSENT, to_cells
from model_store.features.cells.values import LEFT_OUT
from model_store.features.respelling import with_plain_numbers
from model_store.feedback.joined import JOINED, has_values, merged_records
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer

_BATCH_BYTES = 4 << 20


@lru_cache(maxsize=8)
def _scorer(store: Store, version: str) -> Scorer | None:
    """None if the version has neither."""
    try:
        bundle = store.bundle(version)
        return (
            Scorer(bundle) if bundle.schema.training_only_names or bundle.schema.outcomes else None
        )
    except UserError:  # It has been removed, and with it any interest in its accuracy.
        return None


def _rescored(scorer: Scorer, table: pa.Table, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """NaN where a value is lacking."""
    schema = scorer.bundle.schema
    names = [fold_name(field.name) for field in schema.fields]
    styles = {at: field.decimal for at, field in enumerate(schema.fields) if field.decimal}
    longest = sum(pc.max(pc.binary_length(table[n])).as_py() or 0 for n in ("context", "record"))
    records = compress(merged_records(table, schema.nesting), chosen)
    while batch := list(islice(records, min(_BATCH_BYTES // longest + 1, scorer.batch_limit))):
        rows = [tuple([each[n][1] if n in each else ABSENT for n in names]) for each in batch]
        rows = [with_plain_numbers(row, styles) for row in rows]
        encoded = scorer.encoder.encode(to_cells(rows, np.arange(len(names)), len(names))[0])
        has_all = [has_values(each, schema.training_only_names) for each in batch]
        is_good = (encoded.status < LEFT_OUT).all(axis=1) & np.array(has_all)
        yield np.where(is_good, scorer.score_all(encoded), np.nan)


def scores_as_shown(store: Store, table: pa.Table, prefix: str) -> dict[str, pa.Array]:
    """Columns for joined rows' served scores or, with `compared_`, for their second opinions."""
    versions = table[f"{prefix}version"]
    scores = np.array(table[f"{prefix}probability"].to_numpy())
    outcomes = np.full(len(table), None)
    for version in pc.unique(versions).drop_null().to_pylist():
        if scorer := _scorer(store, version):
            schema = scorer.bundle.schema
            chosen = pc.equal(versions, version).fill_null(False).to_numpy()
            found = np.hstack(list(_rescored(scorer, table, chosen)))
            if schema.training_only_names:
                scores[chosen] = found[0]
            if names := [each.name for each in schema.outcomes]:
                outcomes[chosen] = [
                    dict(zip(names, row, strict=True)) for row in found[1:].T.tolist()
                ]
    return {
        f"{prefix}probability_as_shown": pa.array(scores, from_pandas=True),
        f"{prefix}outcomes": pa.array(outcomes.tolist(), JOINED.field("outcomes").type),
    }
