"""What becomes of each row: a log's own, and in a retrain the replayed ones after them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from model_store.bundle.lineage import Ancestor, Lineage, SourceLog
from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles, Keys
from model_store.common.errors import UserError, quoted
from model_store.common.names import JOINED_LABEL
from model_store.recipe import Recipe
from training.common.keys import are_among
from training.common.outcomes import Outcomes, join_outcomes
from training.data.intake import Inputs, Intake
from training.history.history import History, SampleFacts
from training.history.profile import Profile
from training.history.split import RESERVED, SKIPPED, TRAIN, VALID, Split, split_rows

_KEPT_SOURCES = 100
FEWEST_REPLAYED = 30_000


class VettedLabels(NamedTuple):
    # The log's rows whose label of a further outcome is yet to be learned
    rows: np.ndarray
    # Whether the lineage has had some of those rows without it
    are_news: bool = False
    # The log in which its rate changed, if a person has just accepted that
    changed_in: int | None = None


@dataclass
class Retrain:
    """What a retrain knows that a first training does not."""

    # The log's rows that are split and learned as new, and those that are not used at all.
    new: np.ndarray
    skipped: np.ndarray
    # The lineage to go on with and its history, unless this log starts another.
    lineage: Lineage | None = None
    history: History | None = None
    # The version whose weights to go on from.
    parent: Bundle | None = None
    # Whether the lineage has had this very log, which then adds nothing to its record.
    is_repeat: bool = False
    # Of the latest logs, this one included
    profiles: list[Profile] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    # How far an accepted change has moved the odds of a click; replayed rows are moved alike.
    odds_change: float = 1.0
    vetted: dict[str, VettedLabels] = field(default_factory=dict)  # For each further outcome


@dataclass
class Division:
    """Each array has an entry for each of the log's rows, then for each replayed one."""

    outcomes: Outcomes
    ids: Keys
    sides: np.ndarray
    by_time: bool
    # Which of the lineage's logs a row came from, counting from 1
    log_numbers: np.ndarray
    # The log's own new rows
    new: np.ndarray
    # The rows whose values the parent's vocabulary has counted
    counted: np.ndarray
    lineage: Lineage

    def rows(self, side: int) -> np.ndarray:
        return np.asarray(self.sides == side)


def require_both_classes(outcomes: Outcomes, where: str) -> None:
    for share, kind in ((outcomes.labels, "clicks"), (1 - outcomes.labels, "rows without a click")):
        if not share @ outcomes.weights:
            raise UserError(f"There are no {kind} in {where}. Training needs both kinds.")


