"""Hours and weekdays that no training row has. The first day after a short log is one."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_store.features.schema import Schema
from training.data.rows import Rows


class Unreached(NamedTuple):
    """One cycle's rows of the table, and the share of the training rows that each has."""

    rows: slice
    shares: Tensor

    def fill(self, table: Tensor) -> None:
        """Make the unreached rows the mean of the others, since their own values are noise."""
        shares, rows = self.shares.to(table), table[self.rows]
        rows[shares == 0] = shares @ rows


def find_unreached(schema: Schema, sample: Rows) -> list[Unreached]:
    found = []
    for field, place in zip(schema.fields, schema.places, strict=True):
        own_ids = sample.ids[:, place.first_slot : place.first_slot + field.slots]
        for cycle in field.cycles:
            rows = slice(place.missing_row + cycle.start, place.missing_row + cycle.stop)
            uses = np.bincount(own_ids.ravel(), minlength=rows.stop)[rows]
            if uses.any() and not uses.all():
                found.append(Unreached(rows, torch.as_tensor(uses / uses.sum())))
    return found
