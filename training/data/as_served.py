"""Files' rows with all that the service would add to them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from model_store.bundle.reader import Bundle
from model_store.recipe import Recipe
from model_store.registry.store import Store

if TYPE_CHECKING:
    from training.data.memory.recalling import Recaller


@contextmanager
def recalling(
    store: Store, bundle: Bundle, paths: list[Path], described: Recipe
) -> Iterator["Recaller | None"]:
    """None for a version without tables or counters, which then never waits for their code."""
    if not bundle.schema.recalls:
        yield None
        return
    from training.data.memory.for_versions import recaller_for_files

    with tempfile.TemporaryDirectory(prefix="ctrserve-") as folder:
        yield recaller_for_files(store, bundle, paths, described, Path(folder, "counting"))
