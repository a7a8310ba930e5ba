"""The commands that only look at a run."""

from __future__ import annotations

import click
import msgspec

from hpcflow.cli.options import instance_argument
from hpcflow.instance.manifest import find_instance
from hpcflow.views.console import show


@click.command()
@instance_argument
@click.option("--json", "as_json", is_flag=True)
def status(instance: str | None, as_json: bool) -> None:
    """Say where a run stands."""
    from hpcflow.views.status import read_status

    found = read_status(find_instance(instance))
    show(msgspec.json.encode(found).decode() if as_json else f"{found['state']}: {found['tasks']}")


@click.command()
@instance_argument
@click.option("--json", "as_json", is_flag=True)
def ls(instance: str | None, as_json: bool) -> None:
    """List a run's tasks."""
    from hpcflow.views.listing import read_rows

    for row in read_rows(find_instance(instance)):
        show(msgspec.json.encode(row).decode() if as_json else f"{row['state']:<10}{row['name']}")
