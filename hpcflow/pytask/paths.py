"""Pickling paths that lead into the instance.

Such a path follows the instance when it is moved. In an output it also records the task that made the
file and its size, so that a consumer can wait for the file or have it made again.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple


class Producer(NamedTuple):
    """The task whose output is being packed."""

    task: str
    folder: str


class OutputFile(NamedTuple):
    """A file or folder as it was when it became an output."""

    task: str
    path: str
    size: int


unpacking_root: ContextVar[str] = ContextVar("unpacking_root")  # the instance that is being read
_recorded: ContextVar[list[OutputFile] | None] = ContextVar("recorded", default=None)


def is_path(kind: type) -> bool:
    """Whether a class is one of pathlib's. It does not import pathlib, which is slow."""
    pathlib = sys.modules.get("pathlib")
    return pathlib is not None and issubclass(kind, pathlib.PurePosixPath)


def relative_to_instance(root: str, path: str) -> str:
    """A path relative to the instance if it is inside it, and otherwise unchanged."""
    for start in _root_prefixes(root) if root else ():
        if path.startswith(start):
            return path[len(start) :]
    return path


@lru_cache(maxsize=8)
def _root_prefixes(root: str) -> tuple[str, str]:
    return f"{root}/", f"{os.path.realpath(root)}/"


def path_in_instance(path: Any, root: str) -> str:
    """A path object as text relative to the instance, or "" if it leads elsewhere."""
    make, parts = path.__reduce__()[:2]
    whole = os.path.join("", *parts) if make is type(path) else ""
    return inner if (inner := relative_to_instance(root, whole)) != whole else ""


def reduce_path(path: Any, root: str, producer: Producer | None) -> Any:
    """Pickle's recipe for a path into the instance, or NotImplemented for any other path."""
    if not (relative := path_in_instance(path, root)):
        return NotImplemented
    whole, task, size = f"{root}/{relative}", "", 0
    if producer and f"{whole}/".startswith(f"{producer.folder}/"):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(whole)
            task, size = producer.task, status.st_size if stat.S_ISREG(status.st_mode) else 0
    return _load_path, (type(path), whole, len(root), task, size)


def _load_path(kind: Any, whole: str, root_length: int, task: str, size: int) -> object:
    """Rebuild a path under the instance's present location. `whole` is where it led when it was packed."""
    path = unpacking_root.get() + whole[root_length:]
    if task and (files := _recorded.get()) is not None:
        files.append(OutputFile(task, path, size))
    return kind(path)


@contextlib.contextmanager
def recording_output_files() -> Iterator[list[OutputFile]]:
    """Collect the output files in the values that are unpacked within this context."""
    files: list[OutputFile] = []
    token = _recorded.set(files)
    try:
        yield files
    finally:
        _recorded.reset(token)
