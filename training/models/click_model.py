"""A trainable model: embedding table, optional FRNet, backbone."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from model_store.bundle import file_names
from model_store.bundle.details import Architecture
from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.features.schema import Schema
from training.data.rows import Rows
from training.models.architecture import check_architecture
from training.models.backbones import BACKBONES
from training.models.base import Shape
from training.models.layers.folding import for_inference
from training.models.layers.frnet import FRNet
from training.models.layers.tower import OWN_WIDTH, Tower

_INFERENCE_ROWS = 1024


class Network(nn.Module):
    """The part that becomes the ONNX graph: (B, F, table width) to logits.

    They are (B,) or, with further outcomes, (B, 1 + towers).
    """

    def __init__(self, architecture: Architecture, names: list[str]) -> None:
        super().__init__()
        for_backbone, for_frnet = check_architecture(architecture)
        shape = Shape(tuple(names), architecture.width)
        self.backbone = BACKBONES[architecture.model](shape, **for_backbone)
        self.refiner: nn.Module = nn.Identity()
        if architecture.refine != "none":
            self.refiner = FRNet(shape, architecture.refine == "frnet-vec", **for_frnet)
        self.fields = len(names)
        self.bias = nn.Parameter(torch.zeros(()))
        self.first_order = architecture.first_order
        self.extra = self.backbone.extra_width
        # The table's columns: embeddings, the backbone's extra ones, and the first-order weight.
        self.widths = [size for size in (shape.width, self.extra, int(self.first_order)) if size]
        # Each tower's columns come after those.
        self.widths += [OWN_WIDTH] * architecture.towers
        self.towers = nn.ModuleList(
            Tower(len(names), shape.width) for _ in range(architecture.towers)
        )

    def forward(self, vectors: Tensor) -> Tensor:
        parts = list(vectors.split(self.widths, 2)) if len(self.widths) > 1 else [vectors]
        owned = [parts.pop() for _ in self.towers][::-1]
        embeddings = self.refiner(parts[0].contiguous())
        if self.extra:
            embeddings = torch.cat([embeddings, parts[1]], 2)
        logits: Tensor = self.backbone(embeddings).float() + self.bias
        if self.first_order:
            logits = logits + parts[-1].flatten(1).sum(1)
        further = [
            tower(parts[0], own, logits) for tower, own in zip(self.towers, owned, strict=True)
        ]
        return torch.stack([logits, *further], 1) if further else logits


class ClickModel(nn.Module):
    """The table is a buffer: `TableOptimiser` updates it from the gradient of the field vectors."""

    table: Tensor
    first_slots: Tensor
    slot_fields: Tensor

    def __init__(self, architecture: Architecture, schema: Schema, rows: int, std: float) -> None:
        super().__init__()
        self.architecture = architecture
        self.network = Network(architecture, [field.name for field in schema.fields])
        self._add_table(schema, torch.empty(rows, sum(self.network.widths)).normal_(0, std))

    def _add_table(self, schema: Schema, table: Tensor) -> None:
        self.register_buffer("table", table)
        first_slots = torch.tensor(schema.first_slots)
        self.register_buffer("first_slots", first_slots, persistent=False)
        slot_fields = torch.repeat_interleave(first_slots.diff())
        self.register_buffer("slot_fields", slot_fields, persistent=False)

    def embed(self, ids: Tensor, slot_weights: Tensor) -> Tensor:
        records, slots = ids.shape
        starts = torch.arange(records, device=ids.device)[:, None] * slots + self.first_slots[:-1]
        vectors = nn.functional.embedding_bag(
            ids.flatten(),
            self.table,
            starts.flatten().to(ids.dtype),
            mode="sum",
            per_sample_weights=slot_weights.flatten(),
        )
        return vectors.view(records, -1, self.table.shape[1])

    def largest_norm(self, schema: Schema) -> float:
        """No field vector, for any record, is longer than this."""
        table = self.table[:, : self.table.shape[1] - OWN_WIDTH * self.architecture.towers]
        return float(table.norm(dim=1).max()) * max(
            field.largest_total_weight for field in schema.fields
        )

    def embed_rows(self, rows: Rows) -> Tensor:
        return self.embed(*(torch.as_tensor(array, device=self.table.device) for array in rows[:2]))

    def heaviest_rows(self, rows: Rows) -> Tensor:
        """(B, F): for each field, the row with the largest weight."""
        cuts = self.first_slots[1:-1].tolist()
        by_field = zip(
            np.split(rows.ids, cuts, 1), np.split(rows.slot_weights, cuts, 1), strict=True
        )
        picked = [
            np.take_along_axis(ids, weights.argmax(1)[:, None], 1) for ids, weights in by_field
        ]
        return torch.as_tensor(np.hstack(picked), device=self.table.device).long()

    @torch.no_grad()
    def measure_norms(self, rows: Rows) -> None:
        """Set batch norm's statistics from these rows, without dropout.

        Running statistics trail the weights, and fit no average of them.
        """
        self.eval()
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm1d)]
        for norm in norms:
            norm.reset_running_stats()
            norm.train().momentum = None
        for chosen in np.array_split(np.arange(rows.size), -(-rows.size // 2048)) if norms else ():
            self.network(self.embed_rows(rows.take(chosen)))
        self.eval()

    @torch.no_grad()
    def logits(self, rows: Rows, *, as_trained: bool = False) -> Doubles:
        """Many rows go through the folded network, unless they are to check that very folding."""
        network: nn.Module = self.network.eval()
        if not as_trained and rows.size > 8 * _INFERENCE_ROWS:
            network = for_inference(network).to(self.table.device)
        pieces = [
            network(self.embed_rows(rows.take(slice(first, first + _INFERENCE_ROWS))))
            for first in range(0, rows.size, _INFERENCE_ROWS)
        ]
        return torch.cat(pieces).double().cpu().numpy()


def load_model(bundle: Bundle) -> ClickModel:
    model = ClickModel(bundle.details.architecture, bundle.schema, rows=0, std=1)
    model.network.load_state_dict(load_file(bundle.path / file_names.WEIGHTS))
    model.table = torch.from_numpy(np.load(bundle.path / file_names.EMBEDDINGS))
    return model.eval()
