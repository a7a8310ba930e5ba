"""Programs that prepare for a task. They run under its limits, and what they print is kept apart."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import BinaryIO

from hpcflow.runner.shift import Shift, Unjudged

TAIL = 4000


def help_with(shift: Shift, argv: Sequence[str], env: dict[str, str]) -> tuple[bool, str]:
    """Whether it succeeded, and the end of what it printed."""
    import tempfile

    with tempfile.TemporaryFile() as log:
        outcome, _ = shift.run(argv, env, [(os.POSIX_SPAWN_DUP2, log.fileno(), stream) for stream in (1, 2)])
        if shift.link.board.verdict != "ok":
            raise Unjudged(outcome)
        return outcome.reason == "ok", outcome.error or tail(log)


def tail(file: BinaryIO, size: int = TAIL) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace").strip()
