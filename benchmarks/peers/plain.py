"""What every serving peer runs: dictionaries, then the plain ONNX export."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime

FOLDER, PORT = Path(os.environ["MODEL_FOLDER"]), int(os.environ["PORT"])


class PlainScorer:
    def __init__(self):
        features = json.loads((FOLDER / "features.json").read_text())
        self.numbers = features["numbers"]
        self.categories = [
            (name, rows.get, unseen) for name, (rows, unseen) in features["categories"].items()
        ]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(FOLDER / "model.onnx", options)

    def score(self, records):
        numbers = np.array(
            [[record[name] for name in self.numbers] for record in records], np.float32
        )
        ids = np.array(
            [
                [find(record[name], unseen) for name, find, unseen in self.categories]
                for record in records
            ]
        )
        return self.session.run(None, {"numbers": np.arcsinh(numbers), "ids": ids})[0].tolist()

    def score_requests(self, requests):
        """One run for all the requests, and each one's scores."""
        groups = [[(r.get("context") or {}) | record for record in r["records"]] for r in requests]
        scores = iter(self.score([record for group in groups for record in group]))
        return [[next(scores) for _ in group] for group in groups]
