"""Starting uvicorn, and the application in each of its workers."""

import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import loky
import structlog
import uvicorn
from starlette.types import ASGIApp

from model_store.common.data_models import Strict
from model_store.common.errors import UserError
from model_store.common.files import is_locked, locked
from model_store.common.logging import configure_logging
from model_store.common.processes import exit_with_parent
from model_store.feedback.settings import set_window
from model_store.registry.endpoints import name_default
from model_store.registry.store import Store
from model_store.scoring.runtime import Device, choose_device
from service.chores import Chores
from service.settings import Settings

# uvicorn starts workers by import name, so the settings travel in the environment.
_PLAN_VARIABLE = "_CTRSERVE_PLAN"
_MAX_DEFAULT_WORKERS = 8
_FOLDER_PREFIX, _FOLDER_LOCK = "ctrserve-replica-", "replica.lock"
_log = structlog.get_logger()


class _Plan(Strict):
    settings: Settings
    device: Device
    folder: Path
    chores: Chores
    supervisor: int


def worker_app() -> ASGIApp:
    from service.app import create_app
    from service.worker import Worker

    plan = _Plan.model_validate_json(os.environ[_PLAN_VARIABLE])
    if os.getpid() != plan.supervisor:
        configure_logging()
        exit_with_parent(plan.supervisor)
        choose_device(plan.device)
    return create_app(Worker(plan.settings, plan.device, plan.folder, plan.chores))


def _completed(settings: Settings, device: Device) -> Settings:
    settings = settings.model_copy()
    store = Store(settings.store)
    name_default(store, settings.name)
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
    if not (settings.feedback_key or store.is_read_only):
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
        from service.scoring.redis_cache import check_url

        check_url(settings.redis_url)
    _log.info("chose the device", device=device, reason=reason)
    return _completed(settings, device), device


@contextmanager
def _replica_folder() -> Iterator[Path]:
    """Encoded tables make it large, so any that a killed replica left is removed."""
    for old in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/{_FOLDER_LOCK}"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > 1 and not is_locked(old):
                shutil.rmtree(old.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, ignore_cleanup_errors=True) as name,
        locked(Path(name, _FOLDER_LOCK)),
    ):
        yield Path(name)


def serve(settings: Settings, device: Device, chores: Chores) -> None:
    _log.info(
        "starting",
        url=f"http://{settings.host}:{settings.port}",
        workers=settings.workers,
        threads=settings.threads,
    )
    # uvicorn raises SIGTERM again once it has drained; leave through the usual clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _replica_folder() as folder:
        plan = _Plan(
            settings=settings, device=device, folder=folder, chores=chores, supervisor=os.getpid()
        )
        os.environ[_PLAN_VARIABLE] = plan.model_dump_json()
        uvicorn.run(
            f"{__name__}:{worker_app.__name__}",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            loop="uvloop",
            http="service.connections.limits:Connection",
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
