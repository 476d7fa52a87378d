"""The `ctrserve` command."""

import os
import sys

import click

from ctrserve.commands import memory, remote, running, store, training
from ctrserve.options import PREFIX
from model_store.common.errors import UserError, nearest


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="ctrserve")
def commands() -> None:
    """Train click-through-rate models on a log, and serve them.

    Options can also come from variables: --redis-url is CTRSERVE_REDIS_URL.
    """


for _module in (training, store, memory, running, remote):
    for _member in vars(_module).values():
        if isinstance(_member, click.Command):
            commands.add_command(_member)


def _refuse_unknown_variables() -> None:
    known = {
        str(each.envvar)
        for command in commands.commands.values()
        for each in command.params
        if each.envvar
    }
    for name in os.environ:
        if name.startswith(PREFIX) and name not in known:
            raise UserError(f"{name} is not a setting; the nearest is {nearest(name, known)}.")


def run() -> None:
    try:
        _refuse_unknown_variables()
        commands()
    except (UserError, OSError, MemoryError) as error:
        cause = "Memory ran out." if isinstance(error, MemoryError) else error
        click.echo(f"Error: {cause}", err=True)
        sys.exit(2)
