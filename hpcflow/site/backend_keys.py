"""The keys that backends add to site files.

A backend declares them as `KEYS` in its module `hpcflow_<name>.site_keys`. A Site holds their values as plain
data, so that runners and views can decode it without importing any backend.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from hpcflow.site.model import CLUSTER_BACKEND, LOCAL_BACKEND, Partition, Site
from hpcflow.util.errors import Problem, did_you_mean

PACKAGE_PREFIX = "hpcflow_"
# Fields that hpcflow fills in. They are not keys of a site file.
_NOT_IN_FILES = ("backend_keys", "connection", "capabilities")

T = TypeVar("T", bound=Struct)


class NoKeys(Struct):
    """For a backend that adds no keys in one of the two places."""


class BackendKeys(NamedTuple):
    """What one backend adds to site files. Each field of the Structs is a key, and needs a default."""

    site: type[Struct] = NoKeys  # at the top of the file
    partition: type[Struct] = NoKeys  # in each partition and profile
    implied_by: tuple[str, ...] = ()  # common keys that choose this backend, if nothing else in a file does


def read_keys(source: Site | Partition, kind: type[T]) -> T:
    """A backend's keys as its own Struct. Those of other backends are left out."""
    return msgspec.convert(source.backend_keys, kind)


def installed_backends() -> list[str]:
    """The names of the backends on Python's path. None of them is imported."""
    import pkgutil

    modules = (module.name for module in pkgutil.iter_modules())
    return [name.removeprefix(PACKAGE_PREFIX) for name in modules if name.startswith(PACKAGE_PREFIX)]


def is_installed(backend: str) -> bool:
    return backend.isidentifier() and find_spec(PACKAGE_PREFIX + backend) is not None


def unknown_backend(name: str, where: str = "") -> Problem:
    """The mistake of naming a backend that is not installed."""
    known = dict.fromkeys([LOCAL_BACKEND, CLUSTER_BACKEND, *installed_backends()])
    fix = did_you_mean(name.lower(), known, f"Choose one of: {', '.join(known)}.")
    return Problem(f"there is no backend named {name!r}.", fix, where)


def declared_keys(chosen: str) -> dict[str, BackendKeys]:
    """The keys of each installed backend, in order of name. `chosen` is the backend in use, if it is known.

    All backends count, since `--backend` can run one file on any of them.
    """
    declared = {}
    for name in sorted({*_packages_on_path(), chosen}):
        spec = find_spec(PACKAGE_PREFIX + name) if name.isidentifier() else None
        # Looked for before any import: a user's own script may be called hpcflow_something.
        folders = (spec and spec.submodule_search_locations) or ()
        if any(os.path.exists(f"{folder}/site_keys.py") for folder in folders):
            try:
                declared[name] = importlib.import_module(f"{PACKAGE_PREFIX}{name}.site_keys").KEYS
            except ImportError:
                if name == chosen:  # a broken backend must not stop those who use another
                    raise
    return declared


def file_keys(
    kind: type[Struct], declared: Mapping[str, BackendKeys], chosen: str
) -> dict[str, msgspec.structs.FieldInfo]:
    """The keys that a file can give for `kind`, with those of the backends, in the order that they are shown.

    If two backends declare the same key, the chosen one says how it is read.
    """
    if kind not in (Site, Partition):
        return _fields(kind)
    common = {key: field for key, field in _fields(kind).items() if key not in _NOT_IN_FILES}
    added: dict[str, Any] = {}
    for name, keys in declared.items():
        for key, field in _fields(keys.site if kind is Site else keys.partition).items():
            if key not in common and (key not in added or name == chosen):
                added[key] = field
    # Keys that a partition can also have follow `setup`, which is such a key too. The others come last.
    beside_setup = {key for keys in declared.values() for key in _fields(keys.partition)}
    order = list(common)
    at = order.index("setup") + 1
    order[at:at] = (key for key in added if key in beside_setup)
    fields = common | added
    return {key: fields[key] for key in (*order, *added)}


def _fields(kind: type[Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}


def _packages_on_path() -> list[str]:
    """Names that may be those of backends. This is quicker than pkgutil, which looks into every package."""
    folders = [folder or os.curdir for folder in sys.path]
    readable = (folder for folder in folders if os.path.isdir(folder) and os.access(folder, os.R_OK))
    names = (name for folder in readable for name in os.listdir(folder))
    return [name.removeprefix(PACKAGE_PREFIX) for name in names if name.startswith(PACKAGE_PREFIX)]
