"""`ctrserve inspect`: a log's columns or a version's contents, and either as a config."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w
import xxhash

from model_store.bundle import file_names
from model_store.bundle.provenance import describe_provenance
from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.common.text import format_table
from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.values import AS_CATEGORY, LEFT_OUT, MISSING
from model_store.features.schema import Schema
from model_store.features.types.base import Column, Field
from model_store.features.types.sample import USUAL_MARKERS
from model_store.recipe import Recipe, recipe_of
from model_store.registry.summaries import parent_of
from training.data.inference.role_table import Role, format_roles
from training.data.intake import Inputs, arrange, take_in_new
from training.data.log import Log
from training.data.prepare import prepare
from training.data.vocabulary import read_vocabulary
from training.readers.batch import Batch
from training.readers.reading import Reading


class Inspection(NamedTuple):
    text: str
    facts: dict[str, Any]
    config: str
    # Why training would stop, although the columns could be read
    refusal: UserError | None = None


def _as_config(schema: Schema, recipe: Recipe, ignored: list[str]) -> str:
    columns: dict[str, Any] = dict.fromkeys(ignored, "ignore")
    for field in (field for field in schema.fields if not (field.counted or field.is_only_a_key)):
        how = field.model_dump(include=set(Column.model_fields), exclude_defaults=True)
        if how.get("missing") == USUAL_MARKERS:
            del how["missing"]
        columns[field.name] = how if len(how) > 1 else field.type
    found = {"label": schema.label, "impressions": schema.impressions, "time": schema.time or False}
    columns |= {field.name: "ignore" for field in schema.fields if field.is_only_a_key}
    settings = recipe.model_dump(exclude_defaults=True) | found | {"columns": columns}
    if schema.live:
        settings |= {"live": [field.name for field in schema.counted_fields], "user": schema.user}
    return tomli_w.dumps({name: value for name, value in settings.items() if value is not None})


def _count_exactly(log: Log, role: Role, field: Field | None) -> None:
    """Roles are decided on a sample; this covers every row."""

    def count(batch: Batch, _rows: slice) -> tuple[np.ndarray, int]:
        column = batch.column(role.name)
        cells = cells_of([column])
        keys, _, status = (found[:, 0] for found in cells.read(AS_CATEGORY))
        if field:  # It knows its own words for a gap.
            status = cells.read(field.rule, field.gap_keys).status[:, 0]
        gaps = (status == MISSING) | (status == LEFT_OUT)
        unkeyed = pc.unique(column.filter(~gaps & (keys == 0))).to_pylist()  # Arrays, above all
        others = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in unkeyed], np.uint64)
        return np.union1d(keys[~gaps & (keys > 0)], others), int(gaps.sum())

    keys, gaps = zip(*log.map(count), strict=True)
    role.distinct = pc.count_distinct(pa.chunked_array(keys)).as_py()
    role.missing_share = sum(gaps) / log.rows


def inspect_log(inputs: Inputs) -> Inspection:
    """It takes every step that training takes before it fits, and so meets the same errors."""
    recipe = inputs.recipe
    reading = Reading(recipe)
    lines: list[str] = []
    refusal = None
    with tempfile.TemporaryDirectory(prefix="ctrserve-") as name:
        folder = Path(name)
        log, schema, roles, _ = arranged = arrange(inputs, reading, folder, lines.append)
        fields = {field.name: field for field in schema.fields}
        for role in roles:
            _count_exactly(log, role, fields.get(role.name))
        try:
            intake = take_in_new(arranged, inputs, reading, None, folder, lines.append)
            prepare(intake, inputs, folder, lines.append)
        except UserError as error:
            refusal = error
    ignored = [role.name for role in roles if role.role == "ignored"]
    facts = {
        "rows": log.rows,
        "label": schema.label,
        "time": schema.time,
        "columns": list(map(asdict, roles)),
        "notes": reading.notes,
        "error": refusal and str(refusal),
    }
    text = "\n".join([format_roles(roles, schema), *lines, f"{log.rows:,} rows"])
    return Inspection(text, facts, _as_config(schema, recipe, ignored), refusal)


def inspect_version(bundle: Bundle, names: dict[str, str]) -> Inspection:
    schema, manifest = bundle.schema, bundle.manifest
    owners = read_vocabulary(bundle.path / file_names.VOCABULARY)["field"].to_numpy()
    values = np.bincount(owners, minlength=len(schema.fields)).tolist()
    fields: list[dict[str, Any]] = [
        {
            "name": field.name,
            "type": field.type,
            "rows": field.own_rows + count,
            "importance": bundle.details.importance[field.name],
        }
        for field, count in zip(schema.fields, values, strict=True)
    ]
    interactions = bundle.details.architecture.interactions
    table = [[f["name"], f["type"], f"{f['rows']:,}", f"{f['importance']:.4f}"] for f in fields]
    lines = [f"{bundle.version}: {manifest.model}; report: {bundle.path / file_names.REPORT}"]
    lines += describe_provenance(bundle, names)
    lines.append(format_table([["field", "type", "embedding rows", "importance"], *table]))
    if interactions is not None:
        lines += [
            f"Kept interactions: {len(interactions)}",
            format_table([["", " x ".join(names)] for names in interactions]),
        ]
    facts = {
        "version": bundle.version,
        "id": bundle.id,
        "model": manifest.model,
        "parent": parent_of(bundle, names),
        **manifest.model_dump(
            mode="json", include={"lineage", "gate", "promoted_from", "outcomes"}
        ),
        "fields": fields,
        "interactions": interactions,
    }
    return Inspection(
        "\n".join(lines),
        facts | {"metrics": manifest.metrics},
        _as_config(schema, recipe_of(bundle), []),
    )
