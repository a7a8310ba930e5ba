"""Finding the site that the user means."""

from __future__ import annotations

import os

from hpcflow.site.model import Site
from hpcflow.util.errors import InputError, Problem, did_you_mean

SHIPPED = os.path.join(os.path.dirname(__file__), "shipped")
SITE_WIDE = "/etc/hpcflow/sites"
SUFFIXES = (".yaml", ".yml")


def choose_site(site: str, backend: str) -> Site:
    """The site for the values of --site and --backend, each of which may be empty."""
    source = "--site" if site else "$HPCFLOW_SITE"
    name = site or os.environ.get("HPCFLOW_SITE", "")
    if not name:
        return Site(backend=backend or "fork")
    from hpcflow.site.reading import read_site

    chosen = read_site(find_site(name, source))
    if backend and backend != chosen.backend:
        if backend == "fork":
            # A cluster's limits, Python and set-up lines are for its nodes, not for this machine.
            return Site(tasks=chosen.tasks)
        chosen.backend = backend
    return chosen


def user_folder() -> str:
    return os.path.join(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "hpcflow", "sites"
    )


def site_files() -> list[tuple[str, str]]:
    """The name and path of every site file. Of two with one name, the first hides the second."""
    site_wide = os.environ.get("HPCFLOW_SITE_PATH", SITE_WIDE).split(os.pathsep)
    found = []
    for folder in (user_folder(), *site_wide, SHIPPED):
        if os.access(folder, os.R_OK) and os.path.isdir(folder):
            files = map(os.path.splitext, sorted(os.listdir(folder)))
            found += [(name, os.path.join(folder, name + end)) for name, end in files if end in SUFFIXES]
    return found


def find_site(name: str, where: str, extended_by: str = "") -> str:
    """The file for a site's name or path. A file may extend a site of its own name."""
    path = os.path.join(os.path.dirname(extended_by), os.path.expanduser(name))
    if os.sep in name or name.endswith(SUFFIXES):
        if os.path.exists(path):
            return path
        raise InputError(Problem(f"there is no site file {path}.", "Check the path.", where))
    files = site_files()
    paths = [file for other, file in files if other == name]
    # Only a file that it hides can be what a file means by its own name.
    own = [i for i, file in enumerate(paths) if os.path.realpath(file) == os.path.realpath(extended_by)]
    if paths := paths[own[-1] + 1 :] if own else paths:
        return paths[0]
    if os.path.isfile(path):
        return path
    known = sorted({other for other, _ in files} - {name})
    fix = f"Choose one of: {', '.join(known)}. Or give a file's path, or write one with `hpcflow site init`."
    raise InputError(Problem(f"there is no site named {name!r}.", did_you_mean(name, known, fix), where))
