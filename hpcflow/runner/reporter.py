"""Writing a runner's markers."""

from __future__ import annotations

import contextlib
import os
from collections import deque

from msgspec.structs import replace

from hpcflow.graph.outcomes import Outcome
from hpcflow.instance.logs import LogWriter
from hpcflow.instance.markers import Cancelling, Created, Finished, Marker, OutputSet, Provisional, Tolerating
from hpcflow.instance.timing import RateLimit
from hpcflow.util.units import NEVER

RING_DELAY = 0.02
LOST = Outcome("lost")


class Reporter:
    """Holds back an outcome that a signal to the whole job may have caused, and all that follows it.

    A scheduler signals a task and its runner in no fixed order, so such an outcome counts only if
    the runner outlives it by a grace period.
    """

    def __init__(self, path: str, grace: float, allowance: RateLimit, bell: int | None) -> None:
        self._log = LogWriter(path)
        self._grace, self._allowance, self._bell = grace, allowance, bell
        self._held: deque[tuple[float, Marker]] = deque()
        self._spoken: set[int] = set()  # tasks whose success means little without what is held
        self._due: list[Marker] = []
        self._unflushed = False
        self._ring_at = NEVER
        self._wary_until = self.written_at = 0.0

    def add(self, marker: Marker, now: float) -> None:
        delay = 0.0
        if type(marker) is Finished:
            succeeded = marker.outcome.reason == "ok" and not marker.outcome.then
            if succeeded and now >= self._wary_until:
                if self._held and marker.task not in self._spoken:
                    self._due.append(Provisional(marker.task, marker))
            elif marker.outcome.reason not in ("lost", "cancelled"):
                delay = self._grace
        elif self._held and isinstance(marker, OutputSet | Created | Tolerating | Cancelling):
            self._spoken.add(marker.task)
        if delay or self._held:
            self._held.append((now + delay if delay else 0, marker))
        else:
            self._due.append(marker)

    def add_at_once(self, marker: Marker) -> None:
        self._due.append(marker)

    def beware(self, now: float) -> None:
        """A signal may be on its way, and a script can exit with 0 after that has ended its child."""
        self._wary_until = now + self._grace

    def disown(self) -> None:
        """The job is being ended, so what is held back in doubt was its doing."""
        for until, marker in self._held:
            self._due.append(replace(marker, outcome=LOST) if until else marker)
        self._held.clear()

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def write(self, now: float, urgent: bool = False, busy: bool = False) -> float:
        """Write what is due, and return when to call again."""
        while self._held and self._held[0][0] <= now:
            self._due.append(self._held.popleft()[1])
        if not self._held:
            self._spoken.clear()
        if self._due:
            self._log.append(self._due)
            # While every slot has work, waking the head for each short task would only slow them.
            routine = busy and all(
                type(marker) is Finished or type(marker) is OutputSet for marker in self._due
            )
            self._ring_at = min(self._ring_at, now + RING_DELAY if routine else now)
            self._due, self._unflushed, self.written_at = [], True, now
        if self._ring_at <= (now if busy else now + RING_DELAY):
            self._ring_at = NEVER
            if self._bell is not None:
                with contextlib.suppress(BlockingIOError, BrokenPipeError):
                    os.write(self._bell, b"!")
        if self._unflushed and (urgent or self._allowance.free_at <= now):
            self._log.flush()
            self._allowance.spend(1, now)
            self._unflushed = False
        again = min(self._ring_at, self._allowance.free_at if self._unflushed else NEVER)
        return min(again, self._held[0][0]) if self._held else again
