"""Each version's accuracy on the recently joined rows."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.feedback.accuracy import Accuracy, Estimate, LiveAccuracy
from model_store.feedback.joined import read_joined
from model_store.registry.paths import StorePaths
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


def measure_accuracy(paths: StorePaths, since: float) -> LiveAccuracy:
    compared = [f"compared_{name}" for name in _SCORES]
    tables: list[pa.Table] = []
    for table in read_joined(paths, since, ["time", "clicked", *_SCORES, *compared]):
        second = table.select(["clicked", *compared]).rename_columns(["clicked", *_SCORES])
        tables.append(pa.concat_tables([table.select(second.column_names), second.drop_null()]))
        while sum(map(len, tables[1:])) > _MAX_ROWS:
            del tables[0]
    live = LiveAccuracy(updated=datetime.now(UTC))
    if tables:
        table = pa.concat_tables(tables)
        live.lacking_fields = table["probability_as_shown"].null_count
        table = table.drop_null()
        for pair in (
            table.group_by(["version", "role"], use_threads=False).aggregate([]).to_pylist()
        ):
            rows = table.filter(
                (pc.field("version") == pair["version"]) & (pc.field("role") == pair["role"])
            )
            live.versions.append(
                _accuracy(
                    pair["version"],
                    pair["role"],
                    rows["probability_as_shown"].to_numpy(),
                    rows["clicked"].to_numpy(),
                )
            )
    return live
