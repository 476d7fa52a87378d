"""Choosing the rows that later retrains will learn again, and writing a version's history."""

from pathlib import Path

import numpy as np

from model_store.recipe import Recipe
from training.data.division import Retrain
from training.data.prepare import Prepared
from training.history.history import RememberedLog, SampleFacts, remember, write_history
from training.history.split import RESERVED, TRAIN

_LARGEST_SAMPLE_BYTES = 256 << 20
# Once the sample is full, a log takes at least this share of it, so that old rows fade out.
_SMALLEST_SHARE = 1 / 8


def _choose(data: Prepared, recipe: Recipe) -> np.ndarray:
    log, division = data.intake.log, data.division
    room = min(recipe.replay_rows, _LARGEST_SAMPLE_BYTES * log.rows // log.size_bytes)
    reserved = division.rows(RESERVED)
    new = division.new & ~reserved
    old = ~division.new & (division.rows(TRAIN) | division.counted)
    share = max(new.sum() / division.lineage.rows, _SMALLEST_SHARE)
    for_new = min(new.sum(), max(int(room * share), room - old.sum()))
    # The reserved rows come on top, since no version has learned them yet.
    return np.asarray(
        log.pick(room, reserved) | log.pick(for_new, new) | log.pick(room - for_new, old)
    )


def save_history(folder: Path, data: Prepared, recipe: Recipe, retrain: Retrain | None) -> None:
    division, intake = data.division, data.intake
    chosen = _choose(data, recipe)
    outcomes = division.outcomes.take(chosen).before_sampling(recipe.negative_rate)
    facts = SampleFacts(
        division.ids[chosen],
        outcomes.labels,
        outcomes.weights,
        division.log_numbers[chosen],
        np.where(division.counted, TRAIN, division.sides)[chosen].astype(np.uint8),
    )
    new_ids = division.ids[division.new]
    last_time = division.lineage.sources[-1].last_time if division.lineage.sources else None
    history = retrain.history if retrain else None
    if retrain and retrain.is_repeat and history:
        new_ids = new_ids[:0]
    own_rows = division.new[: len(intake.outcomes.labels)]
    profiles = (retrain and retrain.profiles) or [intake.profile(own_rows, recipe.negative_rate)]
    log = RememberedLog(rows=len(new_ids), last_time=last_time, runs=intake.hashed.runs(own_rows))
    summary, ids = remember(history, log, new_ids, profiles)
    names = [field.name for field in data.schema.fields]
    sample = intake.log.take_by_batch(chosen, names)
    write_history(folder, summary, ids, facts, outcomes.also, names, sample)
