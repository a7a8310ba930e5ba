"""Paths into the instance. They follow it when it is moved, and an output's remember who made the file."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple


class Maker(NamedTuple):
    task: str
    folder: str


class Made(NamedTuple):
    """A file or folder as it was when it became an output."""

    task: str
    path: str
    size: int


unpacked_in: ContextVar[str] = ContextVar("unpacked_in")  # the instance
_met: ContextVar[list[Made] | None] = ContextVar("met", default=None)


def is_path(kind: type) -> bool:
    pathlib = sys.modules.get("pathlib")
    return pathlib is not None and issubclass(kind, pathlib.PurePosixPath)


def within(root: str, path: str) -> str:
    """From the instance if it is inside, and otherwise as it is."""
    for start in _spellings(root) if root else ():
        if path.startswith(start):
            return path[len(start) :]
    return path


@lru_cache(maxsize=8)
def _spellings(root: str) -> tuple[str, str]:
    return f"{root}/", f"{os.path.realpath(root)}/"


def place_of(path: Any, root: str) -> str:
    """Where a path object leads in the instance, or nothing."""
    make, parts = path.__reduce__()[:2]
    whole = os.path.join("", *parts) if make is type(path) else ""
    return inner if (inner := within(root, whole)) != whole else ""


def reduce_path(path: Any, root: str, maker: Maker | None) -> Any:
    if not (place := place_of(path, root)):
        return NotImplemented
    whole, task, size = f"{root}/{place}", "", 0
    if maker and f"{whole}/".startswith(f"{maker.folder}/"):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(whole)
            task, size = maker.task, status.st_size if stat.S_ISREG(status.st_mode) else 0
    # Whole, since containers find what to bind by reading pickles.
    return _load_path, (type(path), whole, len(root), task, size)


def _load_path(kind: Any, whole: str, root_length: int, task: str, size: int) -> object:
    path = unpacked_in.get() + whole[root_length:]
    if task and (met := _met.get()) is not None:
        met.append(Made(task, path, size))
    return kind(path)


@contextlib.contextmanager
def noting_made_files() -> Iterator[list[Made]]:
    """Lists those among the values that are unpacked meanwhile."""
    met: list[Made] = []
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)
