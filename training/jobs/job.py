"""One retraining job: check the log, train, gate, publish and, if the gate passes, activate."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from model_store.bundle.reader import Bundle
from model_store.bundle.verdict import Verdict, standing
from model_store.common.errors import BadBundle, NotReady, UserError
from model_store.recipe import Recipe, unknown_settings
from model_store.registry.jobs import Finding, JobProgress, Jobs, RetrainRequest
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store
from model_store.registry.tables import read_memory
from model_store.scoring.scorer import Scorer
from training.common.machine import set_up_torch
from training.common.progress import Progress
from training.data.intake import Intake, read_intake
from training.data.memory.for_versions import supply_fields
from training.data.memory.keeping import lineage_counts
from training.history.split import RESERVED
from training.history.suspects import set_aside
from training.jobs.planning import Plan, Planner
from training.jobs.request import inputs_for, recipe_for
from training.jobs.start import find_start
from training.outcomes.judging import judge_outcomes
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
        if time.monotonic() - self._written > 1:
            self._written = time.monotonic()
            with self._jobs.editing(self._job_id) as job:
                job.progress = JobProgress(
                    stage=self.title, step=self.step, steps=self.steps, status=self._status
                )


def _why_held(job_id: str, findings: list[Finding]) -> str:
    causes = "; ".join(finding.message for finding in findings)
    if findings[0].check == "overlap":
        step = "To train on it again, change a setting or set `warm_start` to false"
    elif all(finding.check == "late" for finding in findings):
        step = f"To learn it all the same, POST /admin/jobs/{job_id}/accept"
    else:
        step = f"Send it again mended or, if the change is real, POST /admin/jobs/{job_id}/accept"
    return f"The log is held, and nothing was trained: {causes}. {step}."


class _Retraining:
    def __init__(self, jobs: Jobs, job_id: str, holding: ExitStack) -> None:
        self._jobs = jobs
        self._store = jobs.store
        self._id = job_id
        self._holding = holding
        job = jobs.get(job_id)
        self._request = RetrainRequest.stored(job.request)
        self._accepts = job.accepts
        self._progress = _JobProgress(jobs, job_id)
        self._notes: list[str] = []

    def _hold(self, version: str) -> None:
        """Keep retention from removing it."""
        self._holding.enter_context(self._store.lock(version, shared=True))

    def _find_active(self) -> Bundle | None:
        """Unless it is a synthetic starter."""
        with self._store.lock("rollout"), suppress(NotReady):
            active = self._store.bundle()
            self._hold(active.version)
            return None if active.manifest.synthetic else active
        return None

    def run(self, data_dir: Path | None, device: str) -> None:
        store, request = self._store, self._request
        active = self._find_active()
        workspace = self._holding.enter_context(store.workspace(f"job-{self._id}"))
        base = active if request.inherit else None
        recipe = recipe_for(request, base)
        inputs = inputs_for(request, recipe, base, store, data_dir, workspace)
        inputs.memory = memory = read_memory(store)
        if base and recipe.live:
            inputs.lineage_counts = lineage_counts(store, find_start(store, base, recipe).rows_from)
        hashed_columns = active.manifest.lineage.hashed_columns if active else None
        intake = read_intake(inputs, workspace, self._progress.say, base, hashed_columns)
        self._notes = intake.notes
        if active:
            supply_fields(intake.log, store, active, memory.table, recipe, workspace / "baseline")
        if base and (unknown := unknown_settings(base)):
            intake.notes.append(
                f"Settings of {base.version} that need a later ctrserve are left out: {unknown}."
            )
        plan = self._plan(intake, recipe, active) if active else None
        if plan and plan.check.findings and not request.accept:
            self._hold_log(plan, intake)
            return

        retrain = plan.retrain if plan else None
        trained = build_bundle(
            inputs, intake, store, workspace, self._progress, set_up_torch(device), retrain
        )
        verdict = self._judge(plan, trained, recipe)
        trained.record(job=self._id, gate=verdict)
        with self._jobs.editing(self._id) as job:
            if job.state != "running":
                return
            job.version = version = trained.publish(store, held=not request.activate)
            job.gate = verdict
        self._hold(version)
        self._go_live(version, verdict)

    def _plan(self, intake: Intake, recipe: Recipe, active: Bundle) -> Plan:
        with self._store.lock("rollout"):
            start = find_start(self._store, active, recipe)
            self._hold(start.rows_from.version)
        plan = Planner(
            self._store, self._request, recipe, intake, active, start, self._accepts
        ).plan()
        self._notes = plan.check.notes
        for note in plan.check.notes[len(intake.notes) :]:
            self._progress.say(note)
        with self._jobs.editing(self._id) as job:
            job.check = plan.check
        return plan

    def _hold_log(self, plan: Plan, intake: Intake) -> None:
        self._notes = []
        if plan.checked is not None and plan.suspect is not None and plan.suspect.any():
            others = plan.checked & ~plan.suspect
            clicks = intake.outcomes.take(plan.suspect).class_rows[0]
            checks = {finding.check for finding in plan.check.findings}
            set_aside(self._store, self._id, intake.hashed, plan.suspect, others, clicks, checks)
            if others.any():
                self._notes = ["Sent again as it is, its other rows will be learned."]
        reason = _why_held(self._id, plan.check.findings)
        with self._jobs.editing(self._id) as job:
            job.gate = Verdict(
                passed=False, reason=reason, compared_with=plan.gate.baseline.version
            )
        self._finish(reason, activated=False)

    def _judge(self, plan: Plan | None, trained: Trained, recipe: Recipe) -> Verdict:
        if plan is None:
            return Verdict(passed=True, reason="There is no real version to compare it with.")
        gate = plan.gate
        if plan.incomparable:
            return gate.verdict("undecided", plan.incomparable, keeps_rows=False)
        try:
            baseline = Scorer(gate.baseline)
        except BadBundle as error:
            return gate.verdict("undecided", str(error).rstrip("."), keeps_rows=False)
        intake = trained.data.intake
        rows = trained.data.division.rows(RESERVED)[: len(plan.unlearned)] & plan.unlearned
        verdict = gate.run(trained.scorer, baseline, intake, rows, recipe.negative_rate)
        if not verdict.figures:
            return verdict
        later = {
            name: reserved & plan.unlearned_for(name, intake)
            for name, reserved in trained.reserved_for_outcomes.items()
        }
        scorers = [trained.scorer, baseline]
        return judge_outcomes(verdict, gate, scorers, intake, later, recipe.negative_rate)

    def _go_live(self, version: str, verdict: Verdict) -> None:
        note = ""
        if verdict.passed and self._request.activate:
            note = Rollout(self._store, f"job {self._id}").go_live(version, verdict.compared_with)
        elif verdict.passed:
            note = "The request said not to activate it."
        activated = self._store.state().serving.active == version
        self._finish(f"{standing(version, activated)} {verdict.reason} {note}".strip(), activated)

    def _finish(self, reason: str, activated: bool) -> None:
        with self._jobs.editing(self._id) as job:
            if job.state == "running":
                job.state = "succeeded"
                job.activated = activated
                job.reason = " ".join([reason, *self._notes])
        self._progress.say(reason)


def run_job(store: Store, job_id: str, data_dir: Path | None, device: str) -> None:
    jobs = Jobs(store)
    try:
        with ExitStack() as holding:
            _Retraining(jobs, job_id, holding).run(data_dir, device)
    except (UserError, OSError, MemoryError) as error:
        jobs.end_abruptly(job_id, str(error) or "Memory ran out.")
