"""The counters that a store keeps, and how a row becomes an event for them."""

import time
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
import xxhash

from model_store.common.compiled import DoubleMatrix, Doubles, IntMatrix, Ints, KeyMatrix, Keys
from model_store.common.data_models import Stored
from model_store.common.errors import UserError
from model_store.common.hashing import scramble
from model_store.common.names import fold_name
from model_store.entities.counters.events import (
    EPOCH,
    FIRST_LIST,
    LACKING,
    NO_COLUMN,
    NUMBERS,
    OVERALL,
    Events,
    counter_keys,
    event_stamps,
)
from model_store.entities.forgotten import Forgotten
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.counted import Counter, Live
from model_store.features.schema import Schema
from model_store.features.types.base import Field

EVERYTHING = Counter(())


def counters_of(schema: Schema) -> list[Counter]:
    return list(dict.fromkeys(field.counted.counter for field in schema.fields if field.counted))


def key_fields(schema: Schema) -> list[Field]:
    """Those that a counter can go by."""
    return [each for each in schema.request_fields if each.rule == AS_CATEGORY]


class Identity(Stored):
    """What makes two rows one impression. A later version must not change it for stored ids."""

    fields: list[str]  # Folded. No stored ones, since those may change.
    # Whether equal rows are different impressions, as where times are coarse
    repeats: bool


class Feed(Stored):
    # The fields that an event is read by: its time and its categories
    rows: Schema
    counters: dict[int, Counter]  # By number
    identity: Identity
    synthetic: bool = False

    @classmethod
    def of(
        cls,
        schema: Schema,
        counters: Collection[Counter],
        earlier: "Feed | None" = None,
        identity: Identity | None = None,
    ) -> "Feed":
        """Counters that the earlier feed has keep their numbers, and its fields stand in for any
        that the schema lacks. Its identity stays, unless another is given."""
        assert schema.live
        assert schema.clock
        before = earlier.counters if earlier else {OVERALL: EVERYTHING}
        numbered = {n: each for n, each in before.items() if each in (*counters, EVERYTHING)}
        for counter in counters:
            if counter not in numbered.values():
                numbers = range(FIRST_LIST, NUMBERS) if counter.is_list else range(FIRST_LIST)
                if not (free := [n for n in numbers if n not in numbered and n not in before]):
                    raise UserError(f"A store keeps at most {FIRST_LIST - 1} counters.")
                numbered[free[0]] = counter

        own = {fold_name(field.name): field for field in key_fields(schema)}
        known = {fold_name(f.name): f for f in key_fields(earlier.rows)} if earlier else {}
        known |= own
        needed = {name for counter in counters for name in counter.by}
        needed |= {fold_name(table) for name in needed if (table := known[name].table)}
        sent = sorted(name for name, field in own.items() if not field.table)
        identity = identity or (
            earlier.identity if earlier else Identity(fields=sent, repeats=schema.live.repeats)
        )
        fields = [
            field.model_copy(
                update={"optional": field.optional or name not in needed or name not in own}
            )
            for name, field in sorted(known.items())
            if name in needed or name in identity.fields
        ]
        rows = Schema(
            label=schema.live.label,
            impressions=schema.live.impressions,
            fields=[schema.field(schema.clock), *fields],
            clock=schema.clock,
            live=schema.live,
        )
        return cls(rows=rows, counters=numbered, identity=identity)

    @property
    def live(self) -> Live:
        assert self.rows.live
        return self.rows.live

    def number_of(self, counter: Counter) -> int | None:
        return next((number for number, each in self.counters.items() if each == counter), None)

    def renumbering(self, other: "Feed", counters: Collection[Counter]) -> Ints:
        """For each number of the other feed: this one's, if it is one of these counters, or -1."""
        numbers = np.full(NUMBERS, -1)
        for number, counter in other.counters.items():
            if counter in counters and (own := self.number_of(counter)) is not None:
                numbers[number] = own
        return numbers

    def plan(self, counters: Iterable[Counter], schema: Schema) -> IntMatrix:
        """For `counter_keys`, on keys with a column for each of the schema's fields."""
        plan = []
        for counter in counters:
            number = self.number_of(counter)
            columns = [*map(schema.column_of, counter.by), NO_COLUMN, NO_COLUMN][:2]
            plan.append([0, LACKING, LACKING] if number is None else [number, *columns])
        return np.array(plan, np.int64).reshape(-1, 3)

    @cached_property
    def _own_plan(self) -> IntMatrix:
        return self.plan(self.counters.values(), self.rows)

    def contents(self, keys: KeyMatrix, seconds: Doubles) -> Keys:
        """A hash of each row's time and categories."""
        contents = scramble(np.rint(seconds * 1000).astype(np.int64).view(np.uint64))
        for column, field in enumerate(self.rows.fields):
            if fold_name(field.name) in self.identity.fields:
                salt = np.uint64(xxhash.xxh3_64_intdigest(fold_name(field.name).encode()) | 1)
                contents += scramble(keys[:, column] * salt)
        return contents

    def ids(self, keys: KeyMatrix, seconds: Doubles) -> Keys:
        """Where equal rows are different impressions, only a whole batch can be known again."""
        contents = self.contents(keys, seconds)
        if self.identity.repeats:
            places = np.arange(len(contents), dtype=np.uint64)
            contents = scramble(places + scramble(contents + places).sum(dtype=np.uint64))
        return contents

    def events(
        self,
        ids: Keys,
        keys: KeyMatrix,
        seconds: Doubles,
        amounts: DoubleMatrix,
        forgotten: Forgotten | None,
        *,
        is_past: bool = False,
    ) -> Events:
        """`keys` has a column for each field of `rows`. Past events came as they happened."""
        if forgotten and forgotten.values:
            for column, field in enumerate(self.rows.fields):
                for name in filter(None, (field.name, field.table_column)):
                    keys[forgotten.holds(name, keys[:, column]), column] = 0
        stamps = event_stamps(seconds)
        arrivals = np.full(len(stamps), int(time.time()) + EPOCH, np.uint64)
        arrivals = np.minimum(arrivals, stamps) if is_past else arrivals
        return Events(
            ids & ~np.uint64(1), stamps, arrivals, amounts, counter_keys(keys, self._own_plan)
        )
