"""The instance's copies of the FlowIR packages that steps run, taken at the launch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import msgpack

from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout
from hpcflow.pytask.fingerprints import attribute_uses, fingerprint_plain
from hpcflow.util.errors import InputError, Problem

if TYPE_CHECKING:
    from hpcflow.steps.package import Package


def declared_packages() -> list[type[Package]]:
    module = sys.modules.get("hpcflow.steps.package")
    classes = [module.Package] if module else []
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in classes if isinstance(getattr(each, "package", None), (str, os.PathLike))]


def package_path(step: type[Package], folder: str) -> str:
    path = os.path.normpath(os.path.join(folder, step.package))
    if not os.path.exists(path):
        fix = "Give its path from the script's folder."
        raise InputError(Problem(f"there is no package {path}.", fix, f"{step.__name__}.package"))
    return path


def copy_of(root: str, path: str) -> str:
    return f"{Layout(root).workflow}/packages/{fingerprint_plain(path)}/{os.path.basename(path)}"


def copy_packages(root: str, folder: str) -> None:
    """A package that is one YAML file is read where it is, since its paths are relative to that place."""
    digests = {}
    for step in declared_packages():
        from hpcflow.flowir.copying import copy, make_folder, remove

        path = package_path(step, folder)
        if os.path.isdir(path):
            remove(target := copy_of(root, path))
            make_folder(os.path.dirname(target))
            copy(path, target, lambda entry: not _is_litter(entry.name) and entry.path != root)
            path = target
        digests[step.__name__] = fingerprint_plain(sorted(_stamps(path)))
    write_whole(_record(root), [msgpack.encode(digests)])
    _digests.cache_clear()


def _is_litter(name: str) -> bool:
    return name.endswith(".instance") or name in (".git", "__pycache__")


def _stamps(path: str) -> Iterator[tuple[str, int, int]]:
    files = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names] or [path]
    for file in filter(os.path.exists, files):
        status = os.stat(file)
        yield os.path.relpath(file, path), status.st_size, status.st_mtime_ns


def _record(root: str) -> str:
    return f"{Layout(root).workflow}/packages.msgpack"


@lru_cache(maxsize=1)
def _digests(root: str) -> dict[str, str]:
    with open(_record(root), "rb") as file:
        return msgpack.decode(file.read(), type=dict[str, str])


def packages_digest(root: str, step: type) -> str:
    """Of the packages that a step runs, or may create steps to run."""
    digests = sorted(_digests(root).items())
    return "".join(digest for name, digest in digests if name == step.__name__ or attribute_uses(step, name))
