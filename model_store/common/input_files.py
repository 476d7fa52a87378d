"""Finding log files: on the command line anywhere, for a retrain job only in the data folder."""

import glob
from collections.abc import Iterable
from pathlib import Path

from model_store.common.errors import UserError, quoted

# Room for the largest record that a request can hold.
MAX_JSON_LINE_BYTES = 32 << 20


def find_files(names: Iterable[str | Path]) -> list[Path]:
    """The files that paths, folders and globs name, each once."""
    files: dict[Path, Path] = {}
    for name in map(str, names):
        matches = [name] if Path(name).exists() else glob.glob(name, recursive=True)  # noqa: PTH207
        found = [file for match in sorted(matches) for file in _files_under(Path(match))]
        if not found:
            raise UserError(f"No file found at {name}.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is not a regular file; save the log to one first.")
        return [path]
    # Spark and Hadoop leave _SUCCESS and .crc files beside their output.
    children = (child for child in sorted(path.iterdir()) if child.name[0] not in "._")
    return [file for child in children for file in _files_under(child)]


def files_within(folder: Path | None, names: list[str]) -> list[Path]:
    if folder is None:
        raise UserError("No data folder is configured; set CTRSERVE_DATA_DIR or upload the log.")
    folder = folder.resolve()
    files: list[Path] = []
    for name in names:
        # One answer for both cases, so that it tells nothing of what lies outside.
        refusal = UserError(f"{quoted(name)} names no file inside the data folder.")
        try:
            if not name or ".." in Path(name).parts or not (folder / name).is_relative_to(folder):
                raise refusal
            found = [file.resolve() for file in find_files([folder / name])]
        except (UserError, OSError, ValueError):
            raise refusal from None
        if not all(file.is_relative_to(folder) for file in found):
            raise refusal
        files += found
    return list(dict.fromkeys(files))
