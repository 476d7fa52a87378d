"""The versions that a worker serves, and which one a request goes to."""

import random
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from model_store.common.names import fold_name
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.requests.parts import Part
from model_store.registry.state import Serving
from service.scoring.loaded_version import LoadedVersion


@dataclass(frozen=True)
class ServedVersions:
    """Replaced whole at a swap. A request keeps the one that it began with."""

    serving: Serving
    active: LoadedVersion
    canary: LoadedVersion | None = None
    shadow: LoadedVersion | None = None

    @property
    def versions(self) -> list[LoadedVersion]:
        return [each for each in (self.active, self.canary, self.shadow) if each]

    @cached_property
    def sticky_column(self) -> int | None:
        canary = self.serving.canary
        names = [fold_name(field.name) for field in self.active.schema.fields]
        if canary and canary.sticky_field and (name := fold_name(canary.sticky_field)) in names:
            return names.index(name)
        return None

    def goes_to_canary(self, parts: Iterable[Part]) -> bool:
        """With a sticky field, its value in the first record decides, alike on every replica."""
        canary = self.serving.canary
        assert canary
        if (first := next(iter(parts), None)) and self.sticky_column is not None:
            cells = first.cut([first]).record_cells.column(self.sticky_column)
            if key := int(cells.read(AS_CATEGORY).keys[0, 0]):
                # The version moves the cut, so that the same users are not in every trial.
                return (key + zlib.crc32(canary.version.encode())) % 2**32 < canary.share * 2**32
        return random.random() < canary.share
