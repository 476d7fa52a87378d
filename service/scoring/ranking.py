"""What each record of a request is worth, by its `rank_by`."""

import math
import time
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.compiled import DoubleMatrix, Doubles, IntMatrix, Ints
from model_store.common.errors import Unauthorized, UserError, quoted
from model_store.common.names import fold_name
from model_store.entities.memory import Memory
from model_store.features.cells.context import source_rows
from model_store.features.cells.values import AS_NUMBER, LEFT_OUT, MISSING, Cells
from model_store.features.encoder import Encoder
from model_store.features.index import NO_VOCABULARY
from model_store.features.requests.formula import Term, parse_formula
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part
from model_store.features.requests.payload import Payload
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from model_store.features.types.category import CategoryField

_KEPT_LAYOUTS = 64


class Ranking(NamedTuple):
    values: Doubles | None
    positions: Ints | None


class Factors(NamedTuple):
    """A formula, and all that it needs but the scores."""

    terms: list[Term]
    numbers: dict[str, Doubles]  # By folded name


class Ranker:
    """One version's. It reads a request's factors apart from the model's fields, since the model
    need not use them."""

    def __init__(self, bundle: Bundle, memory: Memory) -> None:
        self._schema = bundle.schema
        self._memory = memory
        further = [each.name for each in bundle.schema.outcomes]
        self._label_names = list(dict.fromkeys(["click", bundle.outcome or "click", *further]))
        # Each label's row in the scores
        self._labels = dict.fromkeys(map(fold_name, self._label_names), 0)
        self._labels |= {fold_name(name): row for row, name in enumerate(further, 1)}
        self._layouts = lru_cache(_KEPT_LAYOUTS)(self._new_layouts)

    def _new_layouts(self, names: tuple[str, ...]) -> Layouts:
        """For these factors, and then for what finds a stored row."""
        schema = self._schema
        decimals = {fold_name(field.name): field.decimal for field in schema.fields}
        fields: dict[str, Field] = {}
        for name in names:
            decimal = decimals.get(fold_name(name))
            fields[fold_name(name)] = CategoryField(type="category", name=name, decimal=decimal)
        if schema.stored_fields:
            finding = filter(None, [*schema.stored_fields, schema.clock])
            fields |= {fold_name(name): schema.field(name) for name in finding}
        own = Schema(label=schema.label, fields=list(fields.values()))
        return Layouts(Encoder(own, NO_VOCABULARY))

    def _stored(
        self, name: str, encoder: Encoder, cells: Cells, sources: IntMatrix, is_trusted: bool
    ) -> Doubles | float:
        """NaN for a record that has none."""
        for key in self._schema.stored_fields:
            table = self._memory.table(key)
            if not table or (column := table.manifest.column_of_field(name)) < 0:
                continue
            if self._schema.is_personal(key) and not is_trusted:
                raise Unauthorized(
                    f"{quoted(name)} is stored for each {key}, so ranking by it needs the API key "
                    "or the admin token."
                )
            read, at = encoder.run(cells), encoder.schema.column_of(key)
            seconds = np.full(len(sources), np.nan)
            if self._schema.clock:
                clock = encoder.schema.column_of(self._schema.clock)
                seconds = read.numbers[sources[:, clock], clock]
            seconds = np.nan_to_num(seconds, nan=int(time.time()))
            places, which = table.find(read.keys[sources[:, at], at], seconds)
            stored = table.cells(places, np.array([column])).read(AS_NUMBER)
            return np.asarray(stored.numbers[which, 0])
        return math.nan

    def _why_no_number(self, column: Cells, row: int) -> str:
        status = column.read(AS_NUMBER).status[row, 0]
        if status == LEFT_OUT:
            labels = ", ".join(self._label_names)
            return f"which is neither sent, stored as a number, nor a label ({labels})"
        if status == MISSING:
            return "which is missing"
        return f"but {quoted(column.text(row, 0))} is not a finite number"

    def _read(self, part: Part, names: tuple[str, ...], is_trusted: bool) -> DoubleMatrix:
        cells, _, _, sizes = part.cut([part])
        # For each record and field, the row of the cells that has it: its own, or the context's
        sources = np.broadcast_to(np.arange(part.size)[:, None], (part.size, cells.starts.shape[1]))
        if sizes is not None:
            sources = source_rows(cells.starts, sizes)
        factors = np.empty((len(names), part.size))
        for at, name in enumerate(names):
            column, rows = cells.column(at), sources[:, at]
            _, numbers, status = column.read(AS_NUMBER).flat()
            factors[at] = numbers[rows]
            if (left_out := status[rows] == LEFT_OUT).any():
                stored = self._stored(name, part.layout.encoder, cells, sources, is_trusted)
                np.copyto(factors[at], stored, where=left_out)
            if not (is_finite := np.isfinite(factors[at])).all():
                record = int(np.argmin(is_finite))
                cause = self._why_no_number(column, rows[record])
                raise UserError(
                    f"records[{part.first + record}]: `rank_by` needs {quoted(name)}, {cause}."
                )
        return factors

    def read_factors(
        self, formula: str, payload: Payload, max_records: int, is_trusted: bool
    ) -> Factors:
        terms = parse_formula(formula)
        spellings = {fold_name(name): name for term in terms for name in term.names}
        names = tuple(name for folded, name in spellings.items() if folded not in self._labels)
        parts = payload.decode(self._layouts(names), max_records).parts if names else ()
        pieces = [
            np.empty((len(names), 0)),
            *(self._read(each, names, is_trusted) for each in parts),
        ]
        return Factors(terms, dict(zip(map(fold_name, names), np.hstack(pieces), strict=True)))

    def values(self, factors: Factors, clicks: Doubles, outcomes: DoubleMatrix | None) -> Doubles:
        if not len(clicks):
            return clicks
        scores = [clicks] if outcomes is None else [clicks, *outcomes]
        known = factors.numbers | {name: scores[row] for name, row in self._labels.items()}
        total = np.zeros(len(clicks))
        with np.errstate(over="ignore", invalid="ignore"):
            for coefficient, names in factors.terms:
                total += math.prod((known[fold_name(name)] for name in names), start=coefficient)
        if not (is_finite := np.isfinite(total)).all():
            raise UserError(
                f"records[{np.argmin(is_finite)}]: its value by `rank_by` is too large."
            )
        return total
