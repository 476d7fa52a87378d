"""score, evaluate, versions, endpoints, activate, rollback and promote."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ctrserve import options
from ctrserve.options import option
from ctrserve.output import format_difference, format_endpoints, format_metrics, format_versions
from model_store.bundle.verdict import standing
from model_store.common.errors import UserError
from model_store.common.input_files import find_files
from model_store.recipe import Recipe
from model_store.registry.endpoints import (
    create_endpoint,
    delete_endpoint,
    describe_endpoints,
    open_endpoint,
)
from model_store.registry.rollout import Rollout, canary_ending
from model_store.registry.store import Store
from model_store.registry.summaries import summarise_versions

if TYPE_CHECKING:
    from model_store.scoring.scorer import Scorer

_ACTOR = "command line"
_scoring_options = options.together(
    options.data_argument, options.device_option, options.endpoint_options()
)
_force_option = click.option(
    "--force", is_flag=True, help="Accept a version with other fields or another label"
)
_expect_option = click.option(
    "--expect-active", metavar="VERSION", help="Refuse unless this version is active"
)


def _scorer(store: Store, version: str | None, device: str) -> "Scorer":
    bundle = store.bundle(version)
    from model_store.scoring.runtime import choose_device
    from model_store.scoring.scorer import Scorer

    return Scorer(bundle, choose_device(device)[0])


@click.command()
@_scoring_options
@options.version_option
@option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv or .parquet file  [default: standard output]",
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy columns to the output")
@options.file_options
def score(
    data: tuple[str, ...],
    version: str | None,
    device: str,
    store: Store,
    output: Path | None,
    keep: tuple[str, ...],
    **given: Any,
) -> None:
    """Write a `probability` for each row, in input order."""
    paths = find_files(data)
    scorer = _scorer(store, version, device)
    from training.offline import score_files

    kept = [name for names in keep for name in names.split(",")]
    click.echo(score_files(store, scorer, paths, output, kept, _described_log(given)), err=True)


def _described_log(given: dict[str, Any]) -> Recipe:
    return Recipe().updated({name: value for name, value in given.items() if value is not None})


@click.command()
@_scoring_options
@option(
    "--version",
    "names",
    multiple=True,
    help="Repeat it to compare versions  [default: the active one]",
)
@options.outcome_options
@options.json_option
def evaluate(
    data: tuple[str, ...],
    names: tuple[str, ...],
    device: str,
    store: Store,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure accuracy and calibration on labelled rows, and compare versions on them."""
    recipe = _described_log(given)
    paths = find_files(data)
    scorers = [_scorer(store, name, device) for name in dict.fromkeys(names or [""])]
    from training.evaluate.on_files import evaluate_files

    found = evaluate_files(store, scorers, paths, recipe)
    for note in found.notes:
        click.echo(note, err=True)
    differences = list(map(asdict, found.differences))
    if not as_json:
        click.echo("\n".join([format_metrics(found.metrics), *map(format_difference, differences)]))
        return
    each = [{"version": name, **figures} for name, figures in found.metrics.items()]
    options.print_json({"versions": each, "differences": differences} if differences else each[0])


@click.command()
@options.endpoint_options()
@options.json_option
def versions(store: Store, as_json: bool) -> None:
    """List the store's versions."""
    serving = store.state().serving
    summaries = summarise_versions(store)
    if as_json:
        options.print_json({**serving.model_dump(), "versions": summaries})
    else:
        click.echo(format_versions(summaries, serving))


@click.command()
@click.argument(
    "action", type=click.Choice(["create", "delete"]), required=False, metavar="[create|delete"
)
@click.argument("name", required=False, metavar="NAME]")
@click.option("--force", is_flag=True, help="Delete it even if it has versions or open jobs")
@options.store_option
@options.json_option
def endpoints(
    action: str | None, name: str | None, force: bool, store: Store, as_json: bool
) -> None:
    """List the store's endpoints, or create or delete one."""
    if action and name is None:
        raise UserError(f"Name the endpoint, as in: ctrserve endpoints {action} search")
    if action == "create":
        create_endpoint(store, name or "", _ACTOR)
    elif action == "delete":
        delete_endpoint(store, name or "", _ACTOR, force=force)
    found = describe_endpoints(store)
    if as_json:
        options.print_json({"endpoints": found})
    else:
        click.echo(format_endpoints(found))


@click.command()
@click.argument("version")
@_force_option
@_expect_option
@options.endpoint_options()
def activate(version: str, force: bool, expect_active: str | None, store: Store) -> None:
    """Serve a version, and end any canary. Returns once every running worker does."""
    store.bundle(version)
    canary = store.state().serving.canary
    serving = Rollout(store, _ACTOR, expect_active=expect_active).activate(version, force=force)
    ended = "" if serving.canary else canary_ending(canary, version)
    click.echo(f"{serving.active} is active. {ended}".strip())


@click.command()
@click.option("--to", metavar="VERSION", help="Refuse unless the rollback returns to this version")
@_expect_option
@options.endpoint_options()
def rollback(to: str | None, expect_active: str | None, store: Store) -> None:
    """Return to the version that was active before."""
    serving = Rollout(store, _ACTOR, expect_active=expect_active).rollback(to)
    click.echo(f"{serving.active} is active.")


@click.command()
@click.argument("version")
@click.option(
    "--from",
    "origin",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The store that has it",
)
@click.option(
    "--from-endpoint", metavar="NAME", help="Its endpoint there  [default: as --endpoint]"
)
@click.option(
    "--gate",
    multiple=True,
    metavar="FILE",
    help="Labelled rows to judge it on; it goes live if it is better",
)
@click.option("--accept", is_flag=True, help="Judge on those rows even if they are suspect")
@_force_option
@options.outcome_options
@options.endpoint_options(creates=True)
@options.json_option
def promote(
    version: str,
    origin: Path,
    from_endpoint: str | None,
    gate: tuple[str, ...],
    accept: bool,
    force: bool,
    store: Store,
    as_json: bool,
    **given: Any,
) -> None:
    """Bring a version from another store, with its lineage, through the gate."""
    recipe = _described_log(given)
    paths = find_files(gate)
    from training.promotion import Promoter

    source = open_endpoint(Store(origin), from_endpoint or store.endpoint)
    done = Promoter(store, source, paths, recipe, accept, force).promote(version)
    reason = f"{standing(done.version, done.activated)} {done.gate.reason} {done.note}".strip()
    if as_json:
        gate_found = done.gate.model_dump(mode="json")
        options.print_json(
            {
                "version": done.version,
                "activated": done.activated,
                "gate": gate_found,
                "reason": reason,
            }
        )
    else:
        click.echo(f"{version} of {origin} is {done.version} here. {reason}")
