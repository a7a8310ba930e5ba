"""The commands that set up a cluster."""

from __future__ import annotations

import click

from hpcflow.site.loading import choose_site


@click.group(epilog="Example: hpcflow site init && hpcflow site list")
def site() -> None:
    """Write, list and show site files, which describe clusters."""


@site.command(epilog="Example: hpcflow site init mycluster --account p1234")
@click.argument("name", default="")
@click.option("-o", "--output", default="", metavar="FILE", help="Write here instead; - prints it.")
@click.option("--account", default="", metavar="NAME", help="The project to charge.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def init(name: str, output: str, account: str, force: bool) -> None:
    """Ask Slurm about this cluster, and write a site file into your config folder."""
    from hpcflow.cli import site_files as sites

    sites.init(name, output, account, force)


@site.command("list", epilog="Example: hpcflow site list")
def list_sites() -> None:
    """List the sites that --site can name."""
    from hpcflow.cli import site_files as sites

    sites.list_sites()


@site.command(epilog="Example: hpcflow site show lumi")
@click.argument("name", default="", metavar="[NAME|FILE]")
@click.option("--site", "option", default="", hidden=True)
@click.option("--ask", is_flag=True, help="Add what the cluster says, as a run would.")
def show(name: str, option: str, ask: bool) -> None:
    """Check a site file, and print it merged with those that it extends."""
    from hpcflow.cli import site_files as sites

    sites.show_site(name or option, ask)


@click.command(epilog="Example: cd $SCRATCH && hpcflow doctor --site mycluster")
@click.option("--site", "name", default="", metavar="NAME|FILE", help="The cluster. Default: $HPCFLOW_SITE.")
@click.option("--backend", default="", metavar="NAME", help="fork, slurm or dask; needs no site file.")
@click.option("--profile", default="", metavar="NAME", help="The profile or partition to try.")
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    metavar="MINUTES",
    help="How long the job may stay in the queue.",
)
@click.option("--mpi", is_flag=True, help="Also try the MPI launcher, in a second job of two nodes.")
def doctor(name: str, backend: str, profile: str, wait: float, mpi: bool) -> int:
    """Prove a site with one short job, run from the current folder."""
    from hpcflow.cli.doctor import examine

    return examine(choose_site(name, backend), profile, 60 * wait, mpi)
