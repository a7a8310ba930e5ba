"""The commands that set up a cluster."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING

import click

from hpcflow.site.loading import choose_site, read_site, site_files, user_folder
from hpcflow.site.model import CLUSTER_BACKEND, Site
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.views.console import Screen, draw_table, one_line, say, show, shown_path

if TYPE_CHECKING:
    from hpcflow.backend import Backend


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
    from hpcflow.instance.manifest import protect_from_others

    if name and not re.fullmatch(r"\w[\w.-]*", name):
        fix = "For a file of your choice, use --output."
        raise InputError(Problem(f"{name!r} is no name for a site.", fix))
    with _open(Site(backend=CLUSTER_BACKEND, account=account)) as backend:
        _ask_cluster(backend)
        text, cluster = backend.first_site_file(), backend.cluster_info().name
    if output == "-":
        show(text.rstrip())
        return
    name = (name or cluster).removesuffix(".yaml")
    path = output or os.path.join(user_folder(), f"{name}.yaml")
    protect_from_others()  # its set-up lines run as this user
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    try:
        with open(path, "w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(Problem(f"{path} already exists.", "Give another name, or --force.")) from None
    show(path)
    argument = shown_path(output) if output else name
    say(f"Read it through, then prove it with: hpcflow doctor --site {argument}")


@site.command("list", epilog="Example: hpcflow site list")
def list_sites() -> None:
    """List the sites that --site can name."""
    rows: dict[str, tuple[str, str, str]] = {}
    for name, path in site_files():
        if name not in rows:
            try:
                found = read_site(path)
                rows[name] = (found.backend, one_line(found.description), os.path.realpath(path))
            except InputError:
                rows[name] = ("", f"has mistakes: see `hpcflow site show {name}`", path)
    backends, descriptions, files = map(list, zip(*rows.values(), strict=True))
    columns = {"name": list(rows), "backend": backends, "description": descriptions, "file": files}
    show("\n".join(draw_table(Screen(sys.stdout), columns)))


@site.command("show", epilog="Example: hpcflow site show lumi")
@click.argument("name", default="", metavar="[NAME|FILE]")
@click.option("--site", "option", default="", hidden=True)
@click.option("--ask", is_flag=True, help="Add what the cluster says, as a run would.")
def show_site(name: str, option: str, ask: bool) -> None:
    """Check a site file, and print it merged with those that it extends."""
    from hpcflow.site.writing import site_text

    has_file = name or option or os.environ.get("HPCFLOW_SITE")
    chosen = choose_site(name or option, CLUSTER_BACKEND if ask and not has_file else "")
    if ask:
        with _open(chosen) as backend:
            chosen = _ask_cluster(backend)
    show(site_text(chosen).rstrip())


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
    from hpcflow.cli.doctor import check_site

    return check_site(choose_site(name, backend), profile, 60 * wait, mpi)


def _open(site: Site) -> contextlib.closing[Backend]:
    from hpcflow.backend import open_backend

    return contextlib.closing(open_backend(site))


def _ask_cluster(backend: Backend) -> Site:
    """The backend's site with the cluster's answers. Unlike a run, this fails if it gives none."""
    site = backend.survey()
    if error := backend.cluster_info().error:
        raise HpcflowError(error)
    return site
