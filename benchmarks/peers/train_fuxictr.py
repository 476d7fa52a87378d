"""EDCN on FuxiCTR's layers and training loop; its package ships no models. Prints JSON."""

import json
import sys
import time

import torch
from fuxictr.features import FeatureMap
from fuxictr.preprocess import FeatureProcessor, build_dataset
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr.pytorch.layers import CrossInteraction, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel
from fuxictr.pytorch.torch_utils import seed_everything
from torch import nn

job = json.loads(sys.argv[1])


class Regulation(nn.Module):
    def __init__(self, fields):
        super().__init__()
        self.gates, self.norm = nn.Parameter(torch.ones(fields)), nn.BatchNorm1d(fields * 10)

    def forward(self, flat):
        return self.norm(flat * (self.gates / job["temperature"]).softmax(0).repeat_interleave(10))


class EDCN(BaseModel):
    def __init__(self, feature_map, **settings):
        super().__init__(feature_map, model_id="EDCN", gpu=-1, **settings)
        fields = feature_map.num_fields
        size = fields * 10
        self.embedding_layer = FeatureEmbedding(feature_map, 10)
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [
                    Regulation(fields),
                    Regulation(fields),
                    CrossInteraction(size),
                    MLP_Block(size, [size], dropout_rates=job["dropout"]),
                ]
            )
            for _ in range(3)
        )
        self.output = nn.Linear(3 * size, 1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self.model_to_device()

    def forward(self, inputs):
        mixed, first = self.embedding_layer(self.get_inputs(inputs), flatten_emb=True), None
        for for_cross, for_deep, cross, deep in self.layers:
            regulated = for_cross(mixed)
            first = regulated if first is None else first
            crossed, hidden = regulated + cross(first, regulated), deep(for_deep(mixed))
            mixed = crossed * hidden
        return {
            "y_pred": self.output_activation(self.output(torch.cat([crossed, hidden, mixed], 1)))
        }

    def checkpoint_and_earlystop(self, logs, **more):
        super().checkpoint_and_earlystop(logs, **more)
        self.auc = max(logs["AUC"], getattr(self, "auc", 0))
        self._stop_training |= self.auc >= job["target"]


seed_everything(2021)
columns = [{"name": job["categories"], "active": True, "dtype": "str", "type": "categorical"}]
columns += [
    {
        "name": job["numbers"],
        "active": True,
        "dtype": "float",
        "type": "numeric",
        "fill_na": 0,
        "normalizer": "StandardScaler",
    }
] * bool(job["numbers"])
data = {
    "dataset_id": "data",
    "data_root": job["folder"],
    "data_format": "csv",
    "min_categr_count": 1,
    "feature_cols": columns,
}
data |= {
    "train_data": job["train"],
    "valid_data": job["valid"],
    "label_col": {"name": job["label"], "dtype": "float"},
}
train, valid, _ = build_dataset(FeatureProcessor(**data), **data)
features = FeatureMap("data", f"{job['folder']}/data")
features.load(f"{job['folder']}/data/feature_map.json", {"embedding_dim": 10})
model = EDCN(
    features,
    model_root=job["folder"],
    metrics=["AUC"],
    monitor="AUC",
    verbose=0,
    embedding_regularizer=job["penalty"],
)
loaders = RankDataLoader(
    features,
    "train",
    train,
    valid,
    batch_size=4096,
    shuffle=True,
    data_format="parquet",
    num_workers=job["loaders"],
)
batches, held = loaders.make_iterator()
started = time.perf_counter()
model.fit(batches, job["epochs"], validation_data=held)
print(json.dumps({"fitting": time.perf_counter() - started, "auc": model.auc}))
