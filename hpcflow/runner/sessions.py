"""Each worker leads a session, which holds all that its tasks start, whatever their process groups."""

from __future__ import annotations

import contextlib
import os


def signal_session(leader: int, number: int) -> None:
    """Signal the groups that the session's programs have made, but not the leader's own."""
    groups = set()
    with contextlib.suppress(FileNotFoundError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.getsid(int(name)) == leader:
                    groups.add(os.getpgid(int(name)))
    for group in groups - {leader}:
        signal_group(group, number)


def signal_group(group: int, number: int) -> None:
    try:  # noqa: SIM105
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        pass
