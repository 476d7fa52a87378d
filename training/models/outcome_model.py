"""A tower as a model that can be fitted. The click model stays as it is, so nothing can hurt it.

An outcome that follows a click is fitted over all impressions as pCTR * pCVR, as in ESMM
(Ma et al., SIGIR 2018). The tower's logit is then that of pCVR.
"""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from model_store.bundle.manifest import Calibration
from model_store.common.compiled import Doubles
from model_store.features.schema import Schema
from training.data.rows import Rows
from training.models.click_model import ClickModel
from training.models.layers.folding import for_inference
from training.models.layers.tower import OWN_WIDTH, Tower


def joint_logits(clicks: Tensor, given_click: Tensor) -> Tensor:
    """The logit of the product of two probabilities, from their logits."""
    rest = torch.logaddexp(logsigmoid(-clicks), logsigmoid(clicks) + logsigmoid(-given_click))
    return logsigmoid(clicks) + logsigmoid(given_click) - rest


class Shared:
    """The click model, frozen. Copies of a tower's model share it."""

    def __init__(self, model: ClickModel, calibration: Calibration) -> None:
        self.model = model
        self.calibration = calibration
        self.network = for_inference(model.network).to(model.table.device).requires_grad_(False)

    def __deepcopy__(self, _: object) -> Self:
        return self


class TowerWeights(NamedTuple):
    tower: Tower
    table: Tensor


class _TowerNetwork(nn.Module):
    def __init__(self, tower: Tower, calibration: Calibration | None) -> None:
        """With the click's calibration, it gives the logit of the product."""
        super().__init__()
        self.tower = tower
        self.calibration = calibration

    def forward(self, vectors: Tensor) -> Tensor:
        """`vectors` has the own columns, the shared ones, and the click's logit."""
        clicks = vectors[:, 0, -1]
        logits: Tensor = self.tower(vectors[..., OWN_WIDTH:-1], vectors[..., :OWN_WIDTH], clicks)
        if not self.calibration:
            return logits
        return joint_logits(clicks * self.calibration.scale + self.calibration.shift, logits)


class OutcomeModel(ClickModel):
    """Its table has only the tower's own columns."""

    network: _TowerNetwork  # type: ignore[assignment]

    def __init__(
        self, shared: Shared, schema: Schema, weights: TowerWeights, after_click: bool
    ) -> None:
        nn.Module.__init__(self)
        self.shared = shared
        self.architecture = shared.model.architecture
        calibration = shared.calibration if after_click else None
        self.network = _TowerNetwork(copy.deepcopy(weights.tower), calibration)
        self._add_table(schema, weights.table.clone(memory_format=torch.contiguous_format))
        self.to(shared.model.table.device)

    @property
    def weights(self) -> TowerWeights:
        return TowerWeights(self.network.tower, self.table)

    def embed(self, ids: Tensor, slot_weights: Tensor) -> Tensor:
        theirs = self.shared.model.embed(ids, slot_weights)
        clicks = self.shared.network(theirs)[:, None, None].expand(-1, theirs.shape[1], 1)
        shared = theirs[..., : self.architecture.width]
        return torch.cat([super().embed(ids, slot_weights), shared, clicks], 2)

    def tower_logits(self, rows: Rows) -> Doubles:
        """As the graph will give them: for an outcome that follows a click, those of pCVR."""
        calibration = self.network.calibration
        self.network.calibration = None
        logits = self.logits(rows)
        self.network.calibration = calibration
        return logits


def with_towers(click: ClickModel, towers: list[TowerWeights]) -> ClickModel:
    """One model with one table."""
    if not towers:
        return click
    model = copy.deepcopy(click)
    model.architecture = click.architecture.model_copy(update={"towers": len(towers)})
    model.network.towers = nn.ModuleList(each.tower for each in towers)
    model.network.widths += [OWN_WIDTH] * len(towers)
    model.table = torch.cat([click.table, *(each.table for each in towers)], 1)
    return model.eval()


def take_towers(model: ClickModel) -> list[TowerWeights]:
    """Leaves the click model alone."""
    network, count = model.network, model.architecture.towers
    if not count:
        return []
    network.widths = network.widths[:-count]
    shared, *tables = model.table.split([sum(network.widths), *[OWN_WIDTH] * count], 1)
    towers = [TowerWeights(*pair) for pair in zip(network.towers, tables, strict=True)]  # type: ignore[arg-type]
    network.towers = nn.ModuleList()
    model.table = shared.contiguous()
    model.architecture = model.architecture.model_copy(update={"towers": 0})
    return towers
