"""Each version's accuracy on the recently joined rows."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import UserError
from model_store.feedback.accuracy import Accuracy, Estimate, LiveAccuracy
from model_store.feedback.joined import read_joined
from model_store.feedback.outcomes import LateLabels
from model_store.feedback.settings import read_window
from model_store.registry.paths import StorePaths
from model_store.registry.store import Store
from training.common import metrics
from training.common.outcomes import Outcomes

_MAX_ROWS = 500_000
_SCORES = ["version", "role", "probability_as_shown"]


def _accuracy(version: str, role: str, probabilities: np.ndarray, clicked: np.ndarray) -> Accuracy:
    outcomes = Outcomes(clicked.astype(float), np.ones(len(clicked)))
    summary = metrics.summarise(probabilities, outcomes)
    estimates = {
        name: Estimate(value=summary[name], low=interval[0], high=interval[1])
        for name in ("logloss", "auc", "predicted_over_observed")
        if (interval := summary[f"{name}_interval"])
    }
    return Accuracy(
        version=version,
        role=role,
        impressions=len(clicked),
        clicks=int(clicked.sum()),
        logloss=estimates["logloss"],
        auc=estimates.get("auc"),
        predicted_over_observed=estimates.get("predicted_over_observed"),
        too_few=summary["too_few"],
        reliability=metrics.reliability(probabilities, outcomes),
    )


def _by_version(tables: Iterable[pa.Table]) -> tuple[list[Accuracy], int]:
    """From the latest rows, each with a label and two scores. Also, how many lack the first."""
    compared = [f"compared_{name}" for name in _SCORES]
    kept: list[pa.Table] = []
    for table in tables:
        second = table.select(["clicked", *compared]).rename_columns(["clicked", *_SCORES])
        kept.append(pa.concat_tables([table.select(second.column_names), second.drop_null()]))
        while sum(map(len, kept[1:])) > _MAX_ROWS:
            del kept[0]
    if not kept:
        return [], 0
    whole = pa.concat_tables(kept)
    table = whole.drop_null()
    found = []
    for pair in table.group_by(["version", "role"], use_threads=False).aggregate([]).to_pylist():
        rows = table.filter(
            (pc.field("version") == pair["version"]) & (pc.field("role") == pair["role"])
        )
        scores, labels = rows["probability_as_shown"].to_numpy(), rows["clicked"].to_numpy()
        found.append(_accuracy(pair["version"], pair["role"], scores, labels))
    return found, whole["probability_as_shown"].null_count


def _as_if_clicks(
    paths: StorePaths, late: LateLabels, name: str, seconds: float
) -> Iterator[pa.Table]:
    """The rows whose window for this outcome has just closed, with its labels and its scores."""
    until = late.spans[name][1]
    own = ["version", "role", "outcomes"]
    columns = [*late.COLUMNS, *own, *(f"compared_{each}" for each in own)]
    for table in read_joined(paths, until - seconds, columns, until):
        labels = late.of(table, name)
        table = table.append_column("clicked", [labels == 1])
        for prefix in ("", "compared_"):
            scores = pc.map_lookup(table[f"{prefix}outcomes"], name, "first").to_numpy()
            table = table.append_column(
                f"{prefix}probability_as_shown", pa.array(scores, from_pandas=True)
            )
        yield table.filter(~np.isnan(labels))


def measure_accuracy(store: Store, now: float, seconds: float) -> LiveAccuracy:
    """Over `seconds` of requests, up to the last whose window has closed."""
    paths = store.paths
    live = LiveAccuracy(updated=datetime.now(UTC))
    columns = ["time", "clicked", *_SCORES, *(f"compared_{name}" for name in _SCORES)]
    joined = read_joined(paths, now - read_window(paths) - seconds, columns)
    live.versions, live.lacking_fields = _by_version(joined)
    with suppress(UserError):  # No version is active.
        outcomes = store.bundle().schema.outcomes
        late = LateLabels(paths, outcomes, now)
        for name in late.spans:
            live.outcomes[name], _ = _by_version(_as_if_clicks(paths, late, name, seconds))
    return live
