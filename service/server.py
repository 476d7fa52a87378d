"""Starting uvicorn, and the application in each of its workers."""

import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import loky
import structlog
import uvicorn
from starlette.types import ASGIApp

from model_store.common.data_models import Strict
from model_store.common.errors import UserError
from model_store.common.logging import configure_logging
from model_store.common.processes import exit_with_parent
from model_store.feedback.settings import set_window
from model_store.registry.store import Store
from model_store.scoring.runtime import Device, choose_device
from service.settings import Settings

# uvicorn starts workers by import name, so the settings travel in the environment.
_PLAN_VARIABLE = "_CTRSERVE_PLAN"
_MAX_DEFAULT_WORKERS = 8
_log = structlog.get_logger()


class _Plan(Strict):
    settings: Settings
    device: Device
    snapshots: Path | None
    supervisor: int


def worker_app() -> ASGIApp:
    from service.app import create_app
    from service.worker import Worker

    plan = _Plan.model_validate_json(os.environ[_PLAN_VARIABLE])
    if os.getpid() != plan.supervisor:
        configure_logging()
        exit_with_parent(plan.supervisor)
        choose_device(plan.device)
    return create_app(Worker(plan.settings, plan.device, plan.snapshots))


def _completed(settings: Settings, device: Device) -> Settings:
    settings = settings.model_copy()
    store = Store(settings.store)
    cpus = loky.cpu_count()
    # Processes scale better than one model's threads. On a GPU, each would hold its own table.
    settings.workers = settings.workers or (
        1 if device == "cuda" else min(cpus, _MAX_DEFAULT_WORKERS)
    )
    settings.threads = settings.threads or max(cpus // settings.workers, 1)
    if store.is_read_only:
        if settings.log_impressions:
            raise UserError(
                f"--log-impressions needs to write to {store.root}, which is read-only."
            )
        _log.info("the store is read-only, so nothing can be retrained or swapped from here")
        settings.job_worker = False
        if not os.access(store.paths.admin_token, os.R_OK):
            return settings
    if settings.log_impressions and settings.attribution_seconds:
        set_window(store.paths, settings.attribution_seconds)
    if not settings.admin_token:
        settings.admin_token = store.secret(store.paths.admin_token)
        _log.info("the admin token is in a file", path=str(store.paths.admin_token))
    if settings.log_impressions and not settings.feedback_key:
        settings.feedback_key = store.secret(store.paths.feedback_key)
        _log.info("the feedback key is in a file", path=str(store.paths.feedback_key))
    return settings


def _check_address(host: str, port: int) -> None:
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


def prepare(settings: Settings) -> tuple[Settings, Device]:
    """Check what can be checked before any process starts, and fill in the defaults."""
    configure_logging()
    device, reason = choose_device(settings.device)
    _check_address(settings.host, settings.port)
    if settings.redis_url:
        from service.scoring.redis_tier import check_url

        check_url(settings.redis_url)
    _log.info("chose the device", device=device, reason=reason)
    return _completed(settings, device), device


def serve(settings: Settings, device: Device) -> None:
    _log.info(
        "starting",
        url=f"http://{settings.host}:{settings.port}",
        workers=settings.workers,
        threads=settings.threads,
    )
    # uvicorn raises SIGTERM again once it has drained; leave through the usual clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="ctrserve-") as folder:
        snapshots = Path(folder) if settings.workers != 1 else None
        plan = _Plan(settings=settings, device=device, snapshots=snapshots, supervisor=os.getpid())
        os.environ[_PLAN_VARIABLE] = plan.model_dump_json()
        uvicorn.run(
            f"{__name__}:{worker_app.__name__}",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            loop="uvloop",
            http="service.connections:Connection",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than a proxy's idle time, or it would send requests into closing connections.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=settings.drain_seconds,
            timeout_worker_healthcheck=60,
        )
