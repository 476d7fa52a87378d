"""The versions that a worker serves, and which one a request goes to."""

import random
import zlib
from dataclasses import dataclass

from model_store.common.names import fold_name
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.parts import Part
from model_store.registry.state import Serving
from service.scoring.loaded_version import LoadedVersion


@dataclass(frozen=True)
class ServedVersions:
    """Replaced whole at a swap. A request keeps the one that it began with."""

    serving: Serving
    active: LoadedVersion
    canary: LoadedVersion | None = None
    shadow: LoadedVersion | None = None

    def goes_to_canary(self, first: Part | None) -> bool:
        """With a sticky field, its value in the first record decides, alike on every replica."""
        canary = self.serving.canary
        assert canary
        names = [fold_name(field.name) for field in self.active.schema.fields]
        if first and canary.sticky_field and (name := fold_name(canary.sticky_field)) in names:
            keys = first.cut([first]).cells.column(names.index(name)).read(AS_CATEGORY).keys
            if key := int(keys[0, 0]):
                # The version moves the cut, so that the same users are not in every trial.
                return (key + zlib.crc32(canary.version.encode())) % 2**32 < canary.share * 2**32
        return random.random() < canary.share
