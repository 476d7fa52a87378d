"""A trained version as a team would export it by hand: the network as trained, and dictionaries."""

import json
import warnings

import numpy as np
import torch
from torch import nn

from model_store.bundle import file_names
from training.data.vocabulary import read_vocabulary
from training.models.click_model import load_model


class PublishedAttention(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, fields):
        return [
            u.project(
                (u.query(fields) @ u.key(fields).transpose(1, 2)).softmax(-1) @ u.value(fields)
            )
            for u in self.units
        ]


class PlainModel(nn.Module):
    """Numbers come first in the benchmark's schema. They are blended inside the graph."""

    def __init__(self, bundle, numbers):
        super().__init__()
        model, self.calibration = load_model(bundle), bundle.manifest.calibration
        self.network = model.network
        self.network.refiner.attention = PublishedAttention(self.network.refiner.attention.units)
        self.table = nn.Embedding.from_pretrained(model.table)
        rows = torch.tensor(bundle.schema.first_rows[: len(numbers)])[:, None] + torch.arange(
            numbers[0].own_rows
        )
        self.own = nn.Parameter(model.table[rows])
        self.knots = nn.Parameter(torch.tensor([field.knots for field in numbers]).asinh())
        self.steps, self.spans = (
            nn.Parameter(self.own[:, 1:].diff(dim=1)),
            nn.Parameter(self.knots.diff()),
        )

    def forward(self, numbers, ids):
        shares = ((numbers[..., None] - self.knots[:, :-1]) / self.spans).clamp(0, 1)
        blended = (shares.transpose(0, 1) @ self.steps).transpose(0, 1) + self.own[:, 1]
        vectors = torch.cat(
            [torch.where(numbers.isnan()[..., None], self.own[:, 0], blended), self.table(ids)], 1
        )
        return (self.network(vectors) * self.calibration.scale + self.calibration.shift).sigmoid()


def export_plainly(bundle, folder):
    folder.mkdir(exist_ok=True)
    schema, vocabulary = bundle.schema, read_vocabulary(bundle.path / file_names.VOCABULARY)
    numbers = [field for field in schema.fields if field.type == "number"]
    categories = {}
    for at, field in list(enumerate(schema.fields))[len(numbers) :]:
        places = np.flatnonzero(vocabulary["field"].to_numpy() == at)
        rows = dict(
            zip(
                vocabulary["value"].take(places).to_pylist(),
                (places + schema.first_rows[-1]).tolist(),
                strict=True,
            )
        )
        categories[field.name] = [rows, schema.first_rows[at] + 1]
    (folder / "features.json").write_text(
        json.dumps({"numbers": [f.name for f in numbers], "categories": categories})
    )
    example = torch.zeros(2, len(numbers)), torch.zeros(2, len(categories), dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):
        names = ["numbers", "ids"]
        axes = {name: {0: "records"} for name in names}
        torch.onnx.export(
            PlainModel(bundle, numbers).eval(),
            example,
            folder / "model.onnx",
            dynamo=False,
            input_names=names,
            dynamic_axes=axes,
        )
    return folder
