"""tables and forget."""

from dataclasses import asdict
from typing import Any

import click

from ctrserve import options
from model_store.common.errors import UserError
from model_store.common.text import format_table
from model_store.recipe import Recipe
from model_store.registry.store import Store

_ACTOR = "command line"
_WAIT_SECONDS = 2.0


def put_file(
    store: Store,
    name: str,
    key: str | None,
    time: str | None,
    described: dict[str, Any],
    actor: str,
) -> dict[str, Any]:
    from training.data.memory.table_files import TableFile
    from training.table_upload import put_table

    recipe = Recipe().updated({name: value for name, value in described.items() if value})
    return put_table(store, TableFile(name, key), False if time == "none" else time, recipe, actor)


def forget_value(store: Store, field: str, value: str, actor: str) -> dict[str, Any]:
    from training.forgetting.forget import forget

    return asdict(forget(store, field, value, actor))


def _format_tables(described: list[dict[str, Any]]) -> str:
    rows = [
        [
            each["key"],
            f"{each['rows']:,}",
            str(len(each["columns"])),
            each["time"] or "",
            each["replaced"][:16].replace("T", " "),
            ", ".join(each["versions"][-5:]),
            "synthetic" if each["synthetic"] else "",
        ]
        for each in described
    ]
    headings = ["key", "rows", "columns", "time", "replaced", "read by", ""]
    return format_table([headings, *rows]) if rows else "The store has no tables."


@click.command()
@click.argument("action", type=click.Choice(["put"]), required=False, metavar="[put")
@click.argument("file", required=False, metavar="FILE[:KEY]]")
@click.option(
    "--time",
    metavar="COLUMN",
    help="The time from which a row holds, or none  [default: as before, or found]",
)
@options.option("--encoding", help="The file's text encoding  [default: utf-8]")
@options.option("--decimal", type=click.Choice([".", ","]), help="The file's decimal mark")
@options.store_option
@options.json_option
def tables(
    action: str | None,
    file: str | None,
    time: str | None,
    store: Store,
    as_json: bool,
    **described: Any,
) -> None:
    """List the stored tables, or replace one."""
    from model_store.registry.heartbeats import wait_for_memory
    from model_store.registry.tables import describe_table, memory_of, read_memory

    if not action:
        memory = read_memory(store)
        found = [describe_table(store, table) for table in memory.tables]
        notes = [f"{damage}." for damage in memory.damage]
    elif file:
        from training.data.memory.table_files import TableFile

        found = [put_file(store, *TableFile.parse(file), time, described, _ACTOR)]
        notes = found[0]["notes"]
        wait_for_memory(store, memory_of(store).new_revision(), _WAIT_SECONDS)
    else:
        raise UserError("Name the file, as in: ctrserve tables put items.csv:item_id")
    for note in notes:
        click.echo(note, err=True)
    if as_json:
        options.print_json(found[0] if action else {"tables": found})
    else:
        click.echo(_format_tables(found))


@click.command()
@click.argument("value", metavar="FIELD=VALUE")
@options.store_option
@options.json_option
def forget(value: str, store: Store, as_json: bool) -> None:
    """Remove a value from tables, counters, Redis and logs, and keep it out of later versions."""
    field, _, value = value.partition("=")
    done = forget_value(store, field, value, _ACTOR)
    if as_json:
        options.print_json(done)
        return
    removed = [
        *(f"the table of {key!r}" for key in done["tables"]),
        *(["the counters"] if done["counters"] else []),
        f"{done['logged_records']:,} logged records",
        f"{done['joined_rows']:,} joined rows",
        f"{done['sampled_rows']:,} rows kept for retraining",
    ]
    click.echo(f"Forgotten, and removed from: {', '.join(removed)}.")
    for name, text in (
        ("versions", "These versions still hold it, until they are removed"),
        ("uploads", "These uploads still hold it"),
        ("unreadable", "These could not be searched, and may hold it"),
    ):
        if done[name]:
            click.echo(f"{text}: {', '.join(done[name])}.")
    for note in done["notes"]:
        click.echo(note)
