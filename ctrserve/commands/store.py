"""score, evaluate, versions, activate and rollback."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ctrserve import options
from ctrserve.options import option
from ctrserve.output import figure, format_metrics
from model_store.common.input_files import find_files
from model_store.common.text_tables import format_table
from model_store.recipe import Recipe
from model_store.registry.rollout import Rollout
from model_store.registry.store import Store

if TYPE_CHECKING:
    from model_store.scoring.scorer import Scorer

_ACTOR = "command line"
_scoring_options = options.together(
    options.data_argument, options.version_option, options.device_option, options.store_option
)


def _scorer(store: Store, version: str | None, device: str) -> "Scorer":
    bundle = store.bundle(version)
    from model_store.scoring.runtime import choose_device
    from model_store.scoring.scorer import Scorer

    return Scorer(bundle, choose_device(device)[0])


@click.command()
@_scoring_options
@option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv or .parquet file  [default: standard output]",
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy columns to the output")
@options.encoding_option
def score(
    data: tuple[str, ...],
    version: str | None,
    device: str,
    store: Store,
    output: Path | None,
    keep: tuple[str, ...],
    encoding: str | None,
) -> None:
    """Write a `probability` for each row, in input order."""
    paths = find_files(data)
    scorer = _scorer(store, version, device)
    from training.offline import score_files

    kept = [name for names in keep for name in names.split(",")]
    score_files(scorer, paths, output, kept, encoding or "utf-8")


@click.command()
@_scoring_options
@options.outcome_options
@options.json_option
def evaluate(
    data: tuple[str, ...],
    version: str | None,
    device: str,
    store: Store,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure a version's accuracy and calibration on labelled rows."""
    recipe = Recipe().updated({name: value for name, value in given.items() if value is not None})
    paths = find_files(data)
    scorer = _scorer(store, version, device)
    from training.offline import evaluate_files

    metrics = evaluate_files(scorer, paths, recipe)
    if as_json:
        options.print_json({"version": scorer.version, **metrics})
    else:
        click.echo(format_metrics({scorer.version: metrics}))


@click.command()
@options.store_option
@options.json_option
def versions(store: Store, as_json: bool) -> None:
    """List the store's versions."""
    serving = store.state().serving
    summaries = store.summaries()
    if as_json:
        options.print_json({**serving.model_dump(), "versions": summaries})
        return
    roles = {version: role for role, version in reversed(serving.roles.items())}
    rows = [["version", "role", "created", "model", "valid AUC", "log loss", ""]]
    for summary in summaries:
        valid = summary.get("metrics", {}).get("valid", {})
        note = summary.get("damaged") or ("synthetic" if summary["synthetic"] else "")
        about = summary.get("created", "")[:16].replace("T", " "), summary.get("model", "")
        rows.append(
            [
                summary["version"],
                roles.get(summary["version"], ""),
                *about,
                figure(valid.get("auc")),
                figure(valid.get("logloss")),
                note,
            ]
        )
    click.echo(format_table(rows))


@click.command()
@click.argument("version")
@click.option("--force", is_flag=True, help="Accept a version that existing requests may not fit")
@options.store_option
def activate(version: str, force: bool, store: Store) -> None:
    """Serve a version. Returns once every running worker does."""
    store.bundle(version)
    click.echo(f"{Rollout(store, _ACTOR).activate(version, force=force).active} is active.")


@click.command()
@options.store_option
def rollback(store: Store) -> None:
    """Return to the version that was active before."""
    click.echo(f"{Rollout(store, _ACTOR).rollback().active} is active.")
