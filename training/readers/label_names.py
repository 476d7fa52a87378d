"""Which columns say what happened, going by their names and the settings."""

from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError, quoted
from model_store.common.names import (
    CLICK_COUNTS,
    CLICK_NAMES,
    IMPRESSION_COUNTS,
    JOINED_LABEL,
    PERHAPS_LABELS,
    fold_name,
    plain_name,
)
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from training.readers.batch import column_named

_CLICK_TIMES = {"clicktime", "clickedat", "clickts", "clicktimestamp", "clickedtime", "clickdate"}


def _likeliest_labels(columns: list[str]) -> list[str]:
    for names in (CLICK_NAMES, PERHAPS_LABELS, CLICK_COUNTS, _CLICK_TIMES):
        if found := [name for name in columns if plain_name(name) in names]:
            return found
    return []


def find_label(columns: list[str], recipe: Recipe, base: Schema | None) -> tuple[str, str | None]:
    """The column of labels or clicks, and that of impressions if there is one."""
    named = {fold_name(name): name for name in columns}
    if JOINED_LABEL in named:
        return JOINED_LABEL, None
    if recipe.label:
        label = column_named(recipe.label, columns, "the label")
    elif base and fold_name(base.label) in named:
        label = named[fold_name(base.label)]
    else:
        found = _likeliest_labels(columns)
        if len(found) != 1:
            cause = "Several columns could be" if found else "No column is named as"
            names = ", ".join(map(quoted, (found or columns)[:50]))
            hint = "" if found else " If those are values, name the columns with --header."
            raise UserError(f"{cause} the label. Choose one with --label: {names}.{hint}")
        label = found[0]
    if recipe.impressions:
        return label, column_named(recipe.impressions, columns, "impressions")
    is_as_before = base and fold_name(label) == fold_name(base.label)
    if base and is_as_before and (impressions := named.get(fold_name(base.impressions or ""))):
        return label, impressions
    counted = [name for name in columns if plain_name(name) in IMPRESSION_COUNTS]
    return label, counted[0] if counted and plain_name(label) in CLICK_COUNTS else None


def schema_for_logs(bundle: Bundle) -> Schema:
    """A version that was trained on feedback reads logs that still have their own label."""
    schema = bundle.schema
    if schema.label != JOINED_LABEL:
        return schema
    own = {"label": bundle.outcome or "", "impressions": bundle.manifest.recipe.get("impressions")}
    return schema.model_copy(update=own)
