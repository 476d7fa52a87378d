"""Test accuracy with tables and counters, without counters, and with their feed stopped."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import common
from harness.processes import CTRSERVE
from training.common.metrics import summarise
from training.common.outcomes import Outcomes

# Each log's label, its tables, and the columns to ignore: other outcomes, and a request's id
LOGS = {
    "ebnerd": ("click", ["articles.parquet", "users.parquet"], ["long_read", "impression_id"]),
    "kuairand": ("is_click", ["videos.csv.gz", "users.csv.gz"], ["long_view", "is_like"]),
}


def with_the_feed_stopped(test, label, store):
    """A file without labels brings no events."""
    table = pq.read_table(test)
    pq.write_table(table.drop_columns(label), rows := store / "unlabelled.parquet")
    common.run(*CTRSERVE, "score", rows, "--store", store, "-o", scores := store / "scores.parquet")
    labels = table[label].to_numpy().astype(float)
    return summarise(
        pq.read_table(scores)["probability"].to_numpy(), Outcomes(labels, np.ones(len(labels)))
    )


def cells(figures):
    return [
        f"{figures['auc']:.4f}",
        f"{figures['logloss']:.4f}",
        f"{figures['predicted_over_observed']:.3f}",
    ]


def measure(options, name):
    label, tables, ignored = LOGS[name]
    data = options.data / name
    arguments = ["--test", data / "test.parquet"]
    arguments += [word for table in tables for word in ("--table", data / table)]
    arguments += [word for column in ignored for word in ("--ignore", column)]
    for title, more in (("`--live`", ["--live"]), ("Without `--live`", [])):
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            result = common.train(data / "train.parquet", store := Path(folder), *arguments, *more)
            yield [name, title, *cells(result["metrics"]["test"]), f"{result['seconds']:.0f}"]
            if more:
                yield [
                    name,
                    "The same, feed stopped",
                    *cells(with_the_feed_stopped(data / "test.parquet", label, store)),
                    "",
                ]


if __name__ == "__main__":
    options = common.arguments(__doc__, LOGS, data=Path)
    headings = ["Log", "Model", "Test AUC", "Log loss", "Predicted / observed", "Seconds"]
    common.print_table(
        "With both tables",
        headings,
        [row for name in options.only for row in measure(options, name)],
    )
