"""The bundle: one model version as an immutable folder. docs/bundle.md describes the format."""

import json
import mmap
from datetime import datetime
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError

from model_store.common.errors import BadBundle, describe_invalid
from model_store.features.schema import Schema, Strict
from model_store.recipe import Recipe

FORMAT = 1
MANIFEST = "manifest.json"
SCHEMA = "schema.json"
VOCABULARY = "vocabulary.arrow"
INDEX = "index.npy"
EMBEDDINGS = "embeddings.npy"
GRAPH = "model.onnx"
INT8_GRAPH = "model-int8.onnx"
LOOKUP_GRAPH = "model-lookup.onnx"
DRIFT_BUCKETS = "drift-buckets.npy"
DRIFT_COUNTS = "drift-counts.npy"
WEIGHTS = "weights.safetensors"
PROBES = "probes.json"
FITTED = "fitted.npy"
REPORT = "report.html"

Metrics = dict[str, float | int | None]


class Calibration(Strict):
    """The served logit is scale * (the graph's logit) + shift."""

    scale: float
    shift: float


class Lineage(Strict):
    """What this version and its ancestors have seen, so that a gate can find rows they have not."""

    parent: str | None = None
    hashed_columns: list[str]
    reserved: bool
    seen_until: float | None = None


class Manifest(Strict):
    format: int = FORMAT
    created: datetime
    synthetic: bool = False
    job: str | None = None
    model: str
    recipe: Recipe
    lineage: Lineage
    fingerprint: str
    calibration: Calibration
    metrics: dict[str, Metrics]
    details: dict[str, Any] = {}
    checksums: dict[str, str] = {}


class Probes(Strict):
    records: list[dict[str, Any]]
    probabilities: list[float]
    int8_probabilities: list[float] | None = None


def checksum(path: Path) -> str:
    """XXH3 finds damage at a tenth of SHA-256's cost, which a serving worker pays at each swap."""
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return xxhash.xxh3_128_hexdigest(b"")
    # In one call, which releases the GIL throughout.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return xxhash.xxh3_128_hexdigest(content)


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = path.name
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if (found := manifest["format"]) != FORMAT:
                raise self.refusal(f"it has format {found}, and this ctrserve reads {FORMAT}")
            self.manifest = Manifest.model_validate(manifest)
            self.schema = Schema.model_validate_json((path / SCHEMA).read_bytes())
        except ValidationError as error:
            raise self.refusal(f"its {error.title} is damaged: {describe_invalid(error)}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self.refusal(f"its manifest or schema cannot be read: {error}") from None

    def refusal(self, cause: str) -> BadBundle:
        return BadBundle(f"Cannot load {self.version}: {cause}.")

    def verify(self) -> None:
        for name, expected in self.manifest.checksums.items():
            try:
                found = checksum(self.path / name)
            except OSError as error:
                raise self.refusal(f"{name} cannot be read: {error.strerror}") from None
            if found != expected:
                raise self.refusal(f"{name} is damaged: its checksum differs from the manifest's")
