"""retrain, which talks to a running service."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from ctrserve import options
from ctrserve.options import option
from model_store.common.errors import UserError
from model_store.recipe import read_settings

if TYPE_CHECKING:
    from ctrserve.client import Job

# Any other end is 2, as for every error.
EXIT_STATUSES = {"better": 0, "undecided": 3, "worse": 4, "suspect": 5}


class _Reporter:
    """A line for each stage, so that a scheduler's log stays short."""

    def __init__(self) -> None:
        self._last = ""

    def __call__(self, job: "Job") -> None:
        line = f"Job {job.job_id} is {job.state}. {job.reason or job.progress.stage}".strip()
        if job.is_open and line != self._last:
            self._last = line
            click.echo(line, err=True)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@option("--url", required=True, help="The service")
@options.endpoint_option
@option("--admin-token", required=True, help="Safer in the variable CTRSERVE_ADMIN_TOKEN")
@option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Settings in TOML, where they differ from the active version's",
)
@click.option("--accept", is_flag=True, help="Train even if the log is suspect")
@click.option(
    "--activate/--no-activate", default=True, help="Go live if the gate passes  [default: yes]"
)
@click.option("--wait", is_flag=True, help="Wait for the verdict, and exit with it")
@options.json_option
def retrain(
    file: Path,
    url: str,
    endpoint: str | None,
    admin_token: str,
    config: Path | None,
    wait: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Upload a log to a running service, and retrain on it.

    With --wait the exit status is 0 for better, 3 for undecided, 4 for worse and 5 for a suspect
    log. Any failure is 2.
    """
    from tqdm import tqdm

    from ctrserve.client import Client, ServiceError

    if config:
        settings |= read_settings(config)
    with (
        Client(url, endpoint=endpoint, admin_token=admin_token) as client,
        tqdm(desc="Uploading", unit="B", unit_scale=True, disable=None, leave=False) as bar,
    ):

        def on_upload(sent: int, size: int) -> None:
            bar.total = size
            bar.update(sent - bar.n)

        try:
            job = client.retrain(
                file, wait=wait, on_upload=on_upload, on_progress=_Reporter(), **settings
            )
        except ServiceError as error:
            raise UserError(str(error)) from None
    if as_json:
        options.print_json(msgspec.to_builtins(job) | {"verdict": job.verdict})
    elif job.is_open:
        click.echo(f"Job {job.job_id} is {job.state}. {job.reason or ''}".strip())
    elif job.verdict:
        click.echo(job.reason)
    if job.is_open:
        return
    if not job.verdict:
        raise UserError(f"Job {job.job_id} ended as {job.state}. {job.reason or ''}".strip())
    if job.verdict == "better" and settings["activate"] and not job.activated:
        raise UserError(f"{job.version} passed its gate, but could not go live.")
    sys.exit(EXIT_STATUSES[job.verdict])
