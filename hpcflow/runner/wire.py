"""What a runner and its workers say to each other."""

from __future__ import annotations

import mmap
from typing import get_args

import msgspec
from msgspec import Raw, Struct

from hpcflow.graph.outcomes import Reason
from hpcflow.instance.markers import Blocked, LogLine, Returned, TaskMarker
from hpcflow.instance.messages import Deliver


class Slot(Struct, frozen=True):
    """A task's share of the runner's node."""

    cores: tuple[int, ...]  # numbered from 0 within the runner's
    memory: int
    gpus: tuple[str, ...]


class Run(LogLine, tag="run"):
    parcel: Raw
    slot: Slot
    fresh: bool  # the first task is to be started however little time is left


class Wake(LogLine, tag="wake"):
    mail: list[Deliver]


class Pause(LogLine, tag="pause"):
    blocked: Blocked
    timeout: float | None


class Idle(LogLine, tag="idle"):
    """The worker will start no more of its parcel."""

    spoilt: bool = False  # a task left processes or threads behind


Order = Run | Wake
Report = TaskMarker | Returned | Pause | Idle
ORDERS: msgspec.json.Decoder[Order] = msgspec.json.Decoder(Order)
REPORTS: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)
_REASONS: tuple[Reason, ...] = get_args(Reason)


class Board:
    """Shared memory, for what must be known at once and without a system call."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 32)).cast("d")

    @property
    def command(self) -> int:
        """The process group of the program that is running, or 0. Set by the worker."""
        return int(self._cells[0])

    @command.setter
    def command(self, group: int) -> None:
        self._cells[0] = group

    @property
    def lease(self) -> float:
        """Until when the worker may start tasks. Set by the runner."""
        return self._cells[1]

    @lease.setter
    def lease(self, until: float) -> None:
        self._cells[1] = until

    @property
    def warned(self) -> bool:
        """Whether the current task has had the signal that it asked for. Set by the runner."""
        return bool(self._cells[3])

    @warned.setter
    def warned(self, warned: bool) -> None:
        self._cells[3] = warned

    @property
    def verdict(self) -> Reason:
        """Why the runner is ending the current task, or "ok"."""
        return _REASONS[int(self._cells[2])]

    @verdict.setter
    def verdict(self, reason: Reason) -> None:
        self._cells[2] = _REASONS.index(reason)
