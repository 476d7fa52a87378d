"""Writes a trained model's bundle, and proves that it scores as PyTorch does."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save

from model_store.bundle import reader as files
from model_store.bundle.reader import Bundle, Manifest, Probes
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.common.files import write_model
from model_store.features import drift
from model_store.scoring.runtime import load_graph
from model_store.scoring.scorer import Scorer, encode_records, to_probabilities
from training.common.metrics import summarise
from training.data.prepare import Prepared
from training.data.rows import Rows
from training.data.vocabulary import write_vocabulary
from training.export.graph import export_graph, with_lookup
from training.export.probes import add_examples, draw_probes
from training.export.quantisation import quantise
from training.export.report import render_report
from training.models.click_model import Architecture, ClickModel
from training.models.layers.folding import flush_tiny

_CHECKED_BATCH_SIZES = (1, 2, 7, 1000)
_LOGIT_TOLERANCE = 1e-4
_INT8_AUC_LOSS = 0.0003
_INT8_CALIBRATION_SHIFT = 0.01
_INT8_ROWS = 50_000


def load_model(bundle: Bundle) -> ClickModel:
    table = torch.from_numpy(np.load(bundle.path / files.EMBEDDINGS))
    model = ClickModel(Architecture(**bundle.manifest.details["architecture"]), bundle.schema, 0, 1)
    model.network.load_state_dict(load_file(bundle.path / files.WEIGHTS))
    model.table = table
    return model.eval()


def graph_logits(graph: onnx.ModelProto, model: ClickModel, rows: Rows, step: int = 512) -> Doubles:
    run = load_graph(graph.SerializeToString(), torch.get_num_threads())
    pieces = (rows.take(slice(first, first + step)) for first in range(0, rows.size, step))
    return np.concatenate([run(model.embed_rows(piece).numpy()) for piece in pieces]).astype(
        np.float64
    )


def _check_graph(graph: onnx.ModelProto, model: ClickModel, rows: Rows) -> None:
    for size in _CHECKED_BATCH_SIZES:
        some = rows.take(np.arange(max(size, 14)) % rows.size)
        expected = model.logits(some, as_trained=True)
        gaps = np.abs(graph_logits(graph, model, some, size) - expected) / np.maximum(
            np.abs(expected) / 10, 1
        )
        if not gaps.max() <= _LOGIT_TOLERANCE:
            raise UserError(
                f"The ONNX graph differs from PyTorch by {gaps.max():.2g} logits at batch size "
                f"{size}, so nothing was published. A lower learning rate gives tamer weights."
            )


def _try_int8(
    graph: onnx.ModelProto,
    model: ClickModel,
    data: Prepared,
    manifest: Manifest,
    say: Callable[[str], None],
) -> onnx.ModelProto | None:
    small = quantise(graph, model.embed_rows(data.train.sample(8192)).numpy())
    if small is None:
        say("This model has no large matrix to quantise, so it stays float32.")
        return None
    rows = data.valid.take(slice(_INT8_ROWS))
    before, after = (
        summarise(
            to_probabilities(graph_logits(each, model, rows), manifest.calibration), rows.outcomes
        )
        for each in (graph, small)
    )
    loss = (before["auc"] or 0) - (after["auc"] or 0)
    shift = (after["predicted_over_observed"] or 1) / (before["predicted_over_observed"] or 1) - 1
    kept = loss <= _INT8_AUC_LOSS and abs(shift) <= _INT8_CALIBRATION_SHIFT
    manifest.details["int8"] = {"kept": kept, "auc_loss": loss, "calibration_shift": shift}
    verdict = "kept" if kept else "dropped, so the version serves float32"
    say(
        f"Int8 moves validation AUC by {-loss:+.5f} and predicted clicks by {shift:+.2%}: "
        f"{verdict}."
    )
    return small if kept else None


def write_bundle(
    folder: Path,
    model: ClickModel,
    data: Prepared,
    manifest: Manifest,
    fitted: NDArray[np.uint64],
    say: Callable[[str], None],
) -> Scorer:
    """Returns the bundle loaded as a server would load it."""
    folder.mkdir()
    schema, vocabulary, model = data.schema, data.vocabulary, model.cpu()
    table = flush_tiny(model.table).numpy()
    graph = export_graph(model.network, model.largest_norm(schema))
    _check_graph(graph, model, data.valid)
    graphs = {files.GRAPH: graph, files.LOOKUP_GRAPH: with_lookup(graph, schema, table.shape)}

    records = draw_probes(schema, vocabulary)
    ids, weights, _ = encode_records(data.encoder, records)
    rows = Rows(ids, weights, np.zeros(len(ids)), np.ones(len(ids)))
    probes = Probes(
        records=records,
        probabilities=to_probabilities(model.logits(rows), manifest.calibration).tolist(),
    )
    if manifest.recipe.precision == "int8" and (
        small := _try_int8(graph, model, data, manifest, say)
    ):
        graphs[files.INT8_GRAPH] = small
        probes.int8_probabilities = to_probabilities(
            graph_logits(small, model, rows), manifest.calibration
        ).tolist()

    buckets = drift.bucket_rows(
        schema, vocabulary["field"].to_numpy(), vocabulary["count"].to_numpy()
    )
    arrays = {
        files.EMBEDDINGS: table,
        files.INDEX: data.encoder.index,
        files.FITTED: fitted,
        files.DRIFT_BUCKETS: buckets,
        files.DRIFT_COUNTS: drift.count_buckets(
            data.train.sample().ids, drift.telling_slots(schema), buckets
        ),
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    for name, each in graphs.items():
        (folder / name).write_bytes(each.SerializeToString())
    (folder / files.WEIGHTS).write_bytes(save(model.network.state_dict()))
    write_vocabulary(vocabulary, folder / files.VOCABULARY)
    add_examples(schema, vocabulary)
    write_model(folder / files.SCHEMA, schema, durable=False)
    write_model(folder / files.PROBES, probes, durable=False)
    (folder / files.REPORT).write_text(render_report(manifest, schema), encoding="utf-8")
    manifest.checksums = {path.name: files.checksum(path) for path in sorted(folder.iterdir())}
    write_model(folder / files.MANIFEST, manifest, durable=False)
    return Scorer(Bundle(folder), threads=torch.get_num_threads())
