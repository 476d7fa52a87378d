"""`ctrserve export`: one ONNX file, from ids to probabilities, that carries its vocabulary."""

import json
from pathlib import Path

import numpy as np
import onnx

from model_store.bundle import file_names
from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.common.files import replacing
from model_store.features.cells.from_arrow import cells_of, texts_of
from model_store.features.cells.values import Cells, spell_categories
from training.data.vocabulary import read_vocabulary
from training.export.graph import self_contained


def _describe_fields(bundle: Bundle) -> list[dict[str, object]]:
    schema = bundle.schema
    vocabulary = read_vocabulary(bundle.path / file_names.VOCABULARY)
    owners = vocabulary["field"].to_numpy()
    fields = []
    for field, place in zip(schema.fields, schema.places, strict=True):
        described = field.model_dump(exclude_defaults=True, exclude={"example", "column"})
        described |= {
            "first_slot": place.first_slot,
            "slots": field.slots,
            "first_row": place.missing_row,
        }
        if field.has_vocabulary and not field.shares:
            own = np.flatnonzero(owners == place.column)
            stored = cells_of([vocabulary["value"].take(own).combine_chunks()])
            texts = texts_of(Cells(*spell_categories(*stored))).to_pylist()
            described["vocabulary"] = dict(
                zip(texts, (schema.first_rows[-1] + own).tolist(), strict=True)
            )
        fields.append(described)
    return fields


def export_standalone(bundle: Bundle, path: Path) -> None:
    bundle.verify()
    table = np.load(bundle.path / file_names.EMBEDDINGS, mmap_mode="r")
    fields = json.dumps(_describe_fields(bundle))
    if table.nbytes + len(fields) > 0.95 * onnx.checker.MAXIMUM_PROTOBUF:
        raise UserError("One ONNX file holds at most 2 GB; train with a lower max_values or width.")
    model = self_contained(onnx.load(bundle.path / file_names.LOOKUP_GRAPH), table, bundle)
    onnx.helper.set_model_props(model, {"version": bundle.version, "fields": fields})
    with replacing(path) as file:
        file.write(model.SerializeToString())
