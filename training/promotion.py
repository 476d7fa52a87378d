"""`ctrserve promote`: a version from another store, with its history, through the gate."""

import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from model_store.bundle import file_names
from model_store.bundle.lineage import Promotion
from model_store.bundle.reader import Bundle
from model_store.bundle.values import embedding_rows
from model_store.bundle.verdict import Verdict
from model_store.common.errors import Conflict, UserError, quoted
from model_store.common.files import write_model
from model_store.common.names import are_other_outcomes
from model_store.entities.counters.feed import Feed, counters_of
from model_store.entities.counters.runs import NO_EVENTS
from model_store.entities.counters.values import Counts
from model_store.entities.tables.edits import without_forgotten_cells
from model_store.entities.tables.stored import copy_table
from model_store.entities.tables.table import Table
from model_store.recipe import Recipe, recipe_of
from model_store.registry.paths import created
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.registry.summaries import local_names
from model_store.registry.tables import read_memory
from model_store.scoring.scorer import Scorer
from training.data.intake import Intake, hash_rows, take_in
from training.data.labelled import read_labelled
from training.data.labels import schema_for_labelled
from training.data.log import Log
from training.data.memory.for_versions import supply_fields
from training.data.memory.keeping import FORGETTING_LOCK, keep_memory, stored_in_history
from training.data.memory.table_files import StagedTable
from training.evaluate.data_check import check_log
from training.evaluate.gate import Gate, other_outcome
from training.evaluate.profiling import measure_log
from training.forgetting.histories import scrub_history
from training.history.history import History, learned_by
from training.outcomes.judging import judge_outcomes
from training.readers.reading import Reading

_ACTOR = "command line"


class Promoted(NamedTuple):
    version: str  # Its name in this store
    activated: bool
    gate: Verdict
    # What else the user should know
    note: str = ""


def _read_gate_log(paths: list[Path], recipe: Recipe, active: Bundle, folder: Path) -> Intake:
    log = Log(read_labelled(paths, Reading.for_version(active, recipe)), folder)
    schema = schema_for_labelled(active, log.columns, recipe)
    return take_in(log, schema, recipe, active.manifest.lineage.hashed_columns)


@dataclass
class Promoter:
    store: Store
    origin: Store
    # The labelled rows to judge on, if any, and the settings that describe them
    gate_paths: list[Path]
    recipe: Recipe
    accept: bool = False
    force: bool = False

    def _judge(self, candidate: Scorer, active: Bundle, workspace: Path) -> Verdict:
        bundle = candidate.bundle
        gate = Gate(active, recipe_of(active).gate, doubts_labels=self.accept, is_continued=False)
        if are_other_outcomes(bundle.outcome, active.outcome):
            return gate.verdict("undecided", other_outcome(bundle.outcome, active))
        if not self.gate_paths:
            return gate.verdict(
                "undecided", "no labelled rows were given to judge it on, as with --gate FILE"
            )
        intake = _read_gate_log(self.gate_paths, self.recipe, active, workspace / "log")
        own, theirs = (read_memory(each) for each in (self.store, self.origin))

        def tables(key: str) -> Table | None:
            return own.table(key) or theirs.table(key)

        for store, each in ((self.store, active), (self.origin, bundle)):
            supply_fields(intake.log, store, each, tables, self.recipe, workspace / "counting")
        baseline = Scorer(active)
        history = History.of(self.store, active)
        rows = ~learned_by(active, history, intake.hashed)
        if rows.any() and not self.accept:
            measured = measure_log(baseline, intake, rows, self.recipe.negative_rate)
            # Its size says nothing, since it is no day's log.
            measured.profile.rows = None
            if findings := check_log(
                measured, history.summary.profiles if history else [], baseline
            ):
                raise UserError(
                    f"The gate's log is suspect: {'; '.join(each.message for each in findings)}. "
                    "Give another, or --accept if the change is real. Nothing was promoted."
                )
        columns = bundle.manifest.lineage.hashed_columns
        hashed = hash_rows(
            intake.log, columns, intake.outcomes.labels, intake.schema.time, intake.hashed.times
        )
        rows &= ~learned_by(bundle, History.of(self.origin, bundle), hashed)
        rate = self.recipe.negative_rate
        verdict = gate.run(candidate, baseline, intake, rows, rate)
        if not verdict.figures:
            return verdict
        judged = dict.fromkeys(intake.outcomes.also, rows)
        return judge_outcomes(verdict, gate, [candidate, baseline], intake, judged, rate)

    def _copy_in(self, bundle: Bundle, verdict: Verdict, workspace: Path) -> str:
        staged = Bundle(Path(shutil.copytree(bundle.path, workspace / "bundle")))
        promotion = Promotion(
            store=str(self.origin.root), version=bundle.version, time=datetime.now(UTC)
        )
        manifest = staged.manifest.model_copy(
            update={"job": None, "gate": verdict, "promoted_from": promotion}
        )
        write_model(staged.path / file_names.MANIFEST, manifest)
        staged.verify()
        history = None
        if (source := self.origin.paths.history(bundle.id)).exists():
            history = Path(shutil.copytree(source, workspace / "history"))
        with self.store.default.lock(FORGETTING_LOCK):
            self._bring_memory(bundle, history, workspace)
            return self.store.publish(staged.path, history)

    def _bring_memory(self, bundle: Bundle, history: Path | None, workspace: Path) -> None:
        """The tables and counters that this store lacks, without what it has forgotten."""
        own, theirs = (read_memory(each) for each in (self.store, self.origin))
        for value in own.forgotten.values:
            if embedding_rows(bundle, value.field, value.key):
                raise Conflict(
                    f"{bundle.version} holds a value of {quoted(value.field)} that this store has "
                    "forgotten. Forget it there too, and train again."
                )
            if history:
                scrub_history(history, value.field, value.key)
        tables = []
        for at, key in enumerate(bundle.schema.stored_fields):
            if not (present := own.table(key)) or present.manifest.synthetic:
                part = created(workspace / f"table-{at}")
                table = copy_table(
                    theirs.require_table(key), part, partial(without_forgotten_cells, own.forgotten)
                )
                tables.append(StagedTable(table, part, []))
        counts = stored_in_history(history).current if history else None
        if bundle.schema.live and not counts:
            counts = Counts(Feed.of(bundle.schema, counters_of(bundle.schema)), [NO_EVENTS])
        keep_memory(self.store, tables, counts, _ACTOR)

    def promote(self, version: str) -> Promoted:
        store = self.store
        if store.root.resolve() == self.origin.root.resolve():
            raise UserError(f"{version} is in this store already; use `ctrserve activate`.")
        candidate = Scorer(self.origin.bundle(version))
        active = store.bundle() if store.state().serving.active else None
        name = local_names(store).get(candidate.bundle.id)
        if active and name == active.version:
            return Promoted(name, True, Verdict(passed=True, reason="It was active already."))
        with store.workspace() as workspace:
            if active and not active.manifest.synthetic:
                verdict = self._judge(candidate, active, workspace)
            else:
                verdict = Verdict(
                    passed=True, reason="There is no real version to compare it with."
                )
            name = name or self._copy_in(candidate.bundle, verdict, workspace)
        origin = {"store": str(self.origin.root), "version": version, "id": candidate.bundle.id}
        store.audit(
            "promote",
            actor=_ACTOR,
            version=name,
            origin=origin,
            verdict=verdict.verdict,
            reason=verdict.reason,
        )
        note = (
            Rollout(store, _ACTOR).go_live(name, verdict.compared_with, force=self.force)
            if verdict.passed
            else ""
        )
        return Promoted(name, store.state().serving.active == name, verdict, note)
