"""serve, worker and demo."""

import json
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ctrserve import options
from ctrserve.commands.memory import forget_value, put_file
from model_store.common.errors import UserError
from model_store.common.processes import start_child, supervised
from model_store.registry.paths import created
from model_store.registry.store import Store
from service.settings import Settings, WorkerSettings


def _work(settings: WorkerSettings) -> None:
    from model_store.common.logging import configure_logging
    from training.jobs.worker import run_worker

    configure_logging()
    run_worker(Store(settings.store), settings, settings.data_dir, settings.device)


def _monitor(settings: Settings) -> None:
    from model_store.common.logging import configure_logging
    from training.feedback.monitor import run_monitor

    configure_logging()
    run_monitor(Store(settings.store), settings)


def _train_starter(store: Store) -> None:
    if not store.versions():
        from training.starter import train_starter

        train_starter(store)


def _serve(settings: Settings) -> None:
    from service import server
    from service.chores import Chores

    settings, device = server.prepare(settings)
    with ExitStack() as helpers:
        if settings.job_worker and options.can_train():
            helpers.enter_context(supervised(_work, settings))
        if settings.log_impressions:
            helpers.enter_context(supervised(_monitor, settings))
        server.serve(settings, device, Chores(put_table=put_file, forget=forget_value))


@click.command()
@options.options_from(Settings)
def serve(**given: Any) -> None:
    """Score over HTTP."""
    _serve(options.validated(Settings, given))


@click.command()
@options.options_from(WorkerSettings)
@options.option("--starter", is_flag=True, help="Give an empty store a synthetic model first")
def worker(starter: bool, **given: Any) -> None:
    """Run retraining jobs."""
    options.require_training()
    settings = options.validated(WorkerSettings, given)
    if starter:
        # In a child, so that the waiting worker does not keep PyTorch in memory.
        start_child(_train_starter, Store(settings.store)).join()
    _work(settings)


@click.command()
@options.options_from(Settings)
@click.option(
    "--write-log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Only write the synthetic log",
)
@click.option(
    "--write-shop",
    type=click.Path(file_okay=False, path_type=Path),
    help="Only write a synthetic log with times, and its tables, into this folder",
)
@click.option(
    "--sales", is_flag=True, help="Give --write-log times, and the outcomes `sale` and `save`"
)
@click.option(
    "--rows", type=click.IntRange(1), default=30_000, show_default=True, help="Rows to write"
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed for what is written"
)
@click.pass_context
def demo(
    context: click.Context,
    /,
    write_log: Path | None,
    write_shop: Path | None,
    sales: bool,
    rows: int,
    seed: int,
    **given: Any,
) -> None:
    """Train on a synthetic log in a store of its own, and serve it."""
    if write_log:
        from pyarrow.csv import write_csv

        from training.synthetic import shop
        from training.synthetic.market import market, until_now

        if write_log.exists():
            raise UserError(f"{write_log} exists; choose another file.")
        if sales:
            write_csv(until_now(market(rows, seed)[0], days=14), write_log)
        else:
            shop().write_csv(write_log, rows, seed)
        return
    from training.synthetic.living_shop import shop_until_now

    if write_shop:
        if write_shop.exists() and any(write_shop.iterdir()):
            raise UserError(f"{write_shop} is not empty; choose another folder.")
        shop_until_now(seed).write(created(write_shop), rows)
        return
    options.require_training()
    with tempfile.TemporaryDirectory(prefix="ctrserve-demo-") as folder:
        if context.get_parameter_source("store") != click.core.ParameterSource.COMMANDLINE:
            given["store"] = folder
        settings = options.validated(Settings, given)
        store = Store(settings.store)
        _train_starter(store)
        if not store.bundle().manifest.synthetic:
            raise UserError(f"{store.root} holds real models; the demo needs a store of its own.")
        url = f"http://{settings.host}:{settings.port}"
        schema = store.bundle().schema
        body = json.dumps(
            shop_until_now().request() if schema.recalls else schema.example_request()
        )
        click.echo(
            f"\nTry it:\n  curl {url}/predict -H 'content-type: application/json' "
            f"-d {shlex.quote(body)}"
        )
        click.echo(f"The console is at {url}/console and the API's pages at {url}/docs.\n")
        _serve(settings)
