"""Results as the terminal shows them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from model_store.common.text_tables import format_table

if TYPE_CHECKING:
    from training.evaluate.comparison import Trial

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


def _with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    return f"{value:.4f} ({interval[0]:.4f} to {interval[1]:.4f})" if interval else "-"


def format_comparison(trials: list["Trial"]) -> str:
    rows = [["model", "AUC", "log loss", "µs/record", "MB", ""]]
    for trial in trials:
        marks = {
            "best trade-off": trial.best_trade_off,
            "pick": trial.pick,
            "cut short": trial.cut_short,
        }
        rows.append(
            [
                trial.model,
                _with_interval(trial.auc, trial.auc_interval),
                _with_interval(trial.logloss, trial.logloss_interval),
                f"{trial.microseconds_per_record:.2f}",
                f"{trial.megabytes:.2f}",
                ", ".join(mark for mark, applies in marks.items() if applies),
            ]
        )
    return format_table(rows)
