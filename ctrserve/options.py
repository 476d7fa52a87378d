"""Options that commands share. Each can also come from a CTRSERVE_* variable."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ValidationError

from model_store.common.errors import NotFound, UserError, describe_invalid
from model_store.registry.endpoints import (
    create_endpoint,
    delete_endpoint,
    find_endpoint,
    open_endpoint,
)
from model_store.registry.store import Store

PREFIX = "CTRSERVE_"

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]


def option(name: str, *others: str, **keywords: Any) -> Decorator:
    variable = PREFIX + name.split("/")[0].lstrip("-").replace("-", "_").upper()
    return click.option(name, *others, envvar=variable, show_default=True, **keywords)


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def options_from(kind: type[BaseModel]) -> Decorator:
    """An option for each field of the settings, which `validated` then checks."""
    options = []
    for name, field in kind.model_fields.items():
        flag = "--" + name.replace("_", "-")
        keywords = {"metavar": name.split("_")[-1].upper()}
        if field.annotation is bool:
            flag = f"{flag}/--no-{flag[2:]}"
            keywords = {}
        elif get_origin(field.annotation) is Literal:
            keywords = {"metavar": "|".join(get_args(field.annotation))}
        kind_of_value = bool if field.annotation is bool else str
        options.append(
            option(
                flag, default=field.default, type=kind_of_value, help=field.description, **keywords
            )
        )
    return together(*options)


def validated[Settings: BaseModel](kind: type[Settings], values: dict[str, Any]) -> Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError(f"Bad options: {describe_invalid(error)}.") from None


def can_train() -> bool:
    return all(map(find_spec, ("torch", "onnx", "safetensors", "jinja2", "sklearn")))


def require_training() -> None:
    if not can_train():
        raise UserError(
            "This needs PyTorch, which the base install leaves out. Install the `train` extra, "
            "as in: pip install '.[train]'"
        )


def print_json(value: object) -> None:
    click.echo(json.dumps(value, allow_nan=False))


store_option = option(
    "--store",
    default="models",
    metavar="DIR",
    callback=lambda _, __, path: Store(Path(path)),
    help="The folder of versions and jobs",
)


def endpoint_options(*, creates: bool = False) -> Decorator:
    """--store and --endpoint. The command gets the store as that endpoint sees it."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(store: Store, endpoint: str | None, **given: Any) -> Any:
            if endpoint is None:
                return command(store=store.default, **given)
            if is_new := creates and not find_endpoint(store, endpoint):
                create_endpoint(store, endpoint, "command line")
                click.echo(f"Created the endpoint {endpoint!r}.", err=True)
            opened = open_endpoint(store, endpoint)
            try:
                return command(store=opened, **given)
            except (UserError, OSError):
                if not find_endpoint(store, endpoint):
                    raise NotFound(f"The endpoint {endpoint!r} was deleted meanwhile.") from None
                if is_new:
                    with suppress(UserError):  # It stays if anything has come to be in it.
                        delete_endpoint(store, endpoint, "command line")
                raise

        return store_option(endpoint_option(run))

    return decorate


endpoint_option = option("--endpoint", metavar="NAME", help="[default: the default endpoint]")
json_option = option("--json", "as_json", is_flag=True, help="Print the result as JSON")
version_option = option("--version", help="[default: the active one]")
device_option = option("--device", default="auto", type=click.Choice(["auto", "cpu", "cuda"]))
data_argument = click.argument("data", nargs=-1, required=True)
file_options = together(
    option("--encoding", help="The files' text encoding  [default: utf-8]"),
    option(
        "--header",
        metavar="NAMES",
        callback=lambda _, __, names: (
            [name.strip() for name in names.split(",")] if names else None
        ),
        help="Names parted by commas, for files without a header line",
    ),
    option("--decimal", type=click.Choice([".", ","]), help="The files' decimal mark"),
    option(
        "--quotes/--no-quotes", default=None, help="Whether quotes enclose values  [default: yes]"
    ),
    option("--shown", metavar="COLUMN", help="The list of shown items, if a row is a request"),
    option("--clicked", metavar="COLUMN", help="The list of clicked items, likewise"),
)
outcome_options = together(
    option("--label", help="The label's column  [default: found by its name]"),
    option("--impressions", help="The column of impressions, when the label counts clicks"),
    option("--weight", help="The column of sample weights"),
    option("--negative-rate", type=float, help="The share of unclicked rows that the log kept"),
    option("--group", help="A column for grouped AUC, such as the user"),
    file_options,
)
