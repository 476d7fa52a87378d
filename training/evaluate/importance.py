"""Field importance by permutation."""

import numpy as np
import torch

from model_store.features.schema import Schema
from model_store.scoring.scorer import sigmoid
from training.common.metrics import log_loss
from training.data.rows import Rows
from training.models.click_model import ClickModel
from training.models.layers.folding import for_inference

_SCORED_RECORDS = 50_000


@torch.no_grad()
def permutation_importance(model: ClickModel, schema: Schema, rows: Rows) -> dict[str, float]:
    """How far log loss rises when each field's values are shuffled among the rows."""
    random = np.random.default_rng(0)
    rows = rows.take(
        random.permutation(np.flatnonzero(rows.sample_weights))[
            : _SCORED_RECORDS // len(schema.fields)
        ]
    )
    network = for_inference(model.network)
    vectors = model.embed_rows(rows).cpu()

    def loss(shuffled: int | None) -> float:
        changed = vectors.clone()
        if shuffled is not None:
            changed[:, shuffled] = vectors[random.permutation(rows.size), shuffled]
        logits = torch.cat([network(part) for part in changed.split(512)]).numpy()
        return log_loss(sigmoid(logits), rows.outcomes)

    before = loss(None)
    return {field.name: loss(at) - before for at, field in enumerate(schema.fields)}
