"""The command that teaches a shell to complete commands, options and task names."""

from __future__ import annotations

import click
from click.shell_completion import get_completion_class

from hpcflow.views.console import show


@click.command(epilog="Example: hpcflow completion bash >> ~/.bashrc")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's script for completing commands and tasks."""
    completer = get_completion_class(shell)
    assert completer
    root = click.get_current_context().find_root().command
    show(completer(root, {}, "hpcflow", "_HPCFLOW_COMPLETE").source())
