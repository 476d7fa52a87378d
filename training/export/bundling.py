"""Writes a trained model's bundle, and proves that it scores as PyTorch does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from safetensors.torch import save

from model_store.bundle import file_names
from model_store.bundle.details import Details, Int8Trial
from model_store.bundle.manifest import Manifest, Probes
from model_store.bundle.reader import Bundle, checksum
from model_store.common.errors import UserError
from model_store.common.files import write_model
from model_store.features import drift
from model_store.features.requests.json import encode_records
from model_store.scoring.runtime import load_graph
from model_store.scoring.scorer import Calibrations, Scorer
from training.common.metrics import auc
from training.data.prepare import Prepared
from training.data.rows import Rows
from training.data.vocabulary import write_vocabulary
from training.export.graph import export_graph, with_lookup
from training.export.probes import add_examples, draw_probes
from training.export.quantisation import quantise
from training.export.report import render_report
from training.models.click_model import ClickModel
from training.models.layers.folding import flush_tiny

_CHECKED_BATCH_SIZES = (1, 2, 7, 1000)
_LOGIT_TOLERANCE = 1e-4
_INT8_AUC_LOSS = 0.0003
_INT8_CALIBRATION_SHIFT = 0.01
_INT8_ROWS = 50_000


def graph_logits(
    graph: onnx.ModelProto, model: ClickModel, rows: Rows, step: int = 512
) -> np.ndarray:
    run = load_graph(graph.SerializeToString(), torch.get_num_threads())
    pieces = (rows.take(slice(first, first + step)) for first in range(0, rows.size, step))
    return np.concatenate([run(model.embed_rows(piece).numpy()) for piece in pieces])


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
    calibrated: Calibrations,
    details: Details,
    say: Callable[[str], None],
) -> onnx.ModelProto | None:
    small = quantise(graph, model.embed_rows(data.train.sample(8192)).numpy())
    if small is None:
        say("This model has no large matrix to quantise, so it stays float32.")
        return None
    rows = data.valid.take(slice(_INT8_ROWS))
    found = data.held["valid"][1].take(slice(_INT8_ROWS))
    happened = [found, *(found.of(each.name) for each in data.schema.outcomes)]
    before, after = (calibrated(graph_logits(each, model, rows)) for each in (graph, small))
    # The worst of the outcomes
    loss = max(
        (auc(old, each) or 0) - (auc(new, each) or 0)
        for old, new, each in zip(before, after, happened, strict=True)
    )
    shift = float(max(after @ found.weights / (before @ found.weights) - 1, key=abs))
    kept = loss <= _INT8_AUC_LOSS and abs(shift) <= _INT8_CALIBRATION_SHIFT
    details.int8 = Int8Trial(kept=kept, auc_loss=loss, calibration_shift=shift)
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
    details: Details,
    say: Callable[[str], None],
) -> Scorer:
    """Returns the bundle loaded as a server would load it."""
    folder.mkdir()
    schema, vocabulary = data.schema, data.vocabulary
    model = model.cpu()
    table = flush_tiny(model.table).numpy()
    graph = export_graph(model.network, model.largest_norm(schema))
    _check_graph(graph, model, data.valid)
    graphs = {
        file_names.GRAPH: graph,
        file_names.LOOKUP_GRAPH: with_lookup(graph, schema, table.shape),
    }

    records = draw_probes(schema, vocabulary)
    ids, slot_weights, _ = encode_records(data.encoder, records)
    rows = Rows(ids, slot_weights, np.zeros(len(ids)), np.ones(len(ids)))
    calibrated = Calibrations(manifest, schema)
    expected = calibrated(model.logits(rows).astype(np.float32))
    probes = Probes(records=records, probabilities=expected.ravel().tolist())
    if manifest.recipe["precision"] == "int8" and (
        small := _try_int8(graph, model, data, calibrated, details, say)
    ):
        graphs[file_names.INT8_GRAPH] = small
        probes.int8_probabilities = calibrated(graph_logits(small, model, rows)).ravel().tolist()

    buckets = drift.bucket_rows(
        schema, vocabulary["field"].to_numpy(), vocabulary["count"].to_numpy()
    )
    arrays = {
        file_names.EMBEDDINGS: table,
        file_names.INDEX: data.encoder.index,
        file_names.DRIFT_BUCKETS: buckets,
        file_names.DRIFT_COUNTS: drift.count_buckets(
            data.train.sample().ids, schema.main_slots, buckets
        ),
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    for name, each in graphs.items():
        (folder / name).write_bytes(each.SerializeToString())
    (folder / file_names.WEIGHTS).write_bytes(save(model.network.state_dict()))
    write_vocabulary(vocabulary, folder / file_names.VOCABULARY)
    add_examples(schema, vocabulary)
    write_model(folder / file_names.SCHEMA, schema, durable=False)
    write_model(folder / file_names.PROBES, probes, durable=False)
    (folder / file_names.REPORT).write_text(
        render_report(manifest, details, schema), encoding="utf-8"
    )
    manifest.details = details.model_dump(mode="json")
    manifest.checksums = {path.name: checksum(path) for path in sorted(folder.iterdir())}
    write_model(folder / file_names.MANIFEST, manifest, durable=False)
    return Scorer(Bundle(folder), threads=torch.get_num_threads())


def amend_bundle(bundle: Bundle, **changes: Any) -> None:
    """Change an unpublished bundle's manifest, and its report to match."""
    manifest = bundle.manifest.model_copy(update=changes)
    report = bundle.path / file_names.REPORT
    report.write_text(render_report(manifest, bundle.details, bundle.schema), encoding="utf-8")
    manifest.checksums[file_names.REPORT] = checksum(report)
    write_model(bundle.path / file_names.MANIFEST, manifest, durable=False)
