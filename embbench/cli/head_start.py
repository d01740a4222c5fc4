"""Starts the fork server first, so that it imports torch while the command imports and reads what it needs."""

from typing import TYPE_CHECKING

import click

from embbench.cli.options import Flags

if TYPE_CHECKING:
    from embbench.launch.fork_server import Server


def started_server(flags: Flags) -> "Server":
    """It is stopped when the command ends."""
    from embbench.launch.fork_server import Server  # --help does not need it

    return click.get_current_context().with_resource(
        Server(flags["threads"], verbose=flags["verbose"])
    )
