"""Adam for the embedding table, with an L2 penalty, from the gradient of each looked-up row."""

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from model_store.compiled import FloatMatrix, IdMatrix, Int, Ints, kernel

# Above this many rows, a step touches only the rows in its batch.
LAZY_ROWS = 200_000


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


class TableOptimiser:
    def __init__(self, table: Tensor, slot_fields: Tensor, penalty: float, lazy: bool) -> None:
        self.table, self.slot_fields, self.penalty, self.lazy = table, slot_fields, penalty, lazy
        self.state = {
            "means": torch.zeros_like(table),
            "squares": torch.zeros_like(table),
            "steps": table.new_zeros(()),
            "last_step": table.new_zeros(len(table) if lazy else 0),
        }
        self._places = torch.empty(
            len(table) if lazy else 0, dtype=torch.int32, device=table.device
        )

    def gradient(
        self, ids: Tensor, weights: Tensor, gradients: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        """The rows to update (None for all), and their gradient."""
        if not self.lazy:
            return None, sum_by_row(ids, weights, self.slot_fields, gradients, len(self.table))
        flat = ids.flatten()
        rows = (
            torch.from_numpy(np.unique(flat.numpy(), sorted=True)) if ids.is_cpu else flat.unique()
        )
        rows = rows.long()
        self._places[rows] = torch.arange(len(rows), dtype=torch.int32, device=ids.device)
        places = self._places.index_select(0, flat).view_as(ids)
        return rows, sum_by_row(places, weights, self.slot_fields, gradients, len(rows))

    def step(self, rows: Tensor | None, gradient: Tensor, rate: Tensor) -> None:
        state = self.state
        whole = [self.table, state["means"], state["squares"]]
        weights, means, squares = (
            whole if rows is None else (t.index_select(0, rows) for t in whole)
        )
        if rows is not None:
            # A row pays the penalty of every step since it was last touched.
            waited = state["steps"] + 1 - state["last_step"][rows]
            gradient.addcmul_(weights, waited[:, None], value=self.penalty)
            state["last_step"][rows] = state["steps"] + 1
        adam(
            [weights],
            [gradient],
            [means],
            [squares],
            [],
            [state["steps"]],
            fused=True,
            capturable=weights.is_cuda,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=self.penalty if rows is None else 0.0,
            eps=1e-8,
            maximize=False,
        )
        if rows is not None:
            for tensor, part in zip(whole, (weights, means, squares), strict=True):
                tensor.index_copy_(0, rows, part)
