"""train, compare, inspect and export."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from ctrserve import options
from ctrserve.options import option
from ctrserve.output import format_comparison, format_metrics, with_outcomes
from model_store.common.errors import UserError
from model_store.common.input_files import find_files
from model_store.common.processes import quick_imports
from model_store.recipe import ModelName, Recipe, Refine, read_recipe
from model_store.registry.store import Store
from model_store.registry.summaries import local_names
from training.common.allocators import return_freed_memory

if TYPE_CHECKING:
    from training.data.intake import Inputs

_column_options = options.together(
    option(
        "--config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Settings in TOML",
    ),
    options.outcome_options,
    option("--also", multiple=True, metavar="COLUMN", help="Predict a further outcome too"),
    option(
        "--window",
        "windows",
        multiple=True,
        metavar="OUTCOME=SECONDS",
        help="How long after its impression a further outcome may come",
    ),
    option("--ignore", multiple=True, metavar="COLUMN", help="Leave a column out"),
    option("--keep", multiple=True, metavar="COLUMN", help="Use a column that looks like a leak"),
    option(
        "--table",
        "table_files",
        multiple=True,
        metavar="FILE[:KEY]",
        help="A table of users, items or the like to join and store; or a stored one's key",
    ),
    option("--live/--no-live", default=None, help="Count events as they come, which needs a feed"),
    option("--time", metavar="COLUMN", help="The event time  [default: found by its name]"),
)
_training_options = options.together(
    options.data_argument,
    _column_options,
    option("--valid", help="Validation rows  [default: a tenth of the log]"),
    option("--seed", type=int),
    option("--budget", type=float, help="Seconds for comparing models  [default: 300]"),
    options.device_option,
    options.json_option,
)


def _recipe(config: Path | None, **given: Any) -> Recipe:
    recipe = read_recipe(config) if config else Recipe()
    given |= {
        "columns": dict.fromkeys(given.pop("ignore"), "ignore"),
        "keep": [*recipe.keep, *given["keep"]],
        "also": [*recipe.also, *given["also"]],
        "windows": dict(text.rpartition("=")[::2] for text in given["windows"]),
    }
    if given["live"] and recipe.live:  # The config may name the counters.
        del given["live"]
    return recipe.updated({name: value for name, value in given.items() if value is not None})


def _inputs(data: tuple[str, ...], store: Store, given: dict[str, Any]) -> "Inputs":
    table_files = given.pop("table_files")
    recipe, paths = _recipe(**given), find_files(data)
    from model_store.registry.tables import read_memory
    from training.data.intake import Inputs
    from training.data.memory.table_files import TableFile

    tables = list(map(TableFile.parse, table_files))
    return Inputs(paths, recipe, tables=tables, memory=read_memory(store))


def _training_inputs(
    data: tuple[str, ...], valid: str | None, test: str | None, store: Store, given: dict[str, Any]
) -> "Inputs":
    options.require_training()
    return_freed_memory()
    held = [find_files([name]) if name else None for name in (valid, test)]
    inputs = _inputs(data, store, given)
    inputs.valid, inputs.test = held
    return inputs


@click.command()
@_training_options
@options.endpoint_options(creates=True)
@option("--test", help="Rows to report on, which training never sees")
@option(
    "--model", type=click.Choice([*get_args(ModelName), "auto"]), help="[default: edcn with FRNet]"
)
@option(
    "--refine", type=click.Choice(get_args(Refine)), help="[default: none once --model is given]"
)
@option("--precision", type=click.Choice(["float32", "int8"]))
@option(
    "--interactions-from", metavar="VERSION", help="Use the interactions that AutoFIS kept there"
)
def train(
    data: tuple[str, ...],
    valid: str | None,
    test: str | None,
    device: str,
    store: Store,
    as_json: bool,
    **given: Any,
) -> None:
    """Train on click logs and publish a version."""
    inputs = _training_inputs(data, valid, test, store, given)
    with quick_imports():
        from training.pipeline import train_and_publish

    published = train_and_publish(inputs, store, device)
    if published is None:  # Under torchrun, only the first process publishes.
        return
    manifest, version = published.manifest, published.version
    active = store.state().serving.active == version
    if as_json:
        options.print_json(
            {
                "version": version,
                "active": active,
                "model": manifest.model,
                "metrics": with_outcomes(manifest),
            }
        )
        return
    click.echo(format_metrics(with_outcomes(manifest)))
    where = f" --endpoint {store.endpoint}" if store.endpoint else ""
    step = "It is active." if active else f"To serve it: ctrserve activate {version}{where}"
    click.echo(f"Published {version} ({manifest.model}) in {published.path}. {step}")


@click.command()
@_training_options
@options.endpoint_options()
@option("--models", help="Names parted by commas, such as lr,deepfm,edcn+frnet  [default: all]")
def compare(
    data: tuple[str, ...],
    valid: str | None,
    models: str | None,
    device: str,
    store: Store,
    as_json: bool,
    **given: Any,
) -> None:
    """Train several models and compare accuracy, scoring cost and size."""
    inputs = _training_inputs(data, valid, None, store, given)
    from training.pipeline import compare_on_log

    names = [name.strip() for name in models.split(",")] if models else None
    trials = compare_on_log(inputs, store, device, names)
    if as_json:
        options.print_json({"models": list(map(asdict, trials))})
    else:
        click.echo(format_comparison(trials))


@click.command()
@click.argument("data", nargs=-1)
@_column_options
@option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the schema as a config",
)
@options.version_option
@options.endpoint_options()
@options.json_option
def inspect(
    data: tuple[str, ...],
    output: Path | None,
    version: str | None,
    store: Store,
    as_json: bool,
    **given: Any,
) -> None:
    """Show how a log's columns would be read or, without one, what a version holds."""
    return_freed_memory()
    from training import inspection

    if len(data) == 1 and data[0] in store.versions() and not Path(data[0]).exists():
        version = data[0]
        data = ()
    if output and output.exists():
        raise UserError(f"{output} exists, and may hold your edits; choose another file.")
    if data:
        inputs = _inputs(data, store, given)
        recipe = inputs.recipe
        if recipe.model != "auto" and (recipe.network or recipe.frnet or recipe.refine):
            options.require_training()
            from training.models.architecture import architecture_for

            architecture_for(recipe, 1)
        found = inspection.inspect_log(inputs)
    else:
        found = inspection.inspect_version(store.bundle(version), local_names(store))
    if output:
        output.write_text(found.config, encoding="utf-8")
    if as_json:
        options.print_json(found.facts)
    else:
        click.echo(found.text)
    if found.refusal:
        raise found.refusal


@click.command()
@option("--output", "-o", default="model.onnx", type=click.Path(dir_okay=False, path_type=Path))
@options.version_option
@options.endpoint_options()
def export(output: Path, version: str | None, store: Store) -> None:
    """Write one ONNX file, from ids to probabilities, with its vocabulary inside."""
    options.require_training()
    from training.export.standalone import export_standalone

    export_standalone(store.bundle(version), output)
    click.echo(output)
