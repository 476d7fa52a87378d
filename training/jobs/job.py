"""One retraining job: train, gate, publish and, if the gate passes, activate."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from model_store.bundle.reader import Bundle
from model_store.common.errors import BadBundle, NotReady, UserError
from model_store.common.input_files import files_within
from model_store.common.names import fold_name
from model_store.feedback.joined import training_lines
from model_store.recipe import Recipe, recipe_of
from model_store.registry.jobs import JobProgress, Jobs, RetrainRequest, Verdict, dataset_path
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from training.common.machine import set_up_torch
from training.common.progress import Progress
from training.data.inputs import Inputs
from training.evaluate.gate import run_gate
from training.fit.strategies.warm_start import NETWORK_SETTINGS
from training.pipeline import Trained, build_bundle


class _JobProgress(Progress):
    def __init__(self, jobs: Jobs, job_id: str) -> None:
        super().__init__()
        self._jobs = jobs
        self._job_id = job_id
        self._status = ""
        self._written = 0.0

    def show(self, status: str) -> None:
        super().show(status)
        self._status = status

    def advance(self) -> None:
        super().advance()
        if time.monotonic() - self._written > 0.5:
            self._written = time.monotonic()
            with self._jobs.editing(self._job_id) as job:
                job.progress = JobProgress(
                    stage=self.title, step=self.step, steps=self.steps, status=self._status
                )


def _recipe(request: RetrainRequest, base: Bundle | None) -> Recipe:
    recipe = recipe_of(base).inheritable() if base else Recipe()
    settings = request.settings
    if base and settings.get("model", recipe.model) != recipe.model:
        # One model's settings mean nothing to another.
        recipe = recipe.model_copy(
            update={name: getattr(Recipe(), name) for name in NETWORK_SETTINGS}
        )
    if request.feedback:
        if request.weight or request.negative_rate != 1:
            raise UserError("Joined feedback is neither weighted nor down-sampled.")
    elif base:
        before = recipe_of(base)
        for name, unset in (("negative_rate", "1"), ("weight", "null")):
            if getattr(before, name) != getattr(recipe, name) and name not in settings:
                raise UserError(
                    f"{base.version} was trained with {name} = {getattr(before, name)!r}, which "
                    f"describes its data. Give this log's {name}, or {unset} for none."
                )
    return recipe.updated(settings)


def _paths(
    request: RetrainRequest, inputs: Inputs, store: Store, data_dir: Path | None, workspace: Path
) -> list[Path]:
    if request.dataset is not None:
        return [dataset_path(store, request.dataset)]
    if request.files:
        return files_within(data_dir, request.files)
    keys = None
    if inputs.baseline and inputs.keep_schema:
        named = [
            *(field.name for field in inputs.baseline.schema.fields),
            *inputs.recipe.columns,
            inputs.recipe.group or "",
        ]
        keys = set(map(fold_name, named))
    since = time.time() - request.last_seconds if request.last_seconds else 0
    path = workspace / "feedback.jsonl"
    with path.open("wb") as file:
        file.writelines(training_lines(store.paths, since, keys))
    if not path.stat().st_size:
        raise UserError(
            "There is no joined feedback yet: no attribution window has closed on a shown record."
        )
    return [path]


def _verdict(trained: Trained, baseline: Bundle | None) -> Verdict:
    if baseline is None:
        return Verdict(passed=True, reason="there is no real version to compare it with")
    try:
        verdict = run_gate(trained.data, trained.scorer, Scorer(baseline))
    except BadBundle as error:
        verdict = Verdict(passed=False, reason=str(error).rstrip("."))
    return verdict.model_copy(update={"compared_with": baseline.version})


def _retrain(jobs: Jobs, job_id: str, data_dir: Path | None, device: str) -> None:
    store = jobs.store
    request = RetrainRequest.stored(jobs.get(job_id).request)
    progress = _JobProgress(jobs, job_id)
    baseline = None
    with ExitStack() as stack:
        with store.lock("rollout"), suppress(NotReady):
            active = store.bundle()
            stack.enter_context(store.lock(active.version, shared=True))
            baseline = None if active.manifest.synthetic else active
        workspace = stack.enter_context(store.workspace(f"job-{job_id}"))
        base = baseline if request.inherit else None
        recipe = _recipe(request, base)
        inputs = Inputs(
            [],
            recipe,
            baseline=baseline,
            keep_schema=bool(base),
            warm_start=bool(base) and request.warm_start,
        )
        inputs.train = _paths(request, inputs, store, data_dir, workspace)
        trained = build_bundle(inputs, store, workspace, progress, set_up_torch(device), job=job_id)
        verdict = _verdict(trained, baseline)
        with jobs.editing(job_id) as job:
            if job.state != "running":
                return
            job.version = version = store.publish(trained.scorer.bundle.path)
            job.gate = verdict
        stack.enter_context(store.lock(version, shared=True))
        activated = False
        reason = verdict.reason
        rollout = Rollout(store, f"job {job_id}")
        try:
            if verdict.passed and not request.activate and store.state().serving.active != version:
                reason += ", but the request said not to activate it"
            elif verdict.passed and baseline:
                activated = bool(rollout.activate(version, replacing=baseline.version))
            elif verdict.passed and not (activated := rollout.replace_starter(version)):
                reason = "another version became active meanwhile"
        except UserError as error:
            activated = store.state().serving.active == version
            reason = str(error).rstrip(".")
    with jobs.editing(job_id) as job:
        job.state = "succeeded"
        job.activated = activated
        job.reason = f"{version} is {'live' if activated else 'published and held'}: {reason}."
        progress.say(job.reason)


def run_job(store: Store, job_id: str, data_dir: Path | None, device: str) -> None:
    jobs = Jobs(store)
    try:
        _retrain(jobs, job_id, data_dir, device)
    except (UserError, OSError, MemoryError) as error:
        jobs.end_abruptly(job_id, str(error) or "Memory ran out.")
