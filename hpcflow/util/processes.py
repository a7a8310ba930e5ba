"""Processes that outlive their parent: names that stay true when an id is reused, and a log to print to."""

from __future__ import annotations

import contextlib
import os


def _start_of(pid: int) -> str | None:
    """When a live process started, in the kernel's ticks. Empty where the system does not say."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return None
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else fields[19].decode()
    return ""


def name_process(pid: int) -> str:
    return f"{pid}.{_start_of(pid) or ''}@{os.uname().nodename}"


def pid_of(name: str) -> int:
    return int(name.partition(".")[0])


def host_of(name: str) -> str:
    return name.partition("@")[2]


def is_alive(name: str) -> bool | None:
    """None if the process is on another host."""
    if host_of(name) != os.uname().nodename:
        return None
    return _start_of(pid_of(name)) == name.partition("@")[0].partition(".")[2]


def print_to(path: str) -> None:
    """Let go of the standard streams: read nothing, and append all output to a private file."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
