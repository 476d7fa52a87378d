"""Opening and verifying a bundle."""

import json
import mmap
from functools import cached_property
from pathlib import Path

import xxhash
from pydantic import ValidationError

from model_store.bundle import file_names
from model_store.bundle.details import Details
from model_store.bundle.manifest import EXTENDED_FORMAT, FORMAT, Manifest
from model_store.common.errors import BadBundle, describe_invalid
from model_store.common.names import JOINED_LABEL
from model_store.features.schema import Schema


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
            manifest = json.loads((path / file_names.MANIFEST).read_bytes())
            if (found := manifest["format"]) not in (FORMAT, EXTENDED_FORMAT):
                raise self.refusal(
                    f"it has format {found}, and this ctrserve reads up to {EXTENDED_FORMAT}"
                )
            self.manifest = Manifest.model_validate(manifest)
            self.schema = Schema.model_validate_json((path / file_names.SCHEMA).read_bytes())
        except ValidationError as error:
            raise self.refusal(f"its {error.title} is damaged: {describe_invalid(error)}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self.refusal(f"its manifest or schema cannot be read: {error}") from None

    @cached_property
    def id(self) -> str:
        """The same for the same model in any store."""
        names = file_names.SCHEMA, file_names.EMBEDDINGS, file_names.WEIGHTS
        calibration = self.manifest.calibration
        content = [*map(self.manifest.checksums.get, names), calibration.scale, calibration.shift]
        return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())

    @property
    def outcome(self) -> str | None:
        """The label that it predicts, if that is known."""
        label = self.manifest.lineage.outcome or self.schema.label
        return self.manifest.recipe.get("label") if label == JOINED_LABEL else label

    @cached_property
    def details(self) -> Details:
        try:
            return Details.model_validate(self.manifest.details)
        except ValidationError as error:
            raise self.refusal(f"its details are damaged: {describe_invalid(error)}") from None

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
