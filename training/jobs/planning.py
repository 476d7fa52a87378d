"""What a retrain decides before it fits: which rows are new, and whether to trust them."""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.common.names import JOINED_LABEL, are_other_outcomes
from model_store.recipe import Recipe
from model_store.registry.jobs import DataCheck, Finding, RetrainRequest
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from training.data.division import Retrain, split_new_rows
from training.data.intake import Intake
from training.data.prepare import rows_learned
from training.evaluate.data_check import check_log
from training.evaluate.gate import Gate, LossChange, has_enough, other_outcome, weigh
from training.evaluate.log_parts import check_part, parts_of
from training.evaluate.profiling import measure_log
from training.evaluate.scoring import score_rows, some_of
from training.evaluate.time_check import check_times
from training.history.history import History, learned_by
from training.history.split import RESERVED
from training.history.suspects import find_suspects, held_rows, replaces_suspect
from training.jobs.start import Start, fits_weights_of, trains_alike
from training.outcomes.vetting import Vetting

_SAME_END_SECONDS = 600


@dataclass
class Plan:
    retrain: Retrain
    gate: Gate
    # The rows on which the gate may judge, if they are reserved
    unlearned: np.ndarray
    # Why the new version cannot be compared with the active one, if it cannot
    incomparable: str | None = None
    check: DataCheck = dataclasses.field(default_factory=DataCheck)
    # The new rows, and those of them that the findings concern
    checked: np.ndarray | None = None
    suspect: np.ndarray | None = None

    def unlearned_for(self, outcome: str, intake: Intake) -> np.ndarray:
        """Rows whose click the active version has learned may be new to it for a later outcome."""
        until = self.gate.baseline.manifest.lineage.outcomes_seen_until.get(outcome)
        if until is None or intake.times is None:
            return self.unlearned
        return np.asarray(self.unlearned | (intake.times > until))


def why_incomparable(intake: Intake, active: Bundle) -> str | None:
    label = intake.schema.label
    if label != JOINED_LABEL and are_other_outcomes(label, active.outcome):
        return other_outcome(label, active)
    if intake.hashed_columns != active.manifest.lineage.hashed_columns:
        return f"its log has other columns than {active.version}'s, so they cannot be compared"
    return None


