"""From log files to a published version."""

import hashlib
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from model_store.bundle.details import Details
from model_store.bundle.manifest import EXTENDED_FORMAT, FORMAT, Manifest
from model_store.bundle.reader import Bundle
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.recipe import Recipe
from model_store.registry.paths import created
from model_store.registry.retention import RESUMABLE, prune_leftovers
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.registry.tables import read_memory
from model_store.scoring.scorer import Scorer
from training.common.machine import set_up_torch
from training.common.progress import Progress
from training.data.division import Retrain
from training.data.intake import Inputs, Intake, read_intake
from training.data.memory.forgotten_rows import has_forgotten, without_forgotten_values
from training.data.memory.hint import hint_at_counters
from training.data.memory.keeping import (
    FORGETTING_LOCK,
    check_memory,
    keep_memory,
    note_on_gap,
    save_lineage_counts,
)
from training.data.prepare import Prepared, prepare
from training.data.sampling import save_history
from training.evaluate.assessment import assess
from training.evaluate.comparison import Trial, compare_models, with_model
from training.evaluate.importance import permutation_importance
from training.export.bundling import amend_bundle, write_bundle
from training.fit import distributed
from training.fit.id_dropout import RowLayout
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import Fitted, fit_adaptively
from training.fit.strategies.warm_start import fit_onward
from training.fit.unreached import find_unreached
from training.history.split import VALID
from training.models.architecture import architecture_for
from training.outcomes.towers import TowerBuilder


@dataclass
class Trained:
    """A bundle and its history, which are not published yet."""

    data: Prepared
    scorer: Scorer
    history: Path
    # How many values the store had forgotten when the log was read
    forgotten_values: int
    reserved_for_outcomes: dict[str, np.ndarray]

    def record(self, **changes: Any) -> None:
        """Add to the manifest what was not known when the bundle was written."""
        amend_bundle(self.scorer.bundle, **changes)

    def publish(self, store: Store, held: bool = False) -> str:
        intake = self.data.intake
        with store.default.lock(FORGETTING_LOCK):
            self._refuse_forgotten(store)
            keep_memory(store, intake.tables.staged, intake.counts, "training")
            return store.publish(self.scorer.bundle.path, self.history, held=held)

    def _refuse_forgotten(self, store: Store) -> None:
        forgotten = read_memory(store).forgotten
        if len(forgotten.values) > self.forgotten_values:
            log = self.data.intake.log
            kept = without_forgotten_values(self.data.vocabulary, self.data.schema, forgotten)
            is_in_rows = any(log.map(lambda batch, _: has_forgotten(batch, forgotten).any()))
            if (
                is_in_rows
                or len(kept) < len(self.data.vocabulary)
                or self.data.intake.tables.staged
            ):
                raise UserError(
                    "A value was forgotten during training, so nothing was published. Train again."
                )


def _fitter(
    data: Prepared,
    recipe: Recipe,
    device: torch.device,
    progress: Progress,
    checkpoints: Path | None,
) -> Fitter:
    layout = RowLayout.of(data.schema, data.vocabulary)
    fitter = Fitter(
        layout, data.train, data.valid, recipe.fit, device, progress, recipe.seed, checkpoints
    )
    # With nothing replayed, a parent may have learned what these rows lack.
    if data.recent or not data.division.lineage.parent:
        fitter.unreached = find_unreached(data.schema, data.train.sample())
    return fitter


def _checkpoint_folder(workspace: Path, data: Prepared, recipe: Recipe) -> Path:
    """A checkpoint is of use only for the same rows in the same order, settings and parent."""
    division = data.division
    digest = hashlib.sha256(repr((recipe, division.lineage.ancestors[:1])).encode())
    digest.update(data.schema.model_dump_json().encode())
    digest.update(data.vocabulary["key"].to_numpy().data)
    for array in (division.ids, division.sides, division.outcomes.weights):
        digest.update(array.data)
    return created(workspace / f"checkpoints-{digest.hexdigest()[:16]}")


def _with_interactions(recipe: Recipe, store: Store) -> Recipe:
    """Copy another version's selection into the settings, which then outlive that version."""
    if not recipe.interactions_from:
        return recipe
    interactions = store.bundle(recipe.interactions_from).details.architecture.interactions
    if interactions is None:
        raise UserError(
            f"{recipe.interactions_from} has no selected interactions; train autofm or autodeepfm."
        )
    return recipe.updated({"network": {"interactions": interactions}, "interactions_from": None})


def _fit(data: Prepared, recipe: Recipe, fitter: Fitter, parent: Bundle | None) -> Fitted:
    architecture = architecture_for(recipe, len(data.schema.fields))
    fitter.say(f"Training {architecture.title} on {fitter.device.type}.")
    if not parent:
        return fit_adaptively(architecture, fitter, data.own_validation)
    parent.verify()
    fitter.say(f"Going on from the weights of {parent.version}.")
    return fit_onward(parent, data, fitter)


