"""`ctrserve export`: one ONNX file, from ids to probabilities, that carries its vocabulary."""

import json
import re
from pathlib import Path

import numpy as np
import onnx

from model_store.bundle import reader as files
from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.common.files import replacing
from model_store.features.cells.normalising import normal_text
from training.data.vocabulary import read_vocabulary
from training.export.graph import self_contained


def _describe_fields(bundle: Bundle) -> list[dict[str, object]]:
    schema, vocabulary = bundle.schema, read_vocabulary(bundle.path / files.VOCABULARY)
    owners, first_value = vocabulary["field"].to_numpy(), schema.first_rows[-1]
    fields = []
    for at, (field, slot, row) in enumerate(
        zip(schema.fields, schema.first_slots, schema.first_rows, strict=False)
    ):
        described = field.model_dump(exclude_defaults=True, exclude={"example", "column"})
        described |= {"first_slot": slot, "slots": field.slots, "first_row": row}
        if field.has_vocabulary and not field.shares:
            places = np.flatnonzero(owners == at)
            texts = map(canonical_text, vocabulary["value"].take(places).to_pylist())
            described["vocabulary"] = dict(zip(texts, (first_value + places).tolist(), strict=True))
        fields.append(described)
    return fields


def canonical_text(value: str) -> str:
    """The plainest of the spellings that share a stored value's key."""
    value = normal_text(value).strip("".join(map(chr, range(33))))
    if value.lower() in ("true", "false"):
        return value.lower()
    return re.sub(r"^(-?(0|[1-9]\d*))\.0+$", r"\1", value)


def export_standalone(bundle: Bundle, path: Path) -> None:
    bundle.verify()
    table = np.load(bundle.path / files.EMBEDDINGS, mmap_mode="r")
    fields = json.dumps(_describe_fields(bundle))
    if table.nbytes + len(fields) > 0.95 * onnx.checker.MAXIMUM_PROTOBUF:
        raise UserError("One ONNX file holds at most 2 GB; train with a lower max_values or width.")
    model = self_contained(
        onnx.load(bundle.path / files.LOOKUP_GRAPH), table, bundle.manifest.calibration
    )
    onnx.helper.set_model_props(model, {"version": bundle.version, "fields": fields})
    with replacing(path) as file:
        file.write(model.SerializeToString())