def validate_on_both_classes(sides: np.ndarray, outcomes: Outcomes, hashes: Keys) -> None:
    """With few clicks, chance may leave none for validation; a tenth of them then moves there."""
    for share in (outcomes.labels, 1 - outcomes.labels):
        members = share * outcomes.weights > 0
        spare = np.flatnonzero(members & (sides == TRAIN))
        if len(spare) > 1 and not members[sides == VALID].any():
            sides[spare[np.argsort(hashes[spare])[: len(spare) // 10 + 1]]] = VALID


def _require_two_labels(intake: Intake) -> None:
    if np.ptp(intake.outcomes.labels) == 0:
        first = next(intake.log.map(lambda batch, _: batch))
        name = intake.schema.label
        label = quoted(first.cells([name]).text(0, 0))
        where = f"{first.path}, where {name!r} is {label} from {first.place(0)} on"
        require_both_classes(intake.outcomes, where)


def _lineage(intake: Intake, inputs: Inputs, retrain: Retrain, split: Split) -> Lineage:
    """The earlier lineage, with this log added."""
    earlier = retrain.lineage or Lineage(hashed_columns=intake.hashed_columns, reserved=True)
    lineage = earlier.model_copy(deep=True)
    if intake.schema.label != JOINED_LABEL:
        lineage.outcome = intake.schema.label
    if not retrain.is_repeat:
        outcomes = intake.outcomes.take(retrain.new)
        first_time, last_time = intake.time_range(retrain.new) or (None, None)
        source = SourceLog(
            files=inputs.describe_files(),
            file_count=len(inputs.train),
            rows=len(outcomes.labels),
            clicks=float(outcomes.labels @ outcomes.weights),
            first_time=first_time,
            last_time=last_time,
            accepted=retrain.accepted,
        )
        lineage.sources = [*lineage.sources, source][-_KEPT_SOURCES:]
        lineage.logs += 1
        lineage.rows += source.rows
    # A retrain learns what earlier versions kept in reserve.
    lineage.reserved = inputs.recipe.reserve and not split.by_time and not retrain.lineage
    if learned := intake.time_range(retrain.new & (split.sides != RESERVED)):
        # Accepting a late log says that its times are the right ones.
        before = None if "late" in retrain.accepted else earlier.seen_until
        lineage.seen_until = max(learned[1], before or -np.inf)
    for name, vetted in retrain.vetted.items():
        if vetted.changed_in is not None and retrain.lineage:
            lineage.outcomes_changed_in[name] = vetted.changed_in
    lineage.parent, lineage.ancestors = None, []
    if parent := retrain.parent:
        lineage.parent = parent.version
        ancestors = [
            Ancestor(id=parent.id, version=parent.version),
            *parent.manifest.lineage.ancestors,
        ]
        lineage.ancestors = ancestors[:_KEPT_SOURCES]
    return lineage


def _rests(counted: np.ndarray, division: Division, recipe: Recipe) -> np.ndarray:
    """The sampled rows that sit this retrain out. The more new rows, the less it needs old ones."""
    wanted = max(recipe.replay_rows - division.new.sum(), FEWEST_REPLAYED)
    draws = np.random.default_rng(division.lineage.logs).random(len(counted))
    return np.asarray(counted & (draws * counted.sum() > wanted))


def _replayed_labels(name: str, intake: Intake, retrain: Retrain, history: History) -> Doubles:
    """A sampled row that the log brings again may by now have its label."""
    ids, vetted = history.facts.ids, retrain.vetted[name]
    labels = np.full(len(ids), np.nan)
    if name in history.also and vetted.changed_in is None:
        labels[:] = history.also[name]
    _, sampled, logged = np.intersect1d(ids, intake.hashed.ids[vetted.rows], return_indices=True)
    labels[sampled] = intake.outcomes.also[name][vetted.rows][logged]
    return labels


def _add_replay(
    division: Division, intake: Intake, recipe: Recipe, retrain: Retrain, history: History
) -> Division:
    """Add the history's sample to the log, less any rows that the log itself supplies."""
    supplied = intake.hashed.ids[~retrain.skipped & (~retrain.new | retrain.is_repeat)]
    chosen = ~are_among(history.facts.ids, supplied)
    intake.log.extend(history.sample_batches([each.name for each in intake.schema.fields], chosen))
    facts = SampleFacts._make(array[chosen] for array in history.facts)
    # Stored weights are those of full traffic; this log may have dropped some of its negatives.
    also = {
        name: _replayed_labels(name, intake, retrain, history)[chosen]
        for name in intake.outcomes.also
    }
    outcomes = Outcomes(facts.labels, facts.weights, None, also).before_sampling(
        retrain.odds_change / recipe.negative_rate
    )
    if division.outcomes.groups is not None:
        outcomes = outcomes._replace(groups=np.zeros(len(facts.ids), np.uint64))
    parents_logs = retrain.parent.manifest.lineage.logs if retrain.parent else 0
    counted = (facts.log_numbers <= parents_logs) & (facts.sides == TRAIN)
    sides = np.where(_rests(counted, division, recipe), SKIPPED, TRAIN).astype(np.uint8)
    return replace(
        division,
        outcomes=join_outcomes([division.outcomes, outcomes]),
        ids=np.concatenate([division.ids, facts.ids]),
        sides=np.concatenate([division.sides, sides]),
        log_numbers=np.concatenate([division.log_numbers, facts.log_numbers]),
        new=np.concatenate([division.new, np.zeros(len(facts.ids), bool)]),
        counted=np.concatenate([division.counted, counted]),
    )


def split_new_rows(
    intake: Intake,
    new: np.ndarray,
    recipe: Recipe,
    *,
    validate: bool = True,
    is_retrain: bool = True,
) -> Split:
    hashes = intake.hashed.hashes[new]
    times = None if intake.times is None else intake.times[new]
    split = split_rows(
        hashes, times, reserve=recipe.reserve, validate=validate, is_retrain=is_retrain
    )
    if validate:
        validate_on_both_classes(split.sides, intake.outcomes.take(new), hashes)
    return split


def divide(intake: Intake, inputs: Inputs, retrain: Retrain | None) -> Division:
    _require_two_labels(intake)
    nothing = np.zeros(intake.log.rows, bool)
    plan = retrain or Retrain(new=~nothing, skipped=nothing)
    of_new = split_new_rows(
        intake, plan.new, inputs.recipe, validate=not inputs.valid, is_retrain=retrain is not None
    )
    sides = np.where(plan.skipped, SKIPPED, TRAIN).astype(np.uint8)
    sides[plan.new] = of_new.sides
    lineage = _lineage(intake, inputs, plan, Split(sides, of_new.by_time))
    division = Division(
        intake.outcomes,
        intake.hashed.ids,
        sides,
        of_new.by_time,
        log_numbers=np.full(len(sides), lineage.logs, np.int32),
        new=plan.new,
        counted=nothing,
        lineage=lineage,
    )
    return (
        _add_replay(division, intake, inputs.recipe, plan, plan.history)
        if plan.history
        else division
    )
