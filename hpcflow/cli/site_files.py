"""`hpcflow site`: writing, listing and showing site files."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from hpcflow.backend import open_backend
from hpcflow.site.loading import choose_site, site_files, user_folder
from hpcflow.site.model import Site, Slurm
from hpcflow.site.reading import read_site
from hpcflow.site.writing import commented_text, site_text
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.views.console import one_line, say, show, shown_path
from hpcflow.views.screen import Screen
from hpcflow.views.table import draw_table


def _surveyed(site: Site) -> Site:
    with contextlib.closing(open_backend(site)) as backend:
        site = backend.survey()
    if site.backend == "slurm" and not site.contact.version:
        raise HpcflowError(
            "Slurm did not describe the cluster.\n  Run this where `scontrol show config` works."
        )
    return site


def _pyslurm_fits() -> bool:
    try:
        return bool(_surveyed(Site(backend="slurm", slurm=Slurm(interface="pyslurm"))))
    except HpcflowError:
        return False


def init(name: str, output: str, account: str, force: bool) -> None:
    if name and not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(
            Problem(f"{name!r} is no name for a site.", "For a file of your choice, use --output.")
        )
    site = _surveyed(Site(backend="slurm", account=account))
    text = commented_text(site, _pyslurm_fits())
    if output == "-":
        show(text.rstrip())
        return
    name = (name or site.contact.cluster).removesuffix(".yaml")
    path = output or os.path.join(user_folder(), f"{name}.yaml")
    os.umask(os.umask(0o022) | 0o022)  # its set-up lines run as this user
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    try:
        with open(path, "w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(Problem(f"{path} already exists.", "Give another name, or --force.")) from None
    show(path)
    say(
        f"Read it through, then prove it with: hpcflow doctor --site {shown_path(output) if output else name}"
    )


def list_sites() -> None:
    rows: dict[str, tuple[str, str, str]] = {}
    for name, path in site_files():
        if name not in rows:
            try:
                site = read_site(path)
                rows[name] = (site.backend, one_line(site.description), os.path.realpath(path))
            except InputError:
                rows[name] = ("", f"has mistakes: see `hpcflow site show {name}`", path)
    columns = dict(
        zip(("backend", "description", "file"), map(list, zip(*rows.values(), strict=True)), strict=True)
    )
    show("\n".join(draw_table(Screen(sys.stdout), {"name": list(rows), **columns})))


def show_site(name: str, ask: bool) -> None:
    site = choose_site(name, "slurm" if ask and not (name or os.environ.get("HPCFLOW_SITE")) else "")
    show(site_text(_surveyed(site) if ask else site).rstrip())
