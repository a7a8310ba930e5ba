"""Files that steps pass to each other, and publishing them outside the instance."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import PosixPath
from typing import Any

from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout
from hpcflow.pytask.fingerprints import fingerprint_plain
from hpcflow.pytask.paths import relative_to_instance
from hpcflow.steps.execution import (
    PUBLISHED_NAMES,
    Execution,
    create_internal_task,
    current,
    execute_task,
    internal_task_arguments,
    note_file,
)
from hpcflow.steps.promise import PROMISES
from hpcflow.util.errors import HpcflowError
from hpcflow.util.units import MIB


class File(PosixPath):
    """A file or folder that every node can see. It is made absolute when it is passed, and is not copied.

    It is a `pathlib.Path`. `resume --update` notices a change in its size or time.
    """

    _is_file_ = True  # lets other modules recognise a File without importing pathlib

    def __reduce__(self) -> Any:
        path = os.path.abspath(self)
        note_file(path)
        return type(self), (path,)

    @classmethod
    def _serialize(cls, val: Any) -> Any:
        return cls(val) if issubclass(type(val), (str, PosixPath)) else val

    _deserialize = _serialize


PathLike = str | os.PathLike[str]


def publish(files: PathLike | Iterable[PathLike] | Mapping[str, PathLike], folder: PathLike) -> None:
    """Copy files into `folder` once they exist, each appearing whole. It does not wait.

    `files` is a file or folder, a list of them, a dict of them by their new names, or a promise of any
    of those. A file from an earlier run is replaced; two files of this run with one name are an error.
    """
    create_internal_task(current(), "steps.publish", (_as_files(files), os.path.abspath(folder)))


def _as_files(files: Any) -> Any:
    """The argument of `publish`, with a File for each path."""
    if type(files) in PROMISES or files is None:
        return files
    if isinstance(files, (str, os.PathLike)):
        return File(files)
    if isinstance(files, Mapping):
        return {name: _as_files(file) for name, file in files.items()}
    return [_as_files(file) for file in files]


def run_publish(ctx: Context) -> Outcome | None:
    """The entry of the internal task that `publish` creates."""
    return execute_task(ctx, _copy_all)


def _copy_all(execution: Execution) -> None:
    files, folder = execution.load_input(internal_task_arguments(execution))
    pairs = list(_targets(files, folder, named=False))
    for source, target in pairs:
        if os.path.commonpath([folder, target]) != folder or target == folder:
            raise HpcflowError(f"cannot publish {source} as {target}, which is not inside {folder}.")
        if os.path.commonpath([source, target]) == source and source != target:
            raise HpcflowError(f"cannot publish the folder {source} into itself.")
        _reserve_target(execution.root, relative_to_instance(execution.root, source), target)
    for source, target in pairs:
        if os.path.isdir(source):
            _copy_folder(source, target)
        else:
            _copy(source, target)


def _targets(files: Any, destination: str, named: bool) -> Iterable[tuple[str, str]]:
    """Each source and its target. `destination` is the target itself if `named`, and else its folder."""
    if isinstance(files, (str, os.PathLike)):
        source = os.path.abspath(files)
        yield (
            source,
            os.path.normpath(destination if named else os.path.join(destination, os.path.basename(source))),
        )
    elif isinstance(files, Mapping):
        for name, inner in files.items():
            yield from _targets(inner, os.path.join(destination, str(name)), named=True)
    elif files is not None:  # an Optional output
        for inner in files:
            yield from _targets(inner, destination, named=False)


def _reserve_target(root: str, source: str, target: str) -> None:
    """Raise an error if another file of this run is published as `target`. A symlink records the first."""
    digest = fingerprint_plain(target)
    link = f"{Layout(root).workflow}/{PUBLISHED_NAMES}/{digest[:2]}/{digest}"
    os.makedirs(os.path.dirname(link), exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(source, link)
    if (first := os.readlink(link)) != source:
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