def _hint_at_counters(data: Prepared, logits: Doubles, recipe: Recipe, progress: Progress) -> None:
    intake, rows = data.intake, data.division.rows(VALID)
    if intake.times is not None and data.division.by_time and rows.any():
        arguments = rows, intake.times[rows], logits, data.valid.outcomes, recipe.live_delay
        if hint := hint_at_counters(intake.log, data.schema, *arguments):
            progress.say(hint)


def build_bundle(
    inputs: Inputs,
    intake: Intake,
    store: Store,
    workspace: Path,
    progress: Progress,
    device: torch.device,
    retrain: Retrain | None = None,
) -> Trained:
    recipe = _with_interactions(inputs.recipe, store)
    parent = retrain.parent if retrain else None
    recipe = recipe.updated({"tables": list(intake.schema.stored_fields)})
    check_memory(store, intake.tables.staged, intake.counts)
    if note := note_on_gap(store, intake.counts):
        progress.say(note)
    data = prepare(intake, inputs, workspace, progress.say, retrain)
    if len(set(distributed.all_gather(intake.hashed.fingerprint))) > 1:
        raise UserError("The processes read different logs; give each the same files.")
    fitter = _fitter(data, recipe, device, progress, _checkpoint_folder(workspace, data, recipe))
    if recipe.model == "auto":
        trials = compare_models(recipe, fitter, None)
        pick = distributed.all_gather(next(trial.model for trial in trials if trial.pick))[0]
        progress.say(f"Of {len(trials)} models compared, the pick is {pick}.")
        recipe = with_model(recipe, pick)
    fitted = _fit(data, recipe, fitter, parent)
    assessment = assess(fitted, data, recipe.negative_rate, retrain)
    if not (recipe.live or retrain):
        _hint_at_counters(data, assessment.held_logits, recipe, progress)
    data.division.lineage.lasting_shift = assessment.lasting_shift
    whole = TowerBuilder(data, fitted, assessment.calibration, fitter, retrain).build(
        recipe, workspace
    )
    manifest = Manifest(
        format=EXTENDED_FORMAT if data.schema.recalls or data.schema.outcomes else FORMAT,
        created=datetime.now(UTC),
        model=fitted.model.architecture.title,
        recipe=recipe.model_dump(mode="json"),
        lineage=data.division.lineage,
        fingerprint=intake.hashed.fingerprint,
        calibration=assessment.calibration,
        metrics=assessment.metrics,
        outcomes=whole.results,
    )
    details = Details(
        architecture=whole.model.architecture,
        fits=list(fitter.histories),
        reliability=assessment.reliability,
        importance=permutation_importance(fitted.validated, data.schema, data.valid),
        penalty_level=fitted.level,
    )
    bundle, history = workspace / "bundle", workspace / "history"
    for folder in (bundle, history):  # From a run that was interrupted
        shutil.rmtree(folder, ignore_errors=True)
    save_history(history, data, recipe, retrain)
    if intake.counts:
        save_lineage_counts(history, intake.counts)
    scorer = write_bundle(bundle, whole.model, data, manifest, details, progress.say)
    forgotten = len(inputs.memory.forgotten.values) if inputs.memory else 0
    return Trained(data, scorer, history, forgotten, whole.reserved)


def _run_name(inputs: Inputs) -> str:
    """The same for the same command on the same files, which lets it resume."""
    paths = [*inputs.train, *(inputs.valid or ())]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    run = (
        stamps,
        inputs.recipe,
        inputs.tables,
        installed_version("ctrserve"),
        distributed.rank(),
        distributed.world_size(),
    )
    return f"{RESUMABLE}{hashlib.sha256(repr(run).encode()).hexdigest()[:16]}"


def train_and_publish(inputs: Inputs, store: Store, device_name: str) -> Bundle | None:
    """The new version. Under torchrun, None in every process but the first."""
    device = set_up_torch(device_name)
    prune_leftovers(store)
    with distributed.process_group(device), store.workspace(_run_name(inputs)) as workspace:
        progress = Progress(quiet=distributed.rank() > 0)
        if inputs.recipe.model != "auto":
            architecture_for(inputs.recipe, 1)  # Bad settings fail before any reading.
        intake = read_intake(inputs, workspace, progress.say)
        trained = build_bundle(inputs, intake, store, workspace, progress, device)
        if distributed.rank():
            return None
        if inputs.synthetic:
            trained.record(synthetic=True)
        version = trained.publish(store)
    Rollout(store, "command line").activate_if_first(version)
    return store.bundle(version)


def compare_on_log(
    inputs: Inputs, store: Store, device_name: str, names: list[str] | None
) -> list[Trial]:
    device = set_up_torch(device_name)
    progress = Progress()
    with store.workspace() as workspace:
        data = prepare(
            read_intake(inputs, workspace, progress.say), inputs, workspace, progress.say
        )
        return compare_models(
            inputs.recipe, _fitter(data, inputs.recipe, device, progress, None), names
        )
