"""libsvm and libffm: a label, then `index:value` or `field:index:value` for each feature."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from model_store.features.respelling import Record
from training.readers.batch import Batch
from training.readers.reading import Reading, SparseLayout
from training.readers.records import in_batches, parse_lines
from training.readers.source import Source

SPARSE_LINE = re.compile(r"[+-]?[\d.]+([ \t]+(qid:\S+|(\d+:){1,2}[\d.eE+-]+))+\s*(#.*)?")
LIST, QUERY = "features", "qid"
_MOST_POSITIONS = 1000
_MOST_NUMBERS = 200
_COMMON_SHARE = 0.1


def _split(line: str) -> tuple[Record, list[str]]:
    label, *tokens = line.partition("#")[0].split()
    if tokens and tokens[0].startswith("qid:"):
        return {"label": label, QUERY: tokens[0].removeprefix("qid:")}, tokens[1:]
    return {"label": label}, tokens


def _features(tokens: list[str], positions: int | None) -> Iterator[tuple[str, str, str]]:
    """Each one's column, index and value."""
    for position, token in enumerate(tokens):
        parts = token.split(":")
        if len(parts) == 3:
            yield "f" + parts[0], parts[1], parts[2]
        else:
            index, value = parts
            yield f"f{position}" if positions else LIST, index, value


def _find_numbers(lines: list[list[str]], positions: int | None) -> frozenset[str]:
    """A field that always has one index, and real values, is a number. So is a common index."""
    indexes = defaultdict(set)
    uses: Counter[str] = Counter()
    real = set()
    for tokens in lines:
        with suppress(ValueError):  # Reading the line will name it.
            for name, index, value in _features(tokens, positions):
                name = f"x{index}" if name == LIST else name
                indexes[name].add(index)
                uses[name] += 1
                if float(value) != 1:
                    real.add(name)
    fields = {name for name in real if name[0] == "f" and len(indexes[name]) == 1}
    common = {name for name in real if name[0] == "x" and uses[name] >= _COMMON_SHARE * len(lines)}
    return frozenset(fields | common if len(common) <= _MOST_NUMBERS else fields)


def _find_layout(head_lines: list[str], reading: Reading) -> SparseLayout:
    lines = [_split(line)[1] for line in head_lines]
    is_libsvm = all(token.count(":") == 1 for token in lines[0])
    if schema := reading.schema:
        has_list = any(re.fullmatch(rf"{LIST}|x\d+", field.name) for field in schema.fields)
        numbers = frozenset(field.name for field in schema.fields if field.from_value)
        return SparseLayout(len(lines[0]) if is_libsvm and not has_list else None, numbers, {})
    is_regular = len(set(map(len, lines))) == 1 and len(lines[0]) <= _MOST_POSITIONS
    positions = len(lines[0]) if is_libsvm and is_regular and not reading.column(LIST) else None
    numbers = _find_numbers(lines, positions)
    return SparseLayout(
        positions, frozenset(n for n in numbers if not reading.has_type(n, "list")), {}
    )


def _add_item(record: Record, name: str, item: str) -> None:
    """One item without a weight is a single value."""
    earlier = record.get(name)
    if earlier is None:
        record[name] = [item] if ":" in item else item
    elif isinstance(earlier, list):
        earlier.append(item)
    else:
        record[name] = [earlier, item]


def _parse(line: str, layout: SparseLayout) -> Record | None:
    if line.lstrip().startswith("#"):
        return None
    record, tokens = _split(line)
    if layout.positions and len(tokens) != layout.positions:
        raise ValueError(
            f"it has {len(tokens)} features, and the first lines have {layout.positions}, so their "
            f'places were taken for fields. In a first training, set columns.{LIST} = "list"'
        )
    record |= {name: "0" for name in layout.numbers if name[0] == "x"}
    numbers = layout.numbers
    for name, index, value in _features(tokens, layout.positions):
        if name == LIST and f"x{index}" in numbers:
            record[f"x{index}"] = value
        elif name not in numbers:
            _add_item(
                record, name, index if value == "1" or float(value) == 1 else f"{index}:{value}"
            )
        elif layout.indexes.setdefault(name, index) == index:
            record[name] = value
        else:
            raise ValueError(
                f"{name} was taken for a number, but has a second index here. In a first training, "
                f'set columns.{name} = "list"'
            )
    return record


def read_sparse(source: Source, head_lines: list[str]) -> Iterator[Batch]:
    """libffm names its fields. In libsvm, lines of equal length have a field at each position."""
    reading = source.reading
    layout = reading.sparse_layout = reading.sparse_layout or _find_layout(head_lines, reading)
    for batch in in_batches(source, parse_lines(source, partial(_parse, layout=layout))):
        yield replace(batch, weighted_items=True, numbers=layout.numbers)
