"""The service's settings. Each is also an option of `ctrserve serve` and a CTRSERVE_* variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from model_store.feedback.settings import LoopSettings
from model_store.registry.endpoints import DEFAULT_NAME
from model_store.registry.retention import Retention

MEGABYTE = 1 << 20
MAX_QUEUE = {"cpu": 2048, "cuda": 32768}


class WorkerSettings(Retention):
    store: Path = Field(Path("models"), description="The folder of versions and jobs")
    data_dir: Path | None = Field(None, description="Folder whose files a retrain may name")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where models run")


class Settings(WorkerSettings, LoopSettings):
    host: str = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="Port to listen on")
    workers: PositiveInt | None = Field(None, description="Processes [default: one a CPU, up to 8]")
    threads: PositiveInt | None = Field(
        None, description="Model threads a process [default: CPUs / workers]"
    )
    job_worker: bool = Field(True, description="Run retraining jobs here, if torch is installed")
    name: str = Field(DEFAULT_NAME, pattern=r"^[\w.-]+$", description="The default endpoint's name")

    admin_token: str | None = Field(None, description="Token for /admin [default: generated]")
    api_key: str | None = Field(None, description="Key for scoring [default: none needed]")
    feedback_key: str | None = Field(
        None, description="Key for /feedback and /events [default: generated]"
    )

    redis_url: str | None = Field(None, description="Redis for users' rows and rare embeddings")
    redis_cluster: bool = Field(False, description="The URL names a node of a Redis Cluster")
    redis_deadline_ms: PositiveFloat = Field(10, description="Longest wait for a Redis read")
    redis_ttl_seconds: PositiveInt = Field(86400, description="Life of a cached value")
    local_tier_mb: float = Field(256, ge=0, description="Hot embeddings kept in memory, with Redis")

    max_body_mb: PositiveFloat = Field(16, description="Largest request body")
    max_records: PositiveInt = Field(10_000, description="Most records in a request")
    max_queue: PositiveInt | None = Field(
        None, description="Records that may wait in a process [default: 2048, on CUDA 32768]"
    )
    max_upload_mb: PositiveFloat = Field(4096, description="Largest uploaded log")
    swap_timeout_seconds: PositiveFloat = Field(
        120, description="Time for workers to load a version"
    )
    drain_seconds: PositiveInt = Field(20, description="Time for open requests after SIGTERM")
