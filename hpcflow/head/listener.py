"""Reading the runners' logs, within the head's budget of file operations."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable

from hpcflow.head.desk import Desk
from hpcflow.instance import timing as pacing
from hpcflow.instance.journal import MarkersRead
from hpcflow.instance.layout import Layout
from hpcflow.instance.markers import Alive
from hpcflow.state.loading import read_runner, unread_markers

LOOK_FOR_STRAYS = 10.0  # seconds between listings, when no new runner is expected


class Listener:
    def __init__(self, layout: Layout, desk: Desk, hear: Callable[[MarkersRead], None]) -> None:
        self.layout, self.desk, self.state, self._hear = layout, desk, desk.state, hear
        self.allowance = pacing.Allowance(pacing.HEAD_SHARE * desk.site.limits.file_operations)
        self._sweep: deque[str] = deque()
        self._swept_at = self._listed_at = self._news_at = desk.now

    def expect_news(self) -> None:
        self._news_at = self.desk.now

    def read_all(self) -> None:
        for heard in unread_markers(self.layout, self.state):
            self._hear(heard)

    def read_whole(self, names: list[str]) -> None:
        for name in (*names, *self._new_names()):
            while self._read(name):
                pass

    def read_local(self) -> None:
        """A bell has rung."""
        desk, state = self.desk, self.state
        names = [name for name, runner in state.runners.items() if desk.is_local(runner)]
        starting = [n + "." for n, job in state.jobs.items() if job.state == "pending" and desk.is_local(job)]
        if starting:
            names += (name for name in self._new_names() if name.startswith(tuple(starting)))
        for name in names:
            while self._read(name) > 1 << 20:
                pass

    def sweep(self, all_have_bells: bool) -> float:
        """Read the logs that are due, and return when to call again."""
        state, now = self.state, self.desk.now
        if not self._sweep:
            silence = pacing.SLOWEST * 100 if all_have_bells else self._swept_at - self._news_at
            due = max(self._swept_at + pacing.pause_after(silence), self.allowance.free_at)
            if now < due:
                return due
            self._sweep.extend(state.runners)
            expected = sum(state.arrays[job.token].runners - job.departed for job in state.jobs.values())
            if expected > len(state.runners) or now - self._listed_at > LOOK_FOR_STRAYS:
                self._listed_at = now
                self.allowance.spend(pacing.READ, now)
                self._sweep.extend(self._new_names())
        while self._sweep and self.allowance.free_at <= now:
            self.allowance.spend(pacing.READ, now)
            self._read(self._sweep.popleft())
        self._swept_at = now
        return max(self.allowance.free_at, now + pacing.QUICKEST)

    def _new_names(self) -> list[str]:
        state = self.state
        return [
            n for n in os.listdir(self.layout.runners) if n not in state.runners and n not in state.departed
        ]

    def _read(self, name: str) -> int:
        """Returns the number of bytes read."""
        runner = self.state.runners.get(name)
        before = runner.offset if runner else 0
        heard = None if name in self.state.departed else read_runner(self.layout, self.state, name)
        if heard is None:
            return 0
        if any(type(marker) is not Alive for marker in heard.markers):
            self.expect_news()
        self._hear(heard)
        return heard.offset - before
