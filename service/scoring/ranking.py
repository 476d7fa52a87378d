"""What each record of a request is worth, by its `rank_by`."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.compiled import DoubleMatrix, Doubles, Ints, Keys
from model_store.common.errors import Unauthorized, UserError, quoted
from model_store.common.names import fold_name
from model_store.entities.memory import Memory
from model_store.features.cells.values import AS_NUMBER, LEFT_OUT, MISSING, Cells
from model_store.features.encoder import Encoder
from model_store.features.index import NO_VOCABULARY
from model_store.features.requests.formula import parse_formula
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part
from model_store.features.requests.payload import Payload
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from model_store.features.types.category import CategoryField


class Ranking(NamedTuple):
    values: Doubles | None
    positions: Ints | None


def _refuse(part: Part, name: str, numbers: Doubles, cells: Cells, labels: Sequence[str]) -> None:
    record = int(np.argmin(np.isfinite(numbers)))
    status = cells.read(AS_NUMBER).status[record, 0]
    cause = f"but {quoted(cells.text(record, 0))} is not a finite number"
    if status == LEFT_OUT:
        cause = f"which is neither sent, stored as a number, nor a label ({', '.join(labels)})"
    elif status == MISSING:
        cause = "which is missing"
    raise UserError(f"records[{part.first + record}]: `rank_by` needs {quoted(name)}, {cause}.")


class Ranker:
    """One formula, for one version. It reads a request's factors apart from the model's fields,
    since the model need not use them."""

    def __init__(self, bundle: Bundle, memory: Memory, formula: str) -> None:
        self._schema = schema = bundle.schema
        self._memory = memory
        self._terms = parse_formula(formula)
        further = [each.name for each in schema.outcomes]
        self._label_names = list(dict.fromkeys(["click", bundle.outcome or "click", *further]))
        # Each label's row in the scores
        self._labels = dict.fromkeys(map(fold_name, self._label_names), 0)
        self._labels |= {fold_name(name): row for row, name in enumerate(further, 1)}
        names = {fold_name(name): name for term in self._terms for name in term.names}
        self._factors = [name for folded, name in names.items() if folded not in self._labels]
        self._layouts = (
            Layouts(Encoder(self._schema_to_read(), NO_VOCABULARY)) if self._factors else None
        )

    def _schema_to_read(self) -> Schema:
        """The factors first, then what finds a stored row."""
        schema = self._schema
        own = {fold_name(field.name): field for field in schema.fields}
        finding = (
            [*schema.stored_fields, *filter(None, [schema.clock])] if schema.stored_fields else []
        )
        fields: dict[str, Field] = {}
        for name in self._factors:
            decimal = own[fold_name(name)].decimal if fold_name(name) in own else None
            fields[fold_name(name)] = CategoryField(type="category", name=name, decimal=decimal)
        fields |= {fold_name(name): schema.field(name) for name in finding}
        return Schema(label=schema.label, fields=list(fields.values()))

    def _from_tables(
        self, name: str, keys: dict[str, Keys], seconds: Doubles, is_trusted: bool
    ) -> Doubles | None:
        """NaN for a record without a row."""
        for key, own in keys.items():
            table = self._memory.table(key)
            if table and (column := table.manifest.column_of_field(name)) >= 0:
                if self._schema.is_personal(key) and not is_trusted:
                    raise Unauthorized(
                        f"{quoted(name)} is stored for each {key}, so ranking by it needs the API "
                        "key or the admin token."
                    )
                places, which = table.find(own, seconds)
                cells = table.cells(places, np.array([column]))
                return np.asarray(cells.read(AS_NUMBER).numbers[which, 0])
        return None

    def _read(self, part: Part, is_trusted: bool) -> DoubleMatrix:
        cells, encoder = part.cut([part]).record_cells, part.layout.encoder
        keys, seconds = {}, np.full(part.size, float(int(time.time())))
        if self._schema.stored_fields:
            read, column_of = encoder.run(cells), encoder.schema.column_of
            keys = {key: read.keys[:, column_of(key)].copy() for key in self._schema.stored_fields}
            if clock := self._schema.clock:
                sent = read.numbers[:, column_of(clock)]
                seconds = np.where(np.isnan(sent), seconds, sent)
        factors = np.empty((len(self._factors), part.size))
        for at, name in enumerate(self._factors):
            column = cells.column(at)
            _, numbers, status = column.read(AS_NUMBER).flat()
            left_out = status == LEFT_OUT
            stored = self._from_tables(name, keys, seconds, is_trusted) if left_out.any() else None
            if stored is not None:
                numbers = np.where(left_out, stored, numbers)
            if not np.isfinite(numbers).all():
                _refuse(part, name, numbers, column, self._label_names)
            factors[at] = numbers
        return factors

    def read_factors(self, payload: Payload, max_records: int, is_trusted: bool) -> DoubleMatrix:
        """(factors, records)."""
        parts = payload.decode(self._layouts, max_records).parts if self._layouts else ()
        none = np.empty((len(self._factors), 0))
        return np.hstack([none, *(self._read(part, is_trusted) for part in parts)])

    def values(
        self, factors: DoubleMatrix, clicks: Doubles, outcomes: DoubleMatrix | None
    ) -> Doubles:
        if not len(clicks):
            return clicks
        scores = [clicks] if outcomes is None else [clicks, *outcomes]
        known = dict(zip(map(fold_name, self._factors), factors, strict=True))
        known |= {name: scores[row] for name, row in self._labels.items()}
        total = np.zeros(len(scores[0]))
        with np.errstate(over="ignore", invalid="ignore"):
            for coefficient, names in self._terms:
                total += math.prod((known[fold_name(name)] for name in names), start=coefficient)
        if not np.isfinite(total).all():
            record = np.argmin(np.isfinite(total))
            raise UserError(f"records[{record}]: its value by `rank_by` is too large.")
        return total
