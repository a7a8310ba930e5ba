"""Noticing that a workflow's files were edited after it was submitted."""

from __future__ import annotations

import os

import msgspec

from hpcflow.graph.front_end import Workflow
from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout


def note_sources(layout: Layout, workflow: Workflow) -> None:
    stamps = [(os.fsencode(path), _stamp(path)) for path in workflow.sources()]
    write_whole(layout.sources, [msgspec.json.encode(stamps)], 0o600)


def edited_sources(layout: Layout) -> str:
    """The first file that has changed, if any. One that cannot be seen from here does not count."""
    with open(layout.sources, "rb") as file:
        stamps = msgspec.json.decode(file.read(), type=list[tuple[bytes, str]])
    paths = ((os.fsdecode(path), stamp) for path, stamp in stamps)
    return next((path for path, stamp in paths if _stamp(path) not in (stamp, "")), "")


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}"
