"""A damaged file is moved aside and named, so that it costs only what it held."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from model_store.registry.paths import StorePaths


def damaged_path(paths: StorePaths, path: Path, detail: str = "") -> Path:
    """Where to keep it. Only the owner may read that folder, since logs hold users' features."""
    paths.damaged.mkdir(mode=0o700, exist_ok=True)
    name = "-".join(path.relative_to(paths.shared).parts)
    return paths.damaged / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{name}{detail}"


def move_aside(paths: StorePaths, path: Path, cause: str) -> None:
    import structlog  # Slow to import, and most commands log nothing else

    with suppress(OSError):  # Another process was first, or the store is read-only.
        kept = path.rename(damaged_path(paths, path))
        log = structlog.get_logger()
        log.error("set a damaged file aside", file=str(path), kept=str(kept), cause=cause)


@contextmanager
def aside_if_damaged(paths: StorePaths, path: Path) -> Iterator[None]:
    """For reading a JSON file. One that is whole may be a later release's, so it stays."""
    try:
        yield
    except ValidationError as error:
        if error.errors()[0]["type"] == "json_invalid":
            move_aside(paths, path, "it is not valid JSON")
