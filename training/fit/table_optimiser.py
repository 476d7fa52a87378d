"""Adam for the embedding table, with an L2 penalty, from the gradient of each looked-up row."""

import numpy as np
import torch
from torch import Tensor

from model_store.common.compiled import FloatMatrix, IdMatrix, Int, Ints, kernel
from training.fit.adam import adam_step

# Above this many rows, a step touches only the rows in its batch.
LAZY_ROWS = {"cpu": 200_000, "cuda": 20_000_000}


@kernel
def _sum_by_row(
    ids: IdMatrix, weights: FloatMatrix, slot_fields: Ints, gradients: FloatMatrix, rows: Int
) -> FloatMatrix:
    """Torch's index_add_ spends most of its time between rows this short."""
    width = gradients.shape[1] // (slot_fields[-1] + 1)
    sums = np.zeros((rows, width), np.float32)
    for record in range(ids.shape[0]):
        for slot in range(ids.shape[1]):
            row, weight, first = ids[record, slot], weights[record, slot], slot_fields[slot] * width
            for column in range(width):
                sums[row, column] += weight * gradients[record, first + column]
    return sums


def sum_by_row(
    ids: Tensor, weights: Tensor, slot_fields: Tensor, gradients: Tensor, rows: int
) -> Tensor:
    """The table's gradient (rows, width) from that of the field vectors (B, F, width)."""
    if ids.is_cpu:
        arrays = (
            part.contiguous().numpy() for part in (ids, weights, slot_fields, gradients.flatten(1))
        )
        return torch.from_numpy(_sum_by_row(*arrays, rows))  # type: ignore[call-arg, arg-type]
    by_slot = gradients.index_select(1, slot_fields) * weights[..., None]
    return gradients.new_zeros(rows, gradients.shape[2]).index_add_(
        0, ids.flatten(), by_slot.flatten(0, 1)
    )


@kernel
def _distinct(ids: IdMatrix) -> tuple[Ints, IdMatrix]:
    """The distinct ids, and each id's place among them, without a sort."""
    size = 2
    while size < 2 * ids.size:
        size *= 2
    entries = np.full(size, -1, np.int32)
    distinct, places, count = np.empty(ids.size, np.int64), np.empty(ids.shape, np.int32), 0
    for record in range(ids.shape[0]):
        for slot in range(ids.shape[1]):
            row = ids[record, slot]
            entry = row * 2654435761 & (size - 1)
            while entries[entry] >= 0 and distinct[entries[entry]] != row:
                entry = (entry + 1) & (size - 1)
            if entries[entry] < 0:
                entries[entry], distinct[count] = count, row
                count += 1
            places[record, slot] = entries[entry]
    return distinct[:count], places


class TableOptimiser:
    def __init__(
        self, table: Tensor, slot_fields: Tensor, penalty: float, lazy: bool, warm: bool = False
    ) -> None:
        """With `warm`, rows keep what an earlier log taught them until this one uses them."""
        self.table, self.slot_fields, self.penalty, self.lazy = table, slot_fields, penalty, lazy
        self.means, self.squares = torch.zeros_like(table), torch.zeros_like(table)
        self.last_steps = table.new_zeros(len(table) if lazy else 0)
        self.used = table.new_zeros(len(table) if warm and not lazy else 0)

    def gradient(
        self, ids: Tensor, weights: Tensor, gradients: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        """The rows to update (None for all), and their gradient."""
        if not self.lazy:
            if len(self.used):
                self.used.index_fill_(0, ids.flatten().long(), 1)
            return None, sum_by_row(ids, weights, self.slot_fields, gradients, len(self.table))
        found = (
            _distinct(ids.contiguous().numpy())
            if ids.is_cpu
            else ids.long().unique(return_inverse=True)
        )
        rows, places = map(torch.as_tensor, found)
        return rows, sum_by_row(places, weights, self.slot_fields, gradients, len(rows))

    def step(self, rows: Tensor | None, gradient: Tensor, steps: Tensor, rate: Tensor) -> None:
        whole = self.table, self.means, self.squares
        if rows is None:
            penalty = self.penalty
            if len(self.used):
                gradient.addcmul_(self.table, self.used[:, None], value=penalty)
                penalty = 0.0
            adam_step([self.table], [gradient], [self.means], [self.squares], steps, rate, penalty)
            return
        weights, means, squares = (tensor.index_select(0, rows) for tensor in whole)
        # A row pays the penalty of every step since it was last touched.
        gradient.addcmul_(weights, (steps - self.last_steps[rows])[:, None], value=self.penalty)
        self.last_steps[rows] = steps
        adam_step([weights], [gradient], [means], [squares], steps, rate, 0.0)
        for tensor, part in zip(whole, (weights, means, squares), strict=True):
            tensor.index_copy_(0, rows, part)
