"""The /admin routes for uploads and retraining."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request

from model_store.common.data_models import Strict
from model_store.common.input_files import files_within
from model_store.registry.jobs import Job, Jobs, RetrainRequest, new_name
from model_store.registry.retention import prune_jobs
from model_store.registry.store import Store
from service.api.admin.actor import Actor
from service.api.admin.uploads import RAW_BODY, receive_file
from service.settings import Settings

_LOG_CHARACTERS = 64 << 10


def routes(store: Store, settings: Settings) -> APIRouter:
    router = APIRouter()
    jobs = Jobs(store)

    def described(job: Job) -> dict[str, Any]:
        alive = jobs.has_worker()
        if job.state == "queued" and not alive:
            job.reason = "No worker is alive. The job waits until `ctrserve worker` runs."
        return job.model_dump(mode="json") | {"suspect": job.is_suspect, "worker_alive": alive}

    @router.post("/datasets", openapi_extra=RAW_BODY)
    async def upload(request: Request, actor: Actor) -> dict[str, Any]:
        """Store the raw body, a log in any format that `ctrserve train` reads."""
        name = new_name()
        size = await receive_file(request, store.paths.dataset(name), settings)
        await asyncio.to_thread(store.audit, "upload", actor=actor, dataset=name, bytes=size)
        await asyncio.to_thread(prune_jobs, store, settings)
        return {"dataset": name, "bytes": size}

    @router.post("/retrain", status_code=202)
    def retrain(request: RetrainRequest, actor: Actor) -> dict[str, Any]:
        """Queue a job. Settings that are left out are the active version's."""
        if request.files:
            files_within(settings.data_dir, request.files)
        job = jobs.submit(request)
        store.audit("retrain", actor=actor, job=job.job_id, request=job.request)
        return described(job)

    @router.get("/jobs")
    def list_jobs() -> dict[str, Any]:
        """Newest first."""
        return {
            "jobs": [described(job) for job in reversed(jobs.all())],
            "worker_alive": jobs.has_worker(),
        }

    @router.get("/jobs/{job_id}")
    def show_job(job_id: str) -> dict[str, Any]:
        job = jobs.get(job_id)
        log = ""
        with suppress(FileNotFoundError):
            log = store.paths.job_log(job_id).read_text(errors="replace")[-_LOG_CHARACTERS:]
        return described(job) | {"log": log}

    @router.post("/jobs/{job_id}/accept", status_code=202)
    def accept_log(job_id: str, actor: Actor, no_options: Strict | None = None) -> dict[str, Any]:
        """Say that a suspect log's change is real. Queues a new job, which trains on it."""
        job = jobs.accept(job_id)
        store.audit("accept", actor=actor, suspect_job=job_id, job=job.job_id)
        return described(job)

    @router.delete("/jobs/{job_id}")
    def cancel_job(job_id: str, actor: Actor) -> dict[str, Any]:
        job = jobs.cancel(job_id)
        store.audit("cancel", actor=actor, job=job_id)
        return described(job)

    return router
