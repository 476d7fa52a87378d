"""What a warehouse's folders say: which files hold rows, and the columns in their names."""

from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import msgspec
import pyarrow as pa

from model_store.common.errors import UserError
from model_store.common.names import fold_name, name_words
from training.readers.batch import Batch
from training.readers.reading import Reading

_SIDE_NAMES = {"schema", "manifest", "metadata", "readme", "license"}
_SIDE_SUFFIXES = (".avsc", ".crc", ".md", ".md5", ".metadata", ".sha256", ".sql", ".toml", ".yaml")
_UNFINISHED_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata"}
_DATA_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def _is_side_file(path: Path) -> bool:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    is_named = _SIDE_NAMES.intersection(name_words(path.name)) and not suffixes & _DATA_SUFFIXES
    if _UNFINISHED_FOLDERS.intersection(path.parts):
        return True
    return bool(is_named) or path.name.lower().endswith((*_SIDE_SUFFIXES, "$folder$"))


def _is_plain_delta(table: Path, files: list[Path]) -> bool:
    """Whether its log has only ever added files, and these among them."""
    commits = sorted((table / "_delta_log").glob("*.json"))
    if not commits or commits[0].stem.strip("0"):
        return False
    added = set()
    for commit in commits:
        for line in commit.read_bytes().splitlines():
            try:
                action = msgspec.json.decode(line)
            except msgspec.DecodeError:
                return False
            if "remove" in action or b"delta.columnMapping" in line:
                return False
            added.add(Path(unquote(action.get("add", {}).get("path", ""))).name)
    return added >= {file.name for file in files}


def _table_format(folder: Path, files: list[Path]) -> str | None:
    if (folder / "_delta_log").is_dir():
        return None if _is_plain_delta(folder, files) else "a Delta"
    if (folder / ".hoodie").is_dir():
        return "a Hudi"
    return "an Iceberg" if any(folder.glob("metadata/*.metadata.json")) else None


def data_files(paths: list[Path], reading: Reading) -> list[Path]:
    """Without schemas, manifests and the like, unless there is nothing else."""
    kept = [path for path in paths if not _is_side_file(path)] or paths
    by_folder = defaultdict(list)
    for path in kept:
        for folder in path.absolute().parents:
            by_folder[folder].append(path)
    for folder, files in by_folder.items():
        if len(files) > 1 and (kind := _table_format(folder, files)):
            raise UserError(
                f"{folder} is {kind} table, whose files include rows that have been replaced or "
                "deleted. Export its current rows as plain Parquet."
            )
    for path in sorted(set(paths) - set(kept)):
        reading.skip_file(path)
    return kept


def with_partitions(batch: Batch) -> Batch:
    """Add a column for each `key=value` folder directly above the file, as Hive and Spark do."""
    table = batch.table
    for folder in takewhile(lambda each: "=" in each.name[1:], batch.path.absolute().parents):
        name, value = map(unquote, folder.name.split("=", 1))
        if fold_name(name) not in map(fold_name, table.column_names):
            value = "" if value == _NO_PARTITION else value
            table = table.append_column(name, pa.repeat(value, len(batch)))
    return batch if table is batch.table else replace(batch, table=table)
