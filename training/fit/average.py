"""The running average of the weights that a fit's steps visit."""

import copy

from torch.optim.swa_utils import get_ema_multi_avg_fn

from training.data.rows import Rows
from training.models.click_model import ClickModel

_STEPS_PER_AVERAGE = 4
_AVERAGED_LAZY_ROWS = 200_000


class WeightAverage:
    """An exponential moving average over about the last fifth of the steps, up to `horizon`.

    Of a table that is updated lazily, only the commonest rows are averaged, to bound a step's cost.
    """

    def __init__(self, model: ClickModel, horizon: float, lazy: bool) -> None:
        self.model = copy.deepcopy(model)
        self._source = model
        self._horizon = horizon
        self._rows = _AVERAGED_LAZY_ROWS if lazy else len(model.table)
        self._averages, self._sources = (
            [weight.data for weight in each.parameters()] + [each.table[: self._rows]]
            for each in (self.model, model)
        )

    def update(self, step: int) -> None:
        span = min(step / 5, self._horizon)
        stride = _STEPS_PER_AVERAGE if span > 2 * _STEPS_PER_AVERAGE else 1
        if step % stride == 0:
            get_ema_multi_avg_fn(1 - stride / max(span, 1))(self._averages, self._sources, step)

    def measured(self, rows: Rows) -> ClickModel:
        """The averaged model, ready to score."""
        self.model.table[self._rows :] = self._source.table[self._rows :]
        self.model.measure_norms(rows)
        return self.model
