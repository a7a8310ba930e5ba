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
from hpcflow.views.loading import LoadedRun


class AttemptRecord(Struct, gc=False):
    """One attempt of a task, as its runner's markers describe it."""

    task: int
    runner: str
    at: float  # when it started
    finished: Finished | None = None
    # Applies if `finished` is None. A parked attempt was stopped while it waited, to be replayed later.
    state: Literal["running", "parked", "lost"] = "lost"
    waited: bool = False  # it waited for other tasks, so not all of its time was work

    @property
    def ending(self) -> str:
        """How it ended, like "done" or "exit code 3", or else its `state`."""
        if self.finished is None:
            return self.state
        outcome = self.finished.outcome
        return "done" if outcome.succeeded else describe(outcome)


class RunHistory:
    """The attempts of all tasks, or only of the task `only`, which is far quicker to read."""

    def __init__(self, run: LoadedRun, only: int | None = None) -> None:
        self.attempts: dict[int, list[AttemptRecord]] = {}
        self.hellos: dict[str, Hello] = {}  # each runner's first marker, with its job and host
        self.last_seen: dict[str, float] = {}  # the time of each runner's last heartbeat
        self._unfinished: dict[tuple[int, str], AttemptRecord] = {}
        for record in _records(run, b"" if only is None else b'"task":%d' % only):
            if type(record) is MarkersRead:
                self._add_markers(record)
        for attempt in self._unfinished.values():
            if attempt is self.attempts[attempt.task][-1] and run.graph.state_of(attempt.task) == RUNNING:
                attempt.state = "running"
        # The search for one task may have passed over its runners' first markers. Their own logs have them.
        for attempt in () if only is None else self.attempts.get(only, ()):
            if attempt.runner not in self.hellos:
                first = read_lines(f"{run.layout.runners}/{attempt.runner}", 0, MARKERS, end=4096)[0][:1]
                self._add_markers(MarkersRead(attempt.runner, 0, first))

    def _add_markers(self, batch: MarkersRead) -> None:
        runner, unfinished = batch.runner, self._unfinished
        for marker in batch.markers:
            if type(marker) is Finished:
                if unfinished and (attempt := unfinished.pop((marker.task, runner), None)):
                    attempt.finished = marker
                else:
                    self._add(AttemptRecord(marker.task, runner, marker.at, marker))
            elif type(marker) is Started:
                unfinished[marker.task, runner] = self._add(AttemptRecord(marker.task, runner, marker.at))
            elif type(marker) is Blocked and (marker.task, runner) in unfinished:
                unfinished[marker.task, runner].waited = True
            elif type(marker) is Parked and (marker.task, runner) in unfinished:
                unfinished.pop((marker.task, runner)).state = "parked"
            elif type(marker) is Hello:
                self.hellos[runner] = marker
            elif type(marker) is Alive or type(marker) is Leaving:
                self.last_seen[runner] = marker.at

    def _add(self, attempt: AttemptRecord) -> AttemptRecord:
        self.attempts.setdefault(attempt.task, []).append(attempt)
        return attempt


def _records(run: LoadedRun, needle: bytes) -> Iterator[Record]:
    """The records that the run's state reflects. With a `needle`, only lines that hold it are decoded."""
    for epoch, limit in journals(run.layout).items():
        if epoch > run.position.epoch:
            break
        path = journal_path(run.layout, epoch)
        end = run.position.size if epoch == run.position.epoch else limit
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
