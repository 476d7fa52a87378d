"""Training the rows of unseen and missing values, by hiding real values now and then."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from model_store.features.schema import Schema
from training.data.rows import Rows

# Any value is hidden this often, shared among the fields, so that every field's rows get examples.
_RECORD_RATE = 0.02
_ENOUGH_MISSING = 30
_NEW_VALUE_RATE = 0.3


@dataclass
class RowLayout:
    """What each row of the table is."""

    schema: Schema
    row_fields: Tensor
    counts: Tensor  # Infinite for the fields' own rows
    # In a warm start, the rows of the values that the parent did not know
    is_new: Tensor | None = None

    @classmethod
    def of(cls, schema: Schema, vocabulary: pa.Table) -> "RowLayout":
        own = np.repeat(np.arange(len(schema.fields)), np.diff(schema.first_rows))
        fields = np.concatenate([own, vocabulary["field"].to_numpy()])
        counts = np.concatenate([np.full(len(own), np.inf), vocabulary["count"].to_numpy()])
        return cls(schema, torch.as_tensor(fields), torch.as_tensor(counts).float())


class IdDropout(nn.Module):
    """A value seen n times passes for unseen with probability strength / (strength + n).

    Unseen values are most like rare ones, and the model cannot lean on a rare value's own row.
    In a warm start they are more like the values that are new in this log: on a news site, those
    are the most clicked.
    """

    chances: Tensor
    missing_rows: Tensor
    missing_chances: Tensor
    missing_weights: Tensor
    slot_fields: Tensor

    def __init__(self, layout: RowLayout, sample: Rows, strength: float) -> None:
        super().__init__()
        schema = layout.schema
        rate = _RECORD_RATE / len(schema.fields)
        first_slots, first_rows = np.array(schema.first_slots), np.array(schema.first_rows[:-1])
        slot_fields = np.repeat(np.arange(len(first_rows)), np.diff(first_slots))
        # Where real gaps train the missing row, false ones would blur what a gap means.
        gaps = (sample.ids[:, first_slots[:-1]] == first_rows).sum(axis=0)
        chances = strength / (strength + layout.counts) + rate
        if layout.is_new is not None:
            chances = torch.where(layout.is_new, chances.clamp(min=_NEW_VALUE_RATE), chances)
        constants = {
            "chances": torch.where(layout.counts.isfinite(), chances, 0),
            "missing_rows": first_rows[slot_fields].astype(np.int32),
            "missing_chances": np.where(gaps < _ENOUGH_MISSING, rate, 0).astype(np.float32),
            "missing_weights": np.isin(np.arange(len(slot_fields)), first_slots).astype(np.float32),
            "slot_fields": slot_fields,
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.as_tensor(value))

    def forward(self, ids: Tensor, slot_weights: Tensor) -> tuple[Tensor, Tensor]:
        chances = self.chances.index_select(0, ids.flatten()).view_as(slot_weights)
        as_unseen = torch.rand_like(slot_weights) < chances
        by_field = torch.rand(len(ids), len(self.missing_chances), device=ids.device)
        as_missing = (by_field < self.missing_chances).index_select(1, self.slot_fields)
        ids = torch.where(as_unseen, self.missing_rows + 1, ids)
        ids = torch.where(as_missing, self.missing_rows, ids)
        return ids, torch.where(as_missing, self.missing_weights, slot_weights)
