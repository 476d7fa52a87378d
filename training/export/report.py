"""A version's self-contained HTML report."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from model_store.bundle.details import Details
from model_store.bundle.manifest import Manifest
from model_store.bundle.provenance import SOURCE_HEADINGS, describe_source
from model_store.features.schema import Schema

_WIDTH = 460
_HEIGHT = 260
_LEFT = 52
_BOTTOM = 38
_MARGIN = 12
Points = list[tuple[float, float]]


@dataclass
class _Axis:
    ticks: np.ndarray
    start: float
    stop: float

    @classmethod
    def around(cls, values: list[float], start: float, stop: float) -> "_Axis":
        low, high = min(values), max(max(values), min(values) + 1e-3)
        magnitude = 10 ** np.floor(np.log10((high - low) / 5))
        step = next(n * magnitude for n in (1, 2, 5, 10) if (high - low) / (n * magnitude) <= 5)
        return cls(np.arange(np.floor(low / step), np.ceil(high / step) + 0.5) * step, start, stop)

    def place(self, value: float) -> float:
        return round(float(np.interp(value, self.ticks[[0, -1]], [self.start, self.stop])), 1)

    @property
    def marks(self) -> list[tuple[float, str]]:
        return [(self.place(tick), f"{tick:.4g}") for tick in self.ticks]


def _plot(series: dict[str, Points], across: str, up: str) -> dict[str, Any]:
    every = [point for points in series.values() for point in points]
    x = _Axis.around([point[0] for point in every], _LEFT, _WIDTH - _MARGIN)
    y = _Axis.around([point[1] for point in every], _HEIGHT - _BOTTOM, _MARGIN)
    lines = {name: [(x.place(a), y.place(b)) for a, b in points] for name, points in series.items()}
    return {"x": x, "y": y, "lines": lines, "across": across, "up": up, "size": (_WIDTH, _HEIGHT)}


def render_report(manifest: Manifest, details: Details, schema: Schema) -> str:
    curves = {fit.title: fit.curve for fit in details.fits if fit.curve}
    plots = {
        f"Validation {title}": _plot(
            {
                name: [(point.epoch, getattr(point, key)) for point in curve]
                for name, curve in curves.items()
            },
            "epoch",
            title,
        )
        for key, title in (("logloss", "log loss"), ("auc", "AUC"))
    }
    top = max(max(point) for point in details.reliability)
    lines = {"model": details.reliability, "ideal": [(0.0, 0.0), (top, top)]}
    plots["Reliability on held-out rows"] = _plot(lines, "predicted", "observed")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(
        files("training.export").joinpath("report.html").read_text("utf-8")
    )
    return template.render(
        manifest=manifest,
        metrics=manifest.metrics
        | {
            f"{rows}, {name}": figures
            for name, result in manifest.outcomes.items()
            for rows, figures in result.metrics.items()
        },
        label=manifest.lineage.outcome or schema.label,
        source_headings=SOURCE_HEADINGS,
        sources=list(map(describe_source, manifest.lineage.sources)),
        plots=plots,
        types={field.name: field.type for field in schema.fields},
        importance=sorted(details.importance.items(), key=lambda item: -item[1]),
        interactions=details.architecture.interactions,
    )
