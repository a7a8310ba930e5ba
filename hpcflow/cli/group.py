"""The commands by name, each imported only when it is used, and how their errors are shown."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import click

from hpcflow.errors import HpcflowError, InputError
from hpcflow.views.console import say

MODULES = {
    "submit": "running",
    "plan": "running",
    "resume": "running",
    "wait": "running",
    "cancel": "running",
    "status": "looking",
    "ls": "looking",
    "site": "site",
    "doctor": "site",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"hpcflow.cli.{MODULES[cmd_name]}"), cmd_name
        )
        return command


@click.group(
    cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="hpcflow-bridge", prog_name="hpcflow")
def cli() -> None:
    """Run workflows on a laptop or a cluster."""


def run_command(command: click.Command, arguments: Sequence[str] | None = None, name: str = "hpcflow") -> int:
    """Run a command that may return its exit code. A user's mistake gets a message, not a traceback."""
    try:
        return int(command.main(arguments, name, standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 1
    except InputError as error:
        say("\n".join(f"error: {problem}" for problem in error.problems))
        return error.exit_code
    except HpcflowError as error:
        say(f"error: {error}")
        return error.exit_code
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        return 1
