"""One parcel on its way through a worker: time limits, returns, waits and printed text."""

from __future__ import annotations

import codecs
import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from hpcflow.graph.context import STDERR, STDOUT
from hpcflow.graph.model import REPLICA_MASK, Group
from hpcflow.graph.outcomes import Outcome, Reason
from hpcflow.instance import markers
from hpcflow.instance.logs import write_all
from hpcflow.instance.messages import Deliver, Parcel
from hpcflow.runner.exits import outcome_of
from hpcflow.runner.link import Setting
from hpcflow.runner.process import WorkerProcess
from hpcflow.runner.wire import Idle, Pause, Report, Slot, Wake
from hpcflow.util.units import NEVER

WORTH_TELLING = 0.05  # a start or a wait that is over sooner leaves no marker
KILL_WAIT = 10.0  # between SIGTERM and SIGKILL
END_MARGIN = 20.0  # a task's own limit comes this long before its job's
MAX_RELAYED = 1 << 20  # of one task's text; its files have all of it


class Lane:
    def __init__(
        self,
        setting: Setting,
        worker: WorkerProcess,
        parcel: Parcel,
        slot: Slot,
        depth: int,
        tell: Callable[[markers.Marker], None],
        now: float,
    ) -> None:
        self.setting, self.worker, self.parcel, self.slot, self._tell = setting, worker, parcel, slot, tell
        self.places = {item.task: place for place, item in enumerate(parcel.items)}  # of tasks not yet ended
        self.depth = depth
        self.mail: list[Deliver] = []
        self.pause: Pause | None = None  # while the slot is lent
        self.ready_since: float | None = None  # when it began to want the slot back
        self.over = self.spoilt = False
        self._allowed = len(parcel.items)
        self._overrun_at = now + 2 * parcel.span
        self._current: markers.Started | None = None
        self._started_at = self._paused_at = now
        self._untold: list[markers.Marker] = []
        self._has_output = False
        self._victims: set[int] = set()
        self._verdict: Reason = "ok"
        self._kill_at = NEVER
        self._warned: Reason | None = None  # of which end
        self._files: dict[int, tuple[int, codecs.IncrementalDecoder]] = {}
        self._relayed = 0
        worker.board.verdict, worker.board.warned = "ok", False
        worker.allow(self._allowed)

    @property
    def remaining(self) -> int:
        return len(self.places)

    def handle(self, report: Report, now: float) -> None:
        if type(report) is markers.Started:
            self._current, self._started_at, self._untold = report, now, [report]
            if report.checkpoint or self.parcel.items[self.places[report.task]].discard_checkpoint:
                self._tell_untold()
        elif type(report) is markers.Finished:
            self._finish(report)
        elif type(report) is Idle:
            self.spoilt |= report.spoilt
            self._close()
        elif type(report) is Pause:
            self.pause, self._paused_at = report, now
            self._untold.append(report.blocked)
            self.give_up_rest(now)
        elif type(report) is markers.Returned:
            self._return([task for task in report.tasks if task in self.places])
        else:
            self._has_output |= type(report) is markers.OutputSet
            self._tell(report)  # type: ignore[arg-type]

    def wants_slot(self, now: float) -> bool:
        timeout = self.pause.timeout if self.pause else None
        return bool(
            self.pause
            and not self.spoilt
            and (self.mail or (timeout is not None and now >= self._paused_at + timeout))
        )

    def wake(self, now: float) -> None:
        self._started_at += now - self._paused_at  # waiting uses none of its time limit
        self.pause, self.ready_since = None, None
        self._untold = [marker for marker in self._untold if type(marker) is not markers.Blocked]
        self.worker.send(Wake(self.mail))
        self.mail = []

    def park(self) -> None:
        """Stop a task that waits, so that it is replayed when its wait is over."""
        assert self._current
        self._tell_untold()
        self._tell(markers.Parked(self._current.task))
        del self.places[self._current.task]
        self._current, self.spoilt = None, True
        self._close()

    def give_up_rest(self, now: float, keep: int = 0) -> None:
        """Return the tasks that have not started, but for the first `keep` of the parcel."""
        if self._allowed > keep and (count := self.worker.revoke(self._allowed - keep)):
            self._allowed -= count
            rest = self.parcel.items[self._allowed : self._allowed + count]
            behind = now - self._started_at if self._current and not self.pause else 0
            self._return([item.task for item in rest], round(behind, 3))

    def kill(self, tasks: set[int], now: float) -> None:
        if victims := tasks & self.places.keys():
            self._victims |= victims
            self.give_up_rest(now)

    def abort(self, reason: Reason, now: float) -> None:
        """End the lane, whatever it is doing."""
        self.give_up_rest(now)
        self._warn(reason, now)
        self._terminate(reason, now, worker_too=True, gently=reason == "lost" and bool(self._warned))

    def died(self, status: int, now: float) -> None:
        if self._current:
            outcome = outcome_of(status)
            how = (
                f"signal {(outcome.exit_code or 0) - 128}"
                if os.WIFSIGNALED(status)
                else f"exit code {outcome.exit_code}"
            )
            outcome = replace(outcome, error=f"its process ended in the middle of the task, with {how}")
            if outcome.reason == "ok":
                outcome = replace(outcome, reason="error")
            elif outcome.reason == "killed" and self.setting.oom.has_struck():
                outcome = Outcome("memory", outcome.exit_code)
            seconds = round(now - self._started_at, 3)
            self.spoilt = True
            self._finish(markers.Finished(self._current.task, self._current.at, seconds, outcome))
        self.spoilt = True
        self._close()

    def tick(self, now: float) -> float:
        """Do what has come due, and return when to call again."""
        due = [self._kill_at]
        if now >= self._kill_at:
            self._kill_at = NEVER
            self.worker.signal(signal.SIGKILL, worker_too=self.spoilt)
        if not self._current:
            return min(due)
        if self._untold:
            tell_at = max(self._started_at, self._paused_at) + WORTH_TELLING
            self._tell_untold() if now >= tell_at else due.append(tell_at)
        place = self.places[self._current.task]
        if self._allowed > place + 1:
            if now >= self._overrun_at:
                self._return_overrun(place, now)
            due.append(self._overrun_at)
        if self.pause and self.pause.timeout is not None and not self.wants_slot(now):
            due.append(self._paused_at + self.pause.timeout)
        if self._verdict == "ok":
            due.append(self._enforce_limits(place, now))
        return min(*due, self._kill_at)

    def _return_overrun(self, place: int, now: float) -> None:
        items, keep = self.parcel.items, place + 1
        # A chain is no quicker elsewhere, unless the next link could go ahead on an early output.
        if not (self._has_output and now - self._started_at > self.parcel.span):
            while keep < self._allowed and items[keep].chained:
                keep += 1
        self.give_up_rest(now, keep)
        self._overrun_at = now + self.parcel.span

    def _enforce_limits(self, place: int, now: float) -> float:
        assert self._current
        resources = self.parcel.resources
        limit = self.setting.job_end
        if resources.seconds:
            own = self._started_at + resources.seconds
            limit = min(own, max(limit - END_MARGIN, (limit + self._started_at) / 2))
        doomed = self._current.task in self._victims
        if self.pause and not doomed:
            return NEVER
        if doomed or (resources.seconds and now >= limit):
            self.give_up_rest(now)
            if self._allowed == place + 1:  # or else the worker has moved on
                self._terminate(
                    "cancelled" if doomed else "time", now, worker_too=doomed or not self._group().spawns
                )
            return now + WORTH_TELLING
        if resources.signal and not self._warned:
            warn_at = max(limit - resources.signal_seconds, (limit + self._started_at) / 2)
            if now < warn_at:
                return warn_at
            self._warn("time" if resources.seconds else "lost", now)
        return limit if resources.seconds else NEVER

    def _warn(self, reason: Reason, now: float) -> None:
        if self._current and self.parcel.resources.signal and not self._warned:
            self.give_up_rest(now)
            self._warned, self.worker.board.warned = reason, True
            self.worker.warn(self.parcel.resources.signal_number, worker_too=not self._group().spawns)

    def _terminate(self, reason: Reason, now: float, worker_too: bool, gently: bool = False) -> None:
        self._verdict = self.worker.board.verdict = reason
        self.spoilt |= worker_too
        wait = max(KILL_WAIT, self.parcel.resources.signal_seconds if gently else 0)
        self._kill_at = min(self._kill_at, now + (0 if self.pause else wait))
        if not gently:
            self.worker.signal(signal.SIGTERM, worker_too)

    def _finish(self, marker: markers.Finished) -> None:
        # A program that ran out of time has been judged by the workflow's own rules.
        if self._verdict != "ok" and self.spoilt:
            marker.outcome = Outcome(self._verdict, marker.outcome.exit_code)
        elif self._warned and marker.outcome.reason != "ok":  # it has saved its work and given up
            marker.outcome = Outcome(self._warned, marker.outcome.exit_code)
        del self.places[marker.task]
        self._tell(marker)
        self._current, self._has_output, self._warned, self._relayed = None, False, None, 0
        self._untold = []
        if self.mail:
            self.mail = [letter for letter in self.mail if letter.task != marker.task]
        while self._files:
            os.close(self._files.popitem()[1][0])

    def _close(self) -> None:
        self.worker.revoke(len(self.parcel.items))
        self._return(list(self.places))
        self.over = True
        self.spoilt |= self._verdict != "ok"  # what ignored SIGTERM goes with the worker

    def _return(self, tasks: list[int], behind: float = 0) -> None:
        for task in tasks:
            del self.places[task]
        if tasks:
            self._tell(markers.Returned(tasks, behind))

    def _tell_untold(self) -> None:
        for marker in self._untold:
            self._tell(marker)
        self._untold = []

    def _group(self) -> Group:
        assert self._current
        return self.parcel.groups[self.parcel.items[self.places[self._current.task]].group]

    def keep_printed(self, stream: Literal[1, 2], data: bytes) -> None:
        """Most Python tasks print nothing, so their folder and files are made only now."""
        # Past the lease, the folder may be another attempt's.
        if not self._current or (stream not in self._files and time.monotonic() > self.worker.board.lease):
            return
        group, task = self._group(), self._current.task
        with contextlib.suppress(OSError):
            if stream not in self._files:
                folder = f"{self.setting.layout.root}/{group.task_folder(task & REPLICA_MASK)}"
                os.makedirs(folder, exist_ok=True)
                path = f"{folder}/{STDOUT if stream == 1 else STDERR}"
                file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
                self._files[stream] = file, codecs.getincrementaldecoder("utf-8")("replace")
            write_all(self._files[stream][0], data)
            if group.relays and (self._relayed < MAX_RELAYED or self.parcel.resources.local):
                self._relayed += len(data)
                self._tell(markers.Printed(task, stream, self._files[stream][1].decode(data)))
