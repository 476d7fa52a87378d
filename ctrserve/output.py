"""Results as the terminal shows them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from model_store.bundle.manifest import Manifest, Metrics
from model_store.common.text import format_table
from model_store.registry.state import Serving

if TYPE_CHECKING:
    from training.evaluate.comparison import Trial

_FIGURES = {
    "auc": "AUC",
    "logloss": "log loss",
    "normalised_entropy": "normalised entropy",
    "predicted_over_observed": "predicted/observed",
    "grouped_auc": "grouped AUC",
}


def figure(figures: Mapping[str, Any], key: str) -> str:
    """With its 95% interval, unless there are too few clicks for one."""
    value, interval = figures.get(key), figures.get(f"{key}_interval")
    if value is None:
        return "-"
    if not interval or figures.get("too_few"):
        return f"{value:.4f}"
    return f"{value:.4f} ({interval[0]:.3f} to {interval[1]:.3f})"


def _caveats(figures: Mapping[str, Any]) -> list[str]:
    caveats = []
    if figures.get("too_few"):
        caveats.append("too few clicks to tell")
    if figures.get("estimate"):
        caveats.append("an estimate, from before it learned these rows")
    if learned := figures.get("learned_rows"):
        caveats.append(f"it has learned {learned:,} of these rows, which flatters it")
    return caveats


def with_outcomes(manifest: Manifest) -> dict[str, Metrics]:
    """A version's figures, in the form that `evaluate` gives."""
    metrics = {rows: dict(figures) for rows, figures in manifest.metrics.items()}
    for name, result in manifest.outcomes.items():
        for rows, figures in result.metrics.items():
            metrics.setdefault(rows, {}).setdefault("outcomes", {})[name] = figures
    return metrics


def _flattened(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    flat = {name: figures for name, figures in metrics.items() if "rows" in figures}
    for name, figures in metrics.items():
        flat |= {f"{name}, {outcome}": own for outcome, own in figures.get("outcomes", {}).items()}
    return flat


def format_metrics(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    metrics = _flattened(metrics)
    keys = [key for key in _FIGURES if any(key in figures for figures in metrics.values())]
    rows = [["", "rows", "clicks", *(_FIGURES[key] for key in keys)]]
    notes = []
    for name, figures in metrics.items():
        counts = f"{figures['rows']:,}", f"{figures['clicks']:,.0f}"
        rows.append([name, *counts, *(figure(figures, key) for key in keys)])
        notes += [f"{name}: {caveat}." for caveat in _caveats(figures)]
    return "\n".join([format_table(rows), *notes])


def _change(figures: Mapping[str, Any]) -> str:
    low, high = figures["logloss_change_interval"]
    return f"{figures['logloss_change']:+.2%} ({low:+.2%} to {high:+.2%})"


def format_difference(found: Mapping[str, Any]) -> str:
    pair = f"{found['version']} against {found['compared_with']}"
    rows = f"the {found['rows']:,} rows that neither has learned"
    if found["too_few"]:
        return f"{pair}: too few to tell; {rows} have {found['clicked_rows']:,} clicks."
    return f"{pair}: log loss {_change(found)}, on {rows}."


def _against(gate: Mapping[str, Any] | None) -> str:
    if not gate or not gate["verdict"]:
        return ""
    if not gate["figures"]:
        return f"{gate['verdict']} against {gate['compared_with']}"
    return f"{gate['verdict']} against {gate['compared_with']}: {_change(gate['figures'])}"


def format_versions(summaries: list[dict[str, Any]], serving: Serving) -> str:
    roles = {version: role for role, version in reversed(serving.roles.items())}
    rows = [
        [
            "version",
            "role",
            "created",
            "model",
            "gate: log loss on common rows",
            "own rows",
            "clicks",
            "AUC",
            "",
        ]
    ]
    for summary in summaries:
        name = summary["version"]
        if "damaged" in summary:
            rows.append([name, roles.get(name, ""), *[""] * 6, summary["damaged"]])
            continue
        figures = summary["metrics"][summary["headline"]]
        marks = {
            "synthetic": summary["synthetic"],
            "promoted": summary["promoted_from"],
            "estimate": figures.get("estimate"),
        }
        rows.append(
            [
                name,
                roles.get(name, ""),
                summary["created"][:16].replace("T", " "),
                summary["model"],
                _against(summary["gate"]),
                f"{figures['rows']:,}",
                f"{figures['clicks']:,.0f}",
                "too few to tell"
                if figures.get("too_few", figures["clicks"] < 50)
                else figure(figures, "auc"),
                ", ".join(mark for mark, applies in marks.items() if applies),
            ]
        )
    hint = (
        "Each AUC is from that version's own held-out rows. To compare versions on the same rows:"
    )
    return f"{format_table(rows)}\n\n{hint}\n  ctrserve evaluate LOG --version v1 --version v2"


def format_endpoints(described: list[dict[str, Any]]) -> str:
    rows = [
        [
            each["name"],
            each.get("active") or "",
            str(each.get("versions", "")),
            each.get("damaged") or ("the default" if each["default"] else ""),
        ]
        for each in described
    ]
    return format_table([["endpoint", "active", "versions", ""], *rows])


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
                figure(asdict(trial), "auc"),
                figure(asdict(trial), "logloss"),
                f"{trial.microseconds_per_record:.2f}",
                f"{trial.megabytes:.2f}",
                ", ".join(mark for mark, applies in marks.items() if applies),
            ]
        )
    return format_table(rows)
