"""The level of a model's scores when the feed of events has stopped."""

import torch

from model_store.bundle.manifest import Calibration
from model_store.features.schema import Schema
from model_store.scoring.scorer import to_probabilities
from training.common.metrics import logit
from training.data.rows import Rows, lack_counters, without_counters
from training.models.click_model import ClickModel

_STEPS = 2
_SLOPE_ROWS = 1024


def level_without_counters(
    model: ClickModel, schema: Schema, rows: Rows, calibration: Calibration
) -> None:
    """Make the model expect as many clicks of these rows without their counters as with them.

    The calibration fits only rows that have counters. Those rows do not read the counted numbers'
    vectors for a missing value, so those vectors are what moves.
    """
    fields = [at for at, each in enumerate(schema.fields) if each.counted and each.type == "number"]
    rows = rows.take(~lack_counters(rows, schema))
    if not (fields and rows.size):
        return

    def level(rows: Rows) -> float:
        return logit(float(to_probabilities(model.logits(rows), calibration).mean()))

    wanted, stopped = level(rows), without_counters(rows, schema)
    vectors = model.embed_rows(stopped.take(slice(_SLOPE_ROWS))).requires_grad_()
    (slopes,) = torch.autograd.grad(model.network.eval()(vectors).mean(), vectors)
    slope = slopes.sum(0)[fields] * calibration.scale
    # Damped, for a model that hardly reads them
    step = slope / (slope.square().sum() + 1e-2)
    for _ in range(_STEPS):
        missing_rows = [schema.places[at].missing_row for at in fields]
        model.table[missing_rows] += (wanted - level(stopped)) * step
