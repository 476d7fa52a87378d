"""From log files to a published version."""

import hashlib
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version as installed_version
from pathlib import Path

import numpy as np
import torch

from model_store.bundle.details import Details
from model_store.bundle.manifest import Manifest
from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.recipe import Recipe
from model_store.registry.retention import RESUMABLE, prune_leftovers
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from training.common.machine import set_up_torch
from training.common.progress import Progress
from training.data.inputs import Inputs
from training.data.prepare import Prepared, prepare
from training.data.split import VALID
from training.evaluate.assessment import assess
from training.evaluate.comparison import Trial, compare_models, with_model
from training.evaluate.importance import permutation_importance
from training.export.bundling import write_bundle
from training.fit import distributed
from training.fit.id_dropout import RowLayout
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import fit_adaptively
from training.fit.strategies.warm_start import warm_model
from training.models.architecture import architecture_for


@dataclass
class Trained:
    data: Prepared
    scorer: Scorer  # Of the bundle, which is not published yet


def _fitter(
    data: Prepared, recipe: Recipe, device: torch.device, progress: Progress, workspace: Path
) -> Fitter:
    layout = RowLayout.of(data.schema, data.vocabulary)
    return Fitter(
        layout, data.train, data.valid, recipe.fit, device, progress, recipe.seed, workspace
    )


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


def build_bundle(
    inputs: Inputs,
    store: Store,
    workspace: Path,
    progress: Progress,
    device: torch.device,
    *,
    synthetic: bool = False,
    job: str | None = None,
) -> Trained:
    recipe = _with_interactions(inputs.recipe, store)
    if recipe.model != "auto":
        architecture_for(recipe, 1)  # Bad settings fail before any reading.
    data = prepare(inputs, workspace, progress.say)
    if len(set(distributed.all_gather(data.fingerprint))) > 1:
        raise UserError("The processes read different logs; give each the same files.")
    fitter = _fitter(data, recipe, device, progress, workspace)
    if recipe.model == "auto":
        trials = compare_models(recipe, fitter, None)
        pick = distributed.all_gather(next(trial.model for trial in trials if trial.pick))[0]
        progress.say(f"Of {len(trials)} models compared, the pick is {pick}.")
        recipe = with_model(recipe, pick)
    architecture = architecture_for(recipe, len(data.schema.fields))
    progress.say(f"Training {architecture.title} on {device.type}.")
    lineage = data.division.lineage
    if (
        inputs.baseline
        and lineage.parent
        and (parent := warm_model(inputs.baseline, data, recipe, progress.say))
    ):
        fitter.parent = parent.to(device)
        architecture = parent.architecture
    else:
        lineage.parent = None
    fitted = fit_adaptively(architecture, fitter, data.own_validation)
    seen = data.division.fitted_before
    if fitted.model is not fitted.validated:
        seen = np.union1d(seen, data.division.hashes[data.division.rows(VALID)])
    shutil.rmtree(workspace / "bundle", ignore_errors=True)
    assessment = assess(fitted, data, recipe.negative_rate)
    manifest = Manifest(
        created=datetime.now(UTC),
        synthetic=synthetic,
        job=job,
        model=fitted.model.architecture.title,
        recipe=recipe.model_dump(mode="json"),
        lineage=lineage,
        fingerprint=data.fingerprint,
        calibration=assessment.calibration,
        metrics=assessment.metrics,
    )
    details = Details(
        architecture=fitted.model.architecture,
        fits=list(fitter.histories),
        reliability=assessment.reliability,
        importance=permutation_importance(fitted.validated, data.schema, data.valid),
    )
    folder = workspace / "bundle"
    return Trained(
        data, write_bundle(folder, fitted.model, data, manifest, details, seen, progress.say)
    )


def _run_name(inputs: Inputs) -> str:
    """The same for the same command on the same files, which lets it resume."""
    paths = [*inputs.train, *(inputs.valid or ())]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    run = (
        stamps,
        inputs.recipe,
        installed_version("ctrserve"),
        distributed.rank(),
        distributed.world_size(),
    )
    return f"{RESUMABLE}{hashlib.sha256(repr(run).encode()).hexdigest()[:16]}"


def train_and_publish(
    inputs: Inputs, store: Store, device_name: str, synthetic: bool = False
) -> Bundle | None:
    """The new version. Under torchrun, None in every process but the first."""
    device = set_up_torch(device_name)
    prune_leftovers(store)
    with distributed.process_group(device), store.workspace(_run_name(inputs)) as workspace:
        progress = Progress(quiet=distributed.rank() > 0)
        trained = build_bundle(inputs, store, workspace, progress, device, synthetic=synthetic)
        if distributed.rank():
            return None
        version = store.publish(trained.scorer.bundle.path)
    Rollout(store, "command line").replace_starter(version)
    return store.bundle(version)


def compare_on_log(
    inputs: Inputs, store: Store, device_name: str, names: list[str] | None
) -> list[Trial]:
    device = set_up_torch(device_name)
    progress = Progress()
    with store.workspace() as workspace:
        data = prepare(inputs, workspace, progress.say)
        return compare_models(
            inputs.recipe, _fitter(data, inputs.recipe, device, progress, workspace), names
        )
