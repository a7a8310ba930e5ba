"""A task's folders and files, from the node where it runs."""

from __future__ import annotations

import contextlib
import os
import stat


def set_aside(folder: str, target: str) -> None:
    if os.path.lexists(folder):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(folder, f"{target}-{os.urandom(2).hex()}" if os.path.lexists(target) else target)


def size_of(path: str) -> int:
    """A file's size, 0 for a folder, or -1 if there is neither."""
    try:
        status = os.stat(path)
    except OSError:
        return -1
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def checkpoint_stamp(folder: str) -> str:
    latest = size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.stat(f"{parent}/{name}")
                latest, size = max(latest, status.st_mtime_ns), size + status.st_size
    return f"{latest}-{size}" if latest else ""
