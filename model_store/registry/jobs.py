"""Retraining jobs and uploaded logs, kept in the store so that they outlive any process."""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from model_store.bundle.verdict import Verdict
from model_store.common.data_models import Stored
from model_store.common.errors import (
    Conflict,
    NotFound,
    Overloaded,
    UserError,
    describe_invalid,
    quoted,
)
from model_store.common.files import is_locked, read_model, write_model
from model_store.recipe import Recipe
from model_store.registry.damage import aside_if_damaged
from model_store.registry.paths import created
from model_store.registry.schedule import LastSeconds
from model_store.registry.store import Store

MAX_QUEUED = 100
WORKERS_LOCK = "job-workers"
_NAME = re.compile(r"\d{8}-\d{12}-[0-9a-f]{6}")


def new_name() -> str:
    """Unique, and in order of creation."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S%f}-{secrets.token_hex(3)}"


def dataset_path(store: Store, name: str) -> Path:
    path = store.paths.dataset(name)
    if not _NAME.fullmatch(name) or not path.exists():
        raise NotFound(f"There is no dataset {quoted(name)}; upload it to /admin/datasets.")
    return path


class RetrainRequest(Recipe):
    """One source of rows, and any training settings that differ from the active version's."""

    dataset: str | None = None
    files: list[str] = Field([], max_length=1000, fail_fast=True)
    feedback: bool = False
    last_seconds: LastSeconds = None
    inherit: bool = Field(True, description="Start from the active version's schema and settings")
    warm_start: bool = True
    activate: bool = Field(True, description="Go live if the gate passes")
    accept: bool = Field(False, description="Train even if the log is suspect: its change is real")
    log_name: str | None = Field(
        None, max_length=256, description="An upload's name, for the record"
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.dataset is not None) + bool(self.files) + self.feedback != 1:
            raise ValueError("give exactly one of dataset, files and feedback")
        if self.last_seconds and not self.feedback:
            raise ValueError("last_seconds applies only to feedback")
        return self

    @classmethod
    def stored(cls, request: Mapping[str, Any]) -> Self:
        """A queued or scheduled request. What the user asked for must not be dropped unsaid."""
        try:
            return cls.model_validate(request)
        except ValidationError as error:
            raise UserError(
                f"The request needs a later ctrserve in the worker: {describe_invalid(error)}."
            ) from None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, include=set(Recipe.model_fields))


class Finding(Stored):
    """One way in which a log differs from those before it."""

    check: str
    field: str | None = None
    message: str


class DataCheck(Stored):
    """A log with any finding is suspect. Notes are worth knowing, and hold nothing back."""

    findings: list[Finding] = []
    notes: list[str] = []


class JobProgress(Stored):
    stage: str = ""
    step: int = 0
    steps: int = 0
    status: str = ""


class Job(Stored):
    job_id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"] = "queued"
    request: dict[str, Any]
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None
    progress: JobProgress = JobProgress()
    version: str | None = None
    activated: bool = False
    check: DataCheck | None = None
    gate: Verdict | None = None
    # The job whose suspect log this one trains on
    accepts: str | None = None
    # Why the job failed, or why its version is or is not live.
    reason: str | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_suspect(self) -> bool:
        """Whether its log was held, so that nothing was trained."""
        has_findings = bool(self.check and self.check.findings)
        return has_findings and self.state == "succeeded" and not self.version


class Jobs:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._paths = store.paths

    def has_worker(self) -> bool:
        return is_locked(self.store.default.paths.lock(WORKERS_LOCK))

    def submit(self, request: RetrainRequest, accepts: str | None = None) -> Job:
        with self.store.default.lock("jobs"):
            if request.dataset is not None:
                dataset_path(self.store, request.dataset)
            others = list(self.read_all())
            for other in others:
                if accepts and other.accepts == accepts and (other.is_open or other.version):
                    raise Conflict(f"Job {other.job_id} has accepted that log already.")
            if sum(job.state == "queued" for job in others) >= MAX_QUEUED:
                raise Overloaded(f"{MAX_QUEUED} jobs are queued already.")
            settings = request.model_dump(exclude_unset=True)
            job = Job(
                job_id=new_name(), request=settings, created=datetime.now(UTC), accepts=accepts
            )
            created(self._paths.job(job.job_id))
            write_model(self._paths.job_record(job.job_id), job)
        return job

    def accept(self, job_id: str) -> Job:
        """Queue a job for a suspect log again, now to be trained on."""
        held = self.get(job_id)
        if not held.is_suspect:
            raise Conflict(
                f"Job {job_id} did not hold its log as suspect, so there is nothing to accept."
            )
        return self.submit(RetrainRequest.stored(held.request | {"accept": True}), job_id)

    def _read(self, job_id: str) -> Job:
        path = self._paths.job_record(job_id)
        with aside_if_damaged(self._paths, path):
            if _NAME.fullmatch(job_id) and (job := read_model(path, Job)):
                return job
        raise NotFound(f"There is no job {quoted(job_id)}.")

    def read_all(self) -> Iterator[Job]:
        for path in sorted(self._paths.jobs.glob("*")):
            with suppress(NotFound):
                yield self._read(path.name)

    def get(self, job_id: str) -> Job:
        return self._settled(self._read(job_id))

    def all(self) -> list[Job]:
        """Oldest first."""
        return [self._settled(job) for job in self.read_all()]

    def _settled(self, job: Job) -> Job:
        if job.state == "running" and not is_locked(self._paths.job_lease(job.job_id)):
            return self.end_abruptly(job.job_id, "The worker stopped while the job was running.")
        return job

    @contextmanager
    def editing(self, job_id: str) -> Iterator[Job]:
        with self.store.default.lock("jobs"):
            job = self._read(job_id)
            yield job
            if not job.is_open:
                job.finished = job.finished or datetime.now(UTC)
            write_model(self._paths.job_record(job_id), job)

    def end_abruptly(self, job_id: str, reason: str) -> Job:
        """Close a job whose process is gone. It has failed, unless it got as far as publishing."""
        # With the disk full the record stays as it is, and the next reader comes to the same end.
        with suppress(OSError), self.editing(job_id) as job:
            if job.is_open:
                made = (b.version for b in self.store.bundles() if b.manifest.job == job_id)
                job.version = next(made, None)
                job.state = "succeeded" if job.version else "failed"
                job.reason = reason
                job.activated = (
                    bool(job.version) and job.version == self.store.state().serving.active
                )
        return job

    def cancel(self, job_id: str) -> Job:
        self.get(job_id)
        with self.editing(job_id) as job:
            if job.version or not (job.is_open or job.state == "cancelled"):
                done = "published" if job.version else job.state
                raise Conflict(f"Job {job_id} can no longer be cancelled: it has {done}.")
            job.state = "cancelled"
        return job
