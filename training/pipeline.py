"""From log files to a published version."""

import hashlib
import shutil
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from model_store.bundle.reader import Bundle, Manifest
from model_store.common.errors import UserError
from model_store.recipe import Recipe
from model_store.registry.retention import prune_leftovers
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from training.common.machine import set_up_torch
from training.common.progress import Progress
from training.data.inputs import Inputs
from training.data.prepare import Prepared, prepare
from training.data.split import VALID
from training.evaluate.assessment import assess
from training.evaluate.comparison import compare_models, with_model
from training.evaluate.importance import permutation_importance
from training.export.bundling import write_bundle
from training.fit import distributed
from training.fit.id_dropout import RowLayout
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import Fitted, architecture_for, fit_adaptively
from training.fit.strategies.warm_start import warm_model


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
    network = store.bundle(recipe.interactions_from).manifest.details["architecture"]["network"]
    if network.get("interactions") is None:
        raise UserError(
            f"{recipe.interactions_from} has no selected interactions; train autofm or autodeepfm."
        )
    return recipe.updated(
        {"network": {"interactions": network["interactions"]}, "interactions_from": None}
    )


def _manifest(
    data: Prepared, recipe: Recipe, fitted: Fitted, fitter: Fitter, **identity: Any
) -> Manifest:
    model, (calibration, metrics, reliability) = (
        fitted.model,
        assess(fitted, data, recipe.negative_rate),
    )
    return Manifest(
        created=datetime.now(UTC),
        model=model.architecture.title,
        recipe=recipe,
        lineage=data.division.lineage,
        fingerprint=data.fingerprint,
        calibration=calibration,
        metrics=metrics,
        details={
            "architecture": model.architecture.model_dump(),
            "fits": [asdict(history) for history in fitter.histories],
            "reliability": reliability,
            "importance": permutation_importance(fitted.validated, data.schema, data.valid),
        },
        **identity,
    )


def build_bundle(
    inputs: Inputs,
    store: Store,
    workspace: Path,
    progress: Progress,
    device: torch.device,
    **identity: Any,
) -> Trained:
    recipe = _with_interactions(inputs.recipe, store)
    if recipe.model != "auto":
        architecture_for(recipe, 1)  # Bad settings fail before any reading.
    data = prepare(inputs, workspace, progress.say)
    if len(set(distributed.everyone(data.fingerprint))) > 1:
        raise UserError("The processes read different logs; give each the same files.")
    fitter = _fitter(data, recipe, device, progress, workspace)
    if recipe.model == "auto":
        trials = compare_models(recipe, fitter, None)
        pick = distributed.everyone(next(trial["model"] for trial in trials if trial["pick"]))[0]
        progress.say(f"Of {len(trials)} models compared, the pick is {pick}.")
        recipe = with_model(recipe, pick)
    architecture = architecture_for(recipe, len(data.schema.fields))
    progress.say(f"Training {architecture.title} on {device.type}.")
    lineage = data.division.lineage
    if (
        inputs.rival
        and lineage.parent
        and (parent := warm_model(inputs.rival, data, recipe, progress.say))
    ):
        fitter.parent, architecture = parent.to(device), parent.architecture
    else:
        lineage.parent = None
    fitted = fit_adaptively(architecture, fitter, data.own_validation)
    seen = data.division.fitted_before
    if fitted.model is not fitted.validated:
        seen = np.union1d(seen, data.division.hashes[data.division.rows(VALID)])
    shutil.rmtree(workspace / "bundle", ignore_errors=True)
    manifest = _manifest(data, recipe, fitted, fitter, **identity)
    return Trained(
        data, write_bundle(workspace / "bundle", fitted.model, data, manifest, seen, progress.say)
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
        distributed.processes(),
    )
    return f"train-{hashlib.sha256(repr(run).encode()).hexdigest()[:16]}"


def train_and_publish(
    inputs: Inputs, store: Store, device_name: str, synthetic: bool = False
) -> Bundle | None:
    """The new version. Under torchrun, None in every process but the first."""
    device = set_up_torch(device_name)
    prune_leftovers(store)
    with distributed.joined(device), store.workspace(_run_name(inputs)) as workspace:
        progress = Progress(quiet=distributed.rank() > 0)
        trained = build_bundle(inputs, store, workspace, progress, device, synthetic=synthetic)
        if distributed.rank():
            return None
        version = store.publish(trained.scorer.bundle.path)
    Rollout(store, "command line").replace_starter(version)
    return store.bundle(version)


def compare_on_log(
    inputs: Inputs, store: Store, device_name: str, names: list[str] | None
) -> list[dict[str, Any]]:
    device, progress = set_up_torch(device_name), Progress()
    with store.workspace() as workspace:
        data = prepare(inputs, workspace, progress.say)
        return compare_models(
            inputs.recipe, _fitter(data, inputs.recipe, device, progress, workspace), names
        )
