"""Results as the terminal shows them."""

from collections.abc import Mapping
from typing import Any

from model_store.common.text_tables import format_table

_FIGURES = {
    "auc": "AUC",
    "logloss": "log loss",
    "normalised_entropy": "normalised entropy",
    "predicted_over_observed": "predicted/observed",
    "grouped_auc": "grouped AUC",
}


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def format_metrics(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    keys = [key for key in _FIGURES if any(key in figures for figures in metrics.values())]
    rows = [
        [name, f"{figures['rows']:,}", *(figure(figures.get(key)) for key in keys)]
        for name, figures in metrics.items()
    ]
    return format_table([["", "rows", *(_FIGURES[key] for key in keys)], *rows])


def format_comparison(trials: list[dict[str, Any]]) -> str:
    def with_interval(trial: dict[str, Any], key: str) -> str:
        low, high = trial[f"{key}_interval"]
        return f"{trial[key]:.4f} ({low:.4f} to {high:.4f})"

    rows = [["model", "AUC", "log loss", "µs/record", "MB", ""]]
    for trial in trials:
        marks = [
            "best trade-off" * trial["best_trade_off"],
            "pick" * trial["pick"],
            "cut short" * trial["cut_short"],
        ]
        costs = f"{trial['microseconds_per_record']:.2f}", f"{trial['megabytes']:.2f}"
        rows.append(
            [
                trial["model"],
                with_interval(trial, "auc"),
                with_interval(trial, "logloss"),
                *costs,
                ", ".join(filter(None, marks)),
            ]
        )
    return format_table(rows)