class Planner:
    def __init__(
        self,
        store: Store,
        request: RetrainRequest,
        recipe: Recipe,
        intake: Intake,
        active: Bundle,
        start: Start,
        accepts: str | None,
    ) -> None:
        """`accepts` is the job whose suspect log a person has accepted, if any."""
        self._accepts = accepts
        self._store = store
        self._request = request
        self._recipe = recipe
        self._intake = intake
        self._active = active
        self._start = start
        self._goes_on = request.inherit and request.warm_start
        self._history = History.of(store, start.rows_from)
        self._check = DataCheck(notes=list(intake.notes))
        self._nothing = np.zeros(intake.log.rows, bool)

    def plan(self) -> Plan:
        intake, active = self._intake, self._active
        gate = Gate(active, self._recipe.gate, is_continued=self._goes_on)
        retrain = Retrain(new=~self._nothing, skipped=self._nothing)
        plan = Plan(retrain, gate, self._nothing, why_incomparable(intake, active), self._check)
        if plan.incomparable:
            return plan
        history = (
            self._history if self._start.rows_from is active else History.of(self._store, active)
        )
        plan.unlearned = ~learned_by(active, history, intake.hashed)
        known = self._find_known()
        retrain.skipped = self._find_suspect(known)
        plan.checked = plan.suspect = ~known & ~retrain.skipped
        retrain.profiles = self._history.summary.profiles if self._history else []
        if plan.checked.any():
            self._check_rows(plan.checked, plan)
            self._name_corrections(known, plan.checked)
        retrain.new = ~retrain.skipped
        self._vet_outcomes(plan.checked, known, retrain)
        if self._goes_on:
            self._go_on(known, plan)
        retrain.accepted = list(dict.fromkeys(finding.check for finding in self._check.findings))
        gate.doubts_labels = "signal" in retrain.accepted
        if "copies" in retrain.accepted:  # A copy of a training row would flatter the new version.
            contents = intake.hashed.timed_contents
            _, which, counts = np.unique(contents, return_inverse=True, return_counts=True)
            plan.unlearned &= counts[which] == 1
        if "late" in retrain.accepted and not history:
            plan.unlearned = plan.checked  # Its times were all that said that these were learned.
        return plan

    def _find_known(self) -> np.ndarray:
        """The rows that the lineage has had already."""
        hashed = self._intake.hashed
        if self._history:
            known = self._history.knows(hashed)
            return known | self._find_restated(known) if self._intake.schema.impressions else known
        return self._nothing | (hashed.fingerprint == self._start.rows_from.manifest.fingerprint)

    def _find_restated(self, known: np.ndarray) -> np.ndarray:
        """Ad platforms correct their recent days. Such a day comes again with some rows changed."""
        restated = self._intake.hashed.beside(known) & ~known
        if restated.any():
            self._check.notes.append(
                f"{restated.sum():,} rows restate a time that has been learned, and are left out."
            )
        return np.asarray(restated)

    def _find_suspect(self, known: np.ndarray) -> np.ndarray:
        """The rows of earlier suspect logs. A log with nothing else is checked again instead."""
        if self._accepts:
            held = held_rows(
                self._store, self._accepts, self._intake.hashed, known, self._request.feedback
            )
            if (others := ~held & ~known).any():
                self._check.notes.append(f"{others.sum():,} rows were not held, and are left out.")
            return np.asarray(others)
        found = find_suspects(self._store, self._intake.hashed, self._request.feedback)
        # An accepted log stays on record, so that it is suspect again after a rollback.
        found = {path: rows for path, rows in found.items() if (rows & ~known).any()}
        suspect = reduce(np.logical_or, found.values(), self._nothing) & ~known
        if self._request.accept and found:
            # Accepting the latest suspect log says nothing of those that it had left out.
            suspect &= ~found.popitem()[1]
        if not suspect.any() or (suspect | known).all():
            return self._nothing
        jobs = ", ".join(path.stem for path in found)
        self._check.notes.append(
            f"{suspect.sum():,} rows are left out, since job {jobs} held them as suspect."
        )
        return np.asarray(suspect)

    def _check_rows(self, rows: np.ndarray, plan: Plan) -> None:
        intake, retrain = self._intake, plan.retrain
        if self._goes_on:
            is_awaited = replaces_suspect(self._store, intake.time_range(rows))
            found = check_times(intake, rows, self._start.rows_from)
            self._check.findings += [f for f in found if not (is_awaited and f.check == "late")]
        try:
            scorer = Scorer(self._start.weights_from)
            measured = measure_log(scorer, intake, rows, self._recipe.negative_rate)
        except UserError as error:
            self._check.notes.append(f"The log could not be compared with earlier ones: {error}")
            return
        self._check.findings += check_log(measured, retrain.profiles, scorer)
        self._check_parts(rows, scorer, plan)
        retrain.profiles = [*retrain.profiles, measured.profile]
        if any(finding.check == "click_rate" for finding in self._check.findings):
            retrain.odds_change = math.exp(measured.profile.surprise or 0)

    def _check_parts(self, rows: np.ndarray, scorer: Scorer, plan: Plan) -> None:
        """In a log that catches up on several days, the good ones would hide a broken one."""
        intake, findings = self._intake, []
        suspect = self._nothing.copy()
        for part in parts_of(intake, rows, self._start.rows_from.manifest.lineage):
            measured = measure_log(scorer, intake, part.rows, self._recipe.negative_rate)
            if found := check_part(part, measured, plan.retrain.profiles, scorer):
                findings += found
                suspect |= part.rows
        pooled = {finding.check for finding in self._check.findings}
        has_good_rows = bool((suspect != rows).any())
        explains_all = pooled <= {finding.check for finding in findings}
        if findings and explains_all and (has_good_rows or not pooled):
            self._check.findings = findings
            plan.suspect = suspect

    def _vet_outcomes(self, new: np.ndarray, known: np.ndarray, retrain: Retrain) -> None:
        if not (outcomes := self._intake.schema.outcomes):
            return
        rows_from, version = self._start
        vetting = Vetting(self._intake, new, known, rows_from.manifest.lineage, self._history)
        # Where the log is held for something else, that is what a person has seen and accepted.
        accept = self._request.accept and not self._check.findings
        for outcome in outcomes:
            vet = partial(
                vetting.vet, outcome, negative_rate=self._recipe.negative_rate, accept=accept
            )
            try:
                vetted = vet(Scorer(version) if version.schema.outcome(outcome.name) else None)
            except UserError:  # The clicks' check has said that it cannot score them.
                vetted = vet(None)
            retrain.vetted[outcome.name] = vetted
        self._check.notes += vetting.notes

    def _name_corrections(self, known: np.ndarray, new: np.ndarray) -> None:
        """If most of a log is known, and the rest lies among it, the rest alone looks broken."""
        known_span, new_span = self._intake.time_range(known), self._intake.time_range(new)
        is_among = known_span and new_span and new_span[1] <= known_span[1] + _SAME_END_SECONDS
        if self._check.findings and known.sum() > new.sum() and is_among:
            message = (
                "most of its rows have been learned, so if it corrects an earlier log, roll back "
                "to the version before that log"
            )
            self._check.findings.append(Finding(check="overlap", message=message))

    def _go_on(self, known: np.ndarray, plan: Plan) -> None:
        retrain, notes = plan.retrain, self._check.notes
        rows_from, parent = self._start
        retrain.history = self._history
        retrain.lineage = rows_from.manifest.lineage.model_copy(
            update={"rows": rows_learned(rows_from), "outcome": rows_from.outcome}
        )
        if known.all():
            retrain.is_repeat = True
            has_labels = any(each.are_news for each in retrain.vetted.values())
            if trains_alike(rows_from, self._recipe) and not has_labels:
                message = f"it brings nothing new: {rows_from.version} has had all of its rows"
                self._check.findings.append(Finding(check="overlap", message=message))
            notes.append("The log has been learned already, so training on it starts cold.")
            return
        retrain.new &= ~known
        if known.any():
            notes.append(f"{known.sum():,} of its {len(known):,} rows were in earlier logs.")
        if not fits_weights_of(parent, self._intake.schema, self._recipe):
            notes.append(f"The fields or the network differ from {parent.version}'s: a cold start.")
            return
        retrain.skipped = retrain.skipped | known
        retrain.parent = parent
        if parent is not self._active and not self._check.findings:
            self._carry_evidence(parent, plan)

    def _carry_evidence(self, held: Bundle, plan: Plan) -> None:
        """Neither the held nor the active version has seen the new rows, so all are evidence."""
        intake, retrain = self._intake, plan.retrain
        # The reserved rows are left for the new version, so that no row counts twice.
        rows = retrain.new & plan.unlearned
        rows[retrain.new] &= split_new_rows(intake, retrain.new, self._recipe).sides != RESERVED
        chosen = some_of(intake.log, rows)
        scores = [score_rows(Scorer(each), intake.log, chosen) for each in (held, self._active)]
        outcomes = intake.outcomes.take(chosen).before_sampling(self._recipe.negative_rate)
        assert held.manifest.gate
        evidence = held.manifest.gate.evidence + weigh(scores[0], scores[1], outcomes)
        if has_enough(evidence, self._recipe.gate) and LossChange.of(evidence).low > 0:
            self._check.notes.append(
                f"On this log {held.version} proves worse than {self._active.version}, "
                "so its weights are dropped."
            )
            retrain.parent = (
                self._active if fits_weights_of(self._active, intake.schema, self._recipe) else None
            )
        else:
            plan.gate.earlier = evidence
