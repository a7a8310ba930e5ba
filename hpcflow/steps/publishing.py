"""Copying results out of the instance."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout
from hpcflow.pytask.fingerprints import fingerprint_plain
from hpcflow.pytask.paths import relative_to_instance
from hpcflow.steps.calls import chore_of, create_chore
from hpcflow.steps.execution import Execution, current, perform
from hpcflow.steps.file import File
from hpcflow.steps.naming import CLAIMS
from hpcflow.steps.promise import PROMISES
from hpcflow.util.errors import HpcflowError
from hpcflow.util.units import MIB

Path = str | os.PathLike[str]


def publish(files: Path | Iterable[Path] | Mapping[str, Path], folder: Path) -> None:
    """Copy files into `folder` once they exist, each appearing whole. It does not wait.

    `files` is a file or folder, a list of them, a dict of them by their new names, or a promise of any
    of those. A file from an earlier run is replaced; two files of this run with one name are an error.
    """
    create_chore(current(), "steps.publish", (_as_files(files), os.path.abspath(folder)))


def _as_files(files: Any) -> Any:
    if type(files) in PROMISES or files is None:
        return files
    if isinstance(files, (str, os.PathLike)):
        return File(files)
    if isinstance(files, Mapping):
        return {name: _as_files(file) for name, file in files.items()}
    return [_as_files(file) for file in files]


def run_publish(ctx: Context) -> Outcome | None:
    return perform(ctx, _copy_all)


def _copy_all(execution: Execution) -> None:
    files, folder = execution.load_input(chore_of(execution))
    pairs = list(_targets(files, folder, named=False))
    for source, target in pairs:
        if os.path.commonpath([folder, target]) != folder or target == folder:
            raise HpcflowError(f"cannot publish {source} as {target}, which is not inside {folder}.")
        if os.path.commonpath([source, target]) == source and source != target:
            raise HpcflowError(f"cannot publish the folder {source} into itself.")
        _claim(execution.root, relative_to_instance(execution.root, source), target)
    for source, target in pairs:
        if os.path.isdir(source):
            _copy_folder(source, target)
        else:
            _copy(source, target)


def _targets(files: Any, place: str, named: bool) -> Iterable[tuple[str, str]]:
    if isinstance(files, (str, os.PathLike)):
        source = os.path.abspath(files)
        yield source, os.path.normpath(place if named else os.path.join(place, os.path.basename(source)))
    elif isinstance(files, Mapping):
        for name, inner in files.items():
            yield from _targets(inner, os.path.join(place, str(name)), named=True)
    elif files is not None:  # an Optional output
        for inner in files:
            yield from _targets(inner, place, named=False)


def _claim(root: str, source: str, target: str) -> None:
    digest = fingerprint_plain(target)
    claim = f"{Layout(root).workflow}/{CLAIMS}/{digest[:2]}/{digest}"
    os.makedirs(os.path.dirname(claim), exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(source, claim)
    if (first := os.readlink(claim)) != source:
        raise HpcflowError(
            f"two files would be published as {target}: {first} and {source}.\n"
            "  Name each, as in publish({f'{sample}.txt': step.total}, folder)."
        )


def _copy_folder(source: str, target: str) -> None:
    os.makedirs(target, exist_ok=True)
    for entry in os.scandir(source):
        (_copy_folder if entry.is_dir() else _copy)(entry.path, f"{target}/{entry.name}")


def _copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(source, "rb") as file:
        mode = os.fstat(file.fileno()).st_mode & 0o777
        write_whole(target, iter(lambda: file.read(4 * MIB), b""), mode)
