"""What is known of a log before its files are read, and what reading them finds out."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name, loose_name
from model_store.features.cells.dressed_numbers import DecimalMark
from model_store.features.schema import Schema
from model_store.features.types.base import Column, FieldType
from model_store.recipe import Recipe
from training.readers.label_names import find_label, schema_for_logs

_LAYOUT_SETTINGS = ("header", "quotes", "shown", "clicked")
_NAMED_FILES = 10


class SparseLayout(NamedTuple):
    """How the features of libsvm and libffm lines become columns."""

    # In libsvm, how many features each line has, if each place is a field of its own
    positions: int | None
    # The columns that take a feature's value, not its index. `x7` is index 7 of a libsvm list.
    numbers: frozenset[str]
    # The one index that each such field has had so far
    indexes: dict[str, str]


@dataclass
class Reading:
    """One for each log, so that all of its files are read alike."""

    recipe: Recipe = field(default_factory=Recipe)
    # The fields of the version that will read the rows, if they are settled
    schema: Schema | None = None
    # A table has no label, whatever its columns are named.
    is_table: bool = False

    def __post_init__(self) -> None:
        recipe, schema = self.recipe, self.schema
        fields = schema.fields if schema else []
        self._columns: dict[str, Column | Literal["ignore"]] = {
            fold_name(each.name): each for each in fields
        } | {fold_name(name): how for name, how in recipe.columns.items()}
        # By folded name, the decimal mark of each column whose numbers are not plain
        self.decimals: dict[str, DecimalMark] = {
            fold_name(each.name): each.decimal for each in fields if each.decimal
        }
        # The latest file's column names, for a part that has none
        self.header = recipe.header
        self.sparse_layout: SparseLayout | None = None
        # In a log with a row for each request, how many rows each has become
        self.request_sizes = array("i")
        self._counts: Counter[str] = Counter()
        self._skipped_files: list[str] = []
        self._spellings: dict[str, str] = {}
        self.spelt_as_before([name for name in self._named() if name])

    @classmethod
    def for_version(cls, bundle: Bundle, described: Recipe) -> "Reading":
        """`described` has what the user said of these files; the version's settings fill it in."""
        stored = {name: bundle.manifest.recipe.get(name) for name in _LAYOUT_SETTINGS}
        unsaid = {
            name: value
            for name, value in stored.items()
            if value is not None and getattr(described, name) == getattr(Recipe(), name)
        }
        return cls(described.updated(unsaid), schema_for_logs(bundle))

    def _named(self) -> list[str | None]:
        recipe, schema = self.recipe, self.schema
        names: list[str | None] = []
        if schema:
            names += [*(each.name for each in schema.fields), schema.label, schema.impressions]
            names += [schema.time, *(each.name for each in schema.outcomes)]
        names += [recipe.label, recipe.impressions, recipe.weight, recipe.group, recipe.shown]
        names += [recipe.clicked, recipe.time or None, *recipe.columns, *recipe.keep]
        return [*names, *recipe.optional, *recipe.training_only, *recipe.also]

    def spelt_as_before(self, names: list[str]) -> list[str]:
        """`Is Member` becomes `is_member`, if the version, the settings or a file had that."""
        own = set(map(fold_name, names))
        loose = Counter(map(loose_name, names))
        spelt = []
        for name in names:
            before = self._spellings.setdefault(loose_name(name), name)
            is_same = fold_name(before) not in own and loose[loose_name(name)] == 1
            spelt.append(before if is_same and fold_name(name) not in self._columns else name)
        return spelt

    def column(self, name: str) -> Column | Literal["ignore"] | None:
        """What the settings, or else the version, say that it is."""
        return self._columns.get(fold_name(name))

    def has_type(self, name: str, kind: FieldType) -> bool:
        how = self.column(name)
        return isinstance(how, Column) and how.type == kind

    def count_columns(self, names: list[str]) -> tuple[str, str] | None:
        """Those of clicks and of impressions, if each row stands for several impressions."""
        if self.is_table:
            return None
        try:
            clicks, impressions = find_label(names, self.recipe, self.schema)
        except UserError:
            return None
        return (clicks, impressions) if impressions else None

    def count(self, what: str, number: int) -> None:
        self._counts[what] += int(number)

    def skip_file(self, path: Path) -> None:
        self._skipped_files.append(quoted(path.name))

    @property
    def notes(self) -> list[str]:
        """All that was left out or changed."""
        notes = [f"{what}: {number:,}." for what, number in self._counts.items() if number]
        if names := list(dict.fromkeys(self._skipped_files)):
            more = ", and more" if len(names) > _NAMED_FILES else ""
            notes.append(
                f"Files skipped as no part of the log: {', '.join(names[:_NAMED_FILES])}{more}."
            )
        return notes
