"""The table that says how each column is read."""

from dataclasses import dataclass, field

from model_store.common.errors import quoted
from model_store.common.names import name_words
from model_store.common.text import format_table
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from model_store.features.types.sample import USUAL_MARKERS

_SET_BY_THE_RANKER = {"position", "pos", "slot", "rank", "propensity", "pscore"}


@dataclass
class Role:
    name: str
    role: str
    reason: str
    distinct: int
    missing_share: float
    is_guess: bool = False
    notes: list[str] = field(default_factory=list)


def notes_on(field: Field) -> list[str]:
    notes = list(field.notes)
    if field.decimal:
        notes.append("numbers as in " + ("1,234.5" if field.decimal == "." else "1.234,5"))
    if markers := [each for each in field.missing or () if each not in USUAL_MARKERS]:
        notes.append(f"{', '.join(map(quoted, markers))} for missing")
    if field.table:
        notes.append(f"stored by {field.table}")
    if field.optional:
        notes.append("optional")
    if field.serving_value is not None:
        notes.append("training only")
    elif _SET_BY_THE_RANKER.intersection(name_words(field.name)):
        notes.append("if only your ranking decides it, put it in `training_only`")
    return notes


def format_roles(roles: list[Role], schema: Schema) -> str:
    rows = [("column", "role", "distinct", "missing", "why")]
    for role in roles:
        notes = [f"a guess: {role.reason}" if role.is_guess else role.reason, *role.notes]
        why = "; ".join(filter(None, notes))
        rows.append((role.name, role.role, f"{role.distinct:,}", f"{role.missing_share:.1%}", why))
    lines = [format_table(rows)]
    if not schema.time:
        lines.append(
            "No event time was chosen, so rows are split at random. Name one with --time COLUMN."
        )
    return "\n".join(lines)
