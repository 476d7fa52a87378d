"""The further outcomes that the settings name, and which of them follow a click."""

from collections.abc import Iterator

import numpy as np

from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.features.outcomes import Outcome
from model_store.features.schema import Schema
from training.common.outcomes import Outcomes
from training.data.log import Log
from training.readers.reading import Reading

# Some clicks are always lost, so a few conversions may seem to have had none.
_STRAY_SHARE, _NOTED_SHARE = 0.01, 0.05
# How many would have come without a click, were it independent of the click
_EVIDENCE = 3


def named_outcomes(log: Log, reading: Reading, schema: Schema) -> list[Outcome]:
    """A later log may lack one that its version has."""
    recipe, base = reading.recipe, reading.schema
    taken = {fold_name(name) for name in (schema.label, schema.impressions, recipe.weight) if name}
    outcomes = []
    named = dict.fromkeys(map(fold_name, recipe.also))
    for name in named:
        known = base.outcome(name) if base else None
        outcome = known or Outcome(name=log.name(name, "a further outcome"))
        if name in taken:
            raise UserError(
                f"{quoted(outcome.name)} is the label or a weight, so not an outcome too."
            )
        outcomes.append(outcome.model_copy(update={"window": recipe.window_of(name)}))
    if unknown := [name for name in recipe.windows if fold_name(name) not in named and not base]:
        raise UserError(
            f"{quoted(unknown[0])} has a window, but is no outcome; name it with --also."
        )
    return outcomes


def relate_to_clicks(
    log: Log, schema: Schema, found: Outcomes, base: Schema | None
) -> Iterator[str]:
    """Sets `after_click`, once for a lineage. Yields what the user should know."""
    for outcome in schema.outcomes:
        labels, weights, *_ = found.of(outcome.name)
        name = quoted(outcome.name)
        total = labels @ weights
        unclicked = np.maximum(labels - found.labels, 0) @ weights / total if total else 0.0
        if not (base and base.outcome(outcome.name)):
            positives = np.count_nonzero(labels * weights)
            is_telling = positives * (1 - found.click_rate) >= _EVIDENCE
            outcome.after_click = bool(is_telling and unclicked <= _STRAY_SHARE)
            how = "only after a click" if outcome.after_click else "with or without a click"
            yield f"{name} comes {how}."
        elif outcome.after_click and unclicked > _NOTED_SHARE:
            yield f"{unclicked:.0%} of {name} came without a click, and are not predicted."
        if outcome.window and not schema.time:
            yield f"The log has no event time, so all of its windows for {name} count as closed."
        if not log.has(outcome.name):
            yield f"The log has no column {name}, so that outcome learns nothing from it."
        elif unknown := np.isnan(found.also[outcome.name]).sum():
            yield f"{unknown:,} rows are not used for {name}: it is blank, or its window is open."
