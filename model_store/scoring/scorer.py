"""A loaded and verified bundle that turns encoded records into probabilities."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_store.bundle import file_names
from model_store.bundle.manifest import Calibration, Manifest, Probes
from model_store.bundle.reader import Bundle
from model_store.common.compiled import DoubleMatrix, Doubles, Float, FloatMatrix, kernel
from model_store.common.errors import UserError
from model_store.features.encoder import Encoded, Encoder
from model_store.features.requests.json import encode_records
from model_store.features.requests.limits import BATCH_RECORDS
from model_store.features.schema import Schema
from model_store.scoring.bound_graph import BoundGraph
from model_store.scoring.embeddings import Fetched, gather
from model_store.scoring.runtime import Device, load_graph

# Keeps every probability strictly between 0 and 1, even for a client that reads float32.
MAX_LOGIT = 16.0
_PROBE_TOLERANCE = 1e-3  # In logits, so that it means the same at any click rate.
_MAPPED = (file_names.EMBEDDINGS, file_names.INDEX, file_names.DRIFT_BUCKETS)

Embedded = tuple[NDArray[Any], ...]


@kernel
def _sigmoid(logits: Doubles, scale: Float, shift: Float) -> Doubles:
    served: Doubles = np.minimum(np.maximum(logits * scale + shift, -MAX_LOGIT), MAX_LOGIT)
    probabilities: Doubles = 1 / (1 + np.exp(-served))
    return probabilities


def to_probabilities(logits: NDArray[Any], calibration: Calibration) -> Doubles:
    """In float64, in which the logit can still be read back near 0 and 1."""
    return _sigmoid(logits.astype(np.float64), calibration.scale, calibration.shift)


@kernel
def _calibrated(logits: FloatMatrix, settings: DoubleMatrix) -> DoubleMatrix:
    scores = np.empty((len(settings), len(logits)))
    for at, (scale, shift, after_click) in enumerate(settings):
        scores[at] = _sigmoid(logits[:, at].astype(np.float64), scale, shift)
        if after_click:
            scores[at] *= scores[0]
    return scores


class Calibrations:
    """From a graph's logits to probabilities (outcomes, records), with the click's first."""

    def __init__(self, manifest: Manifest, schema: Schema) -> None:
        pairs = [(manifest.calibration, False)]
        pairs += [(manifest.outcomes[o.name].calibration, o.after_click) for o in schema.outcomes]
        self.settings = np.array([[each.scale, each.shift, flag] for each, flag in pairs])

    def __call__(self, logits: NDArray[np.float32]) -> DoubleMatrix:
        return _calibrated(logits.reshape(-1, len(self.settings)), self.settings)


def sigmoid(logits: NDArray[Any]) -> Doubles:
    return _sigmoid(logits.astype(np.float64), 1.0, 0.0)


def to_logits(probabilities: Doubles) -> Doubles:
    return np.log(probabilities) - np.log1p(-probabilities)


def _stamp(path: Path) -> tuple[int, ...]:
    """Its inode, then what a write changes."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Scorer:
    def __init__(self, bundle: Bundle, device: Device = "cpu", threads: int = 1) -> None:
        """Check the bundle's files, load it and replay its probes, which also warms it."""
        self._stamps = {name: _stamp(bundle.path / name) for name in _MAPPED}
        bundle.verify()
        self.bundle = bundle
        self.version = bundle.version
        self.device = device
        self.precision = "float32"
        self.refused_int8 = False
        self._first_slots = np.array(bundle.schema.first_slots)
        self.batch_limit = BATCH_RECORDS * threads
        self._on_device: BoundGraph | None = None
        try:
            self._calibrated = Calibrations(bundle.manifest, bundle.schema)
            self.table = self.mapped(file_names.EMBEDDINGS)
            self.encoder = Encoder(bundle.schema, self.mapped(file_names.INDEX))
            self._load_graph(device, threads)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise bundle.refusal(str(error).rstrip(".")) from None

    def changed_file(self) -> str | None:
        """A file that has been written to since it was mapped. One that was replaced is no harm."""
        for name, before in self._stamps.items():
            if (now := _stamp(self.bundle.path / name)) != before and now[:1] == before[:1]:
                return name
        return None

    def mapped(self, name: str) -> NDArray[Any]:
        """An array of the bundle, in memory that every process shares."""
        return np.asarray(np.load(self.bundle.path / name, mmap_mode="r"))

    def _load_graph(self, device: Device, threads: int) -> None:
        path = self.bundle.path
        probes = Probes.model_validate_json((path / file_names.PROBES).read_bytes())
        encoded = encode_records(self.encoder, probes.records)

        def gap(expected: list[float]) -> float:
            found = self.score_all(encoded).ravel()
            return float(np.abs(to_logits(found) - to_logits(np.array(expected))).max())

        if device == "cuda":
            graph = (path / file_names.LOOKUP_GRAPH).read_bytes()
            self._on_device = BoundGraph(graph, self.table, encoded.ids.shape[1], device)
            self.batch_limit = self._on_device.most_records
        else:
            if probes.int8_probabilities:
                self._run = load_graph(path / file_names.INT8_GRAPH, threads)
                if gap(probes.int8_probabilities) <= _PROBE_TOLERANCE:
                    self.precision = "int8"
                    return
                self.refused_int8 = True
            self._run = load_graph(path / file_names.GRAPH, threads)
        if not (found := gap(probes.probabilities)) <= _PROBE_TOLERANCE:
            raise UserError(f"its probe records score {found:.2g} logits from what was recorded")

    def embed(self, encoded: Encoded, fetched: Fetched | None = None) -> Embedded:
        """What `infer` takes. On CUDA the lookup is a part of the graph."""
        if self._on_device:
            return encoded.ids, encoded.slot_weights
        ids, rows = fetched or (encoded.ids, self.table)
        return (gather(self.table, ids, rows, encoded.slot_weights, self._first_slots),)

    def infer(self, embedded: Embedded) -> DoubleMatrix:
        """(outcomes, records), with the click's first. For at most `batch_limit` records."""
        run: Callable[..., NDArray[np.float32]] = self._on_device or self._run
        return self._calibrated(run(*embedded))

    def score_all(self, encoded: Encoded) -> DoubleMatrix:
        """As `infer`, for any number of records."""
        step = self.batch_limit
        pieces = (
            Encoded._make(array[at : at + step] for array in encoded)
            for at in range(0, len(encoded.ids), step)
        )
        none = np.empty((1 + len(self.bundle.schema.outcomes), 0))
        return np.hstack([none, *(self.infer(self.embed(piece)) for piece in pieces)])

    def score(self, encoded: Encoded) -> Doubles:
        """The click's probabilities."""
        return np.asarray(self.score_all(encoded)[0])
