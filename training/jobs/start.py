"""Where a retrain starts: at the active version, or at a held one that went on from it."""

from typing import NamedTuple

from model_store.bundle.reader import Bundle
from model_store.features.schema import Schema
from model_store.recipe import Recipe, recipe_of
from model_store.registry.store import Store

NETWORK_SETTINGS = ("model", "refine", "width", "first_order", "network", "frnet")


class Start(NamedTuple):
    # The version whose lineage and history go on
    rows_from: Bundle
    # The same, or the active version if that one's weights are not to be trusted
    weights_from: Bundle


def trains_alike(bundle: Bundle, recipe: Recipe) -> bool:
    """Whether it was trained with these settings, bar those that describe one log or the gate."""
    first, second = (
        each.inheritable().model_dump(exclude={"gate"}) for each in (recipe_of(bundle), recipe)
    )
    return first == second


def find_start(store: Store, active: Bundle, recipe: Recipe) -> Start:
    replaced = store.state().replaced
    for held in reversed(list(store.bundles())):
        gate = held.manifest.gate
        if not gate or gate.compared_with_id != active.id:
            continue
        is_alike = trains_alike(held, recipe)
        if held.version in replaced or (
            is_alike and gate.verdict == "worse" and not gate.keeps_rows
        ):
            break  # What went wrong with it may lie in the rows of the held versions before it.
        if gate.keeps_rows:
            return Start(held, held if is_alike and gate.verdict != "worse" else active)
    return Start(active, active)


def fits_weights_of(parent: Bundle, schema: Schema, recipe: Recipe) -> bool:
    """Whether the parent's weights fit these fields and this network."""
    before = recipe_of(parent)
    old, new = (
        [
            (field.name, field.type, field.slots, field.buckets, field.shares)
            for field in each.fields
        ]
        for each in (parent.schema, schema)
    )
    return old == new and all(
        getattr(before, name) == getattr(recipe, name) for name in NETWORK_SETTINGS
    )
