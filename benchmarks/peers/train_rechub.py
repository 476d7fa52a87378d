"""torch-rechub's EDCN, with numbers binned as its own examples do. Prints JSON."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models.ranking import EDCN
from torch_rechub.trainers import CTRTrainer
from torch_rechub.utils.data import DataGenerator

job = json.loads(sys.argv[1])
Path(job["folder"]).mkdir(exist_ok=True)
train, valid = pd.read_csv(job["train"]), pd.read_csv(job["valid"])
rows = pd.concat([train, valid], ignore_index=True)
labels = rows.pop(job["label"])
rows[job["numbers"]] = np.floor(np.log1p(rows[job["numbers"]].fillna(0)) ** 2)
rows = rows.apply(lambda column: column.factorize()[0])
model = EDCN(
    [SparseFeature(name, int(rows[name].max()) + 1, 10) for name in rows],
    3,
    {"dropout": job["dropout"]},
)
cut = len(train)
held = {"x_val": rows[cut:], "y_val": labels[cut:], "x_test": rows[cut:], "y_test": labels[cut:]}
columns = lambda frame: {name: frame[name].to_numpy() for name in frame}  # noqa: E731
held = {key: columns(value) if key[0] == "x" else value.to_numpy() for key, value in held.items()}
batches, checks, _ = DataGenerator(
    columns(rows[:cut]), labels[:cut].to_numpy()
).generate_dataloader(**held, batch_size=4096)
trainer = CTRTrainer(model, n_epoch=job["epochs"], model_path=job["folder"])
started = time.perf_counter()
trainer.fit(batches, checks)
print(json.dumps({"fitting": time.perf_counter() - started, "auc": trainer.early_stopper.best_auc}))
