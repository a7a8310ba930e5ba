"""Every attempt and every runner of a run. The state keeps neither, so they are read from the journal."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from hpcflow.graph.outcomes import describe
from hpcflow.instance.epochs import journal_path
from hpcflow.instance.journal import RECORDS, MarkersRead, Record
from hpcflow.instance.logs import decode_prefix, read_lines
from hpcflow.instance.markers import MARKERS, Alive, Blocked, Finished, Hello, Leaving, Parked, Started
from hpcflow.state.loading import journals
from hpcflow.state.task_graph import RUNNING
from hpcflow.views.reading import Run


class Attempt(Struct, gc=False):
    task: int
    runner: str
    at: float
    finished: Finished | None = None
    # If it has not finished. A parked one was stopped while it waited, to be replayed.
    fate: Literal["running", "parked", "lost"] = "lost"
    waited: bool = False  # for other tasks, so that its time is not all work

    @property
    def ending(self) -> str:
        if self.finished is None:
            return self.fate
        outcome = self.finished.outcome
        return "done" if outcome.reason == "ok" and not outcome.then else describe(outcome)


class History:
    """Of all tasks, or, far more quickly, of just one."""

    def __init__(self, run: Run, only: int | None = None) -> None:
        self.attempts: dict[int, list[Attempt]] = {}
        self.hellos: dict[str, Hello] = {}
        self.last_seen: dict[str, float] = {}  # when each runner last gave the time
        self._open: dict[tuple[int, str], Attempt] = {}
        for record in _records(run, b"" if only is None else b'"task":%d' % only):
            if type(record) is MarkersRead:
                self._hear(record)
        for attempt in self._open.values():
            if attempt is self.attempts[attempt.task][-1] and run.graph.state_of(attempt.task) == RUNNING:
                attempt.fate = "running"
        for attempt in () if only is None else self.attempts.get(only, ()):
            if attempt.runner not in self.hellos:
                first = read_lines(f"{run.layout.runners}/{attempt.runner}", 0, MARKERS, end=4096)[0][:1]
                self._hear(MarkersRead(attempt.runner, 0, first))

    def _hear(self, heard: MarkersRead) -> None:
        runner, unfinished = heard.runner, self._open
        for marker in heard.markers:
            if type(marker) is Finished:
                if unfinished and (attempt := unfinished.pop((marker.task, runner), None)):
                    attempt.finished = marker
                else:
                    self._add(Attempt(marker.task, runner, marker.at, marker))
            elif type(marker) is Started:
                unfinished[marker.task, runner] = self._add(Attempt(marker.task, runner, marker.at))
            elif type(marker) is Blocked and (marker.task, runner) in unfinished:
                unfinished[marker.task, runner].waited = True
            elif type(marker) is Parked and (marker.task, runner) in unfinished:
                unfinished.pop((marker.task, runner)).fate = "parked"
            elif type(marker) is Hello:
                self.hellos[runner] = marker
            elif type(marker) is Alive or type(marker) is Leaving:
                self.last_seen[runner] = marker.at

    def _add(self, attempt: Attempt) -> Attempt:
        self.attempts.setdefault(attempt.task, []).append(attempt)
        return attempt


def _records(run: Run, needle: bytes) -> Iterator[Record]:
    """The records that the run's state reflects. Lines without `needle` are passed over."""
    for epoch, limit in journals(run.layout).items():
        if epoch > run.position.epoch:
            break
        path, end = (
            journal_path(run.layout, epoch),
            run.position.size if epoch == run.position.epoch else limit,
        )
        if needle:
            yield from decode_prefix(RECORDS, b"".join(_lines_with(needle, path, end)))[0]
            continue
        records, offset = read_lines(path, 0, RECORDS, end)
        while records:
            yield from records
            records, offset = read_lines(path, offset, RECORDS, end)
    yield from run.unread_markers


def _lines_with(needle: bytes, path: str, limit: float) -> Iterator[bytes]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end, limit = 0, int(min(limit, len(data)))
        while (found := data.find(needle, end, limit)) >= 0 and (end := data.find(b"\n", found) + 1):
            yield data[data.rfind(b"\n", 0, found) + 1 : end]
