"""A runner's workers, and the lanes that they are in."""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
from collections.abc import Callable
from typing import Literal

from msgspec import Raw

from hpcflow.graph.front_end import find_entry
from hpcflow.instance.markers import Marker
from hpcflow.instance.messages import PARCELS, Parcel, ParcelName
from hpcflow.runner.lane import Lane
from hpcflow.runner.link import Setting
from hpcflow.runner.process import WorkerProcess
from hpcflow.runner.room import Room
from hpcflow.runner.wire import Run

MAX_WAITING = 256  # tasks that have lent their slot; each is a process
OVERLAP_AFTER = 0.5  # seconds for which such a task waits to get it back


class Crew:
    def __init__(
        self, setting: Setting, room: Room, tell: Callable[[Marker], None], private: list[int]
    ) -> None:
        self.setting, self.room, self._tell = setting, room, tell
        self.lanes: dict[WorkerProcess, Lane] = {}
        self.freed = False  # a slot has become free
        self.lease = 0.0
        self.pipes = select.poll()
        self._private = private  # the runner's own descriptors
        self._lending: set[Lane] = set()
        spare_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100
        self._most_waiting = max(1, min(MAX_WAITING, spare_files // 9 - 2 * setting.brief.cores))
        self._spare: list[WorkerProcess] = []
        self._owners: dict[int, WorkerProcess] = {}  # by pipe
        self._workers: dict[int, WorkerProcess] = {}  # by process id

    @property
    def is_busy(self) -> bool:
        return len(self.lanes) > len(self._lending) or not all(lane.pause for lane in self._lending)

    @property
    def is_lending(self) -> bool:
        return bool(self._lending)

    def renew_lease(self, until: float) -> None:
        self.lease = until
        for worker in self.lanes:
            worker.board.lease = until

    def has_room_for(self, label: ParcelName) -> bool:
        """A task that waits still holds its memory and GPUs. Only deeper work may borrow those."""
        holding = [lane.slot for lane in self._lending if lane.depth >= label.depth]
        memory = label.memory and label.memory + sum(slot.memory for slot in holding)
        gpus = label.gpus and label.gpus + sum(len(slot.gpus) for slot in holding)
        return self.room.fits(label.cores, memory, gpus)

    def start(self, label: ParcelName, data: bytes, fresh: bool, now: float) -> Parcel:
        parcel = PARCELS.decode(data)
        slot = self.room.take(label.cores, label.memory, label.gpus)
        # Libraries read their thread count and GPUs once, when they are imported.
        character = (parcel.resources.cpus, slot.gpus, parcel.resources.surroundings)
        worker = next((spare for spare in reversed(self._spare) if spare.character == character), None)
        if worker:
            self._spare.remove(worker)
        else:
            with contextlib.suppress(Exception):  # the worker will report it
                find_entry(parcel.groups[0].entry)
            worker = self._hire(character)
        self.lanes[worker] = Lane(self.setting, worker, parcel, slot, label.depth, self._tell, now)
        worker.board.lease = self.lease
        worker.send(Run(Raw(data), slot, fresh))
        return parcel

    def read(self, pipe: int, now: float) -> None:
        worker = self._owners.get(pipe)
        if worker is None:
            return
        lane = self.lanes.get(worker)
        # Reports first: they say which task printed.
        heard = self._read_reports(worker, now)
        if pipe != worker.reports:
            heard = self._read_printed(worker, 1 if pipe == worker.stdout else 2)
        if not heard and select.POLLHUP & dict(self.pipes.poll(0)).get(pipe, 0):
            self._forget(pipe)
        if lane and lane.over:
            self._end_lane(lane)

    def reap(self, now: float) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if worker := self._workers.get(ended[0]):
                    worker.reaped = True
                    self._bury(worker, ended[1], now)

    def tick(self, now: float) -> float:
        """Lend and retake slots, and return when to call again."""
        due = float("inf")
        for lane in list(self.lanes.values()):
            if lane.pause and lane not in self._lending:
                self._lending.add(lane)
                self.room.give_back(lane.slot)
                self.freed |= not lane.mail
            if lane in self._lending:
                due = min(due, self._resume(lane, now))
            due = min(due, lane.tick(now))
        if len(self._lending) > self._most_waiting:
            self.park(len(self._lending) - self._most_waiting)
        return due

    def _resume(self, lane: Lane, now: float) -> float:
        wants = lane.wants_slot(now)
        if (wants or not lane.pause) and (slot := self.room.retake(lane.slot)):
            self._lending.remove(lane)
            lane.slot = slot
        elif wants:
            # The borrower may run for hours, so the two then share. Nothing new starts until that is over.
            lane.ready_since = lane.ready_since or now
            if lane.slot.gpus or now < lane.ready_since + OVERLAP_AFTER:
                return float("inf") if lane.slot.gpus else lane.ready_since + OVERLAP_AFTER
        if wants:
            lane.wake(now)
        return float("inf")

    def is_owed_a_slot(self, now: float) -> bool:
        return any(lane.wants_slot(now) or not lane.pause for lane in self._lending)

    def park(self, most: int) -> None:
        """Stop tasks that wait, the longest held first."""
        for lane in [lane for lane in self.lanes.values() if lane.pause][:most]:
            lane.park()
            self._end_lane(lane)

    def disband(self) -> None:
        for worker in list(self._workers.values()):
            self._fire(worker)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()

    def _read_reports(self, worker: WorkerProcess, now: float) -> bool:
        lane, reports = self.lanes.get(worker), worker.receive()
        if lane:
            for report in reports:
                lane.handle(report, now)
        return bool(reports)

    def _read_printed(self, worker: WorkerProcess, stream: Literal[1, 2]) -> bool:
        with contextlib.suppress(BlockingIOError):
            data = os.read(worker.stdout if stream == 1 else worker.stderr, 1 << 16)
            if data and (lane := self.lanes.get(worker)):
                lane.keep_printed(stream, data)
            return bool(data)
        return False

    def _bury(self, worker: WorkerProcess, status: int, now: float) -> None:
        lane = self.lanes.get(worker)
        if lane is None:
            self._fire(worker)
            return
        worker.signal(signal.SIGKILL, worker_too=True)
        while self._read_reports(worker, now):
            pass
        self._read_printed(worker, 1)
        self._read_printed(worker, 2)
        lane.died(status, now)
        self._end_lane(lane)

    def _end_lane(self, lane: Lane) -> None:
        del self.lanes[lane.worker]
        if lane in self._lending:
            self._lending.remove(lane)
        else:
            self.room.give_back(lane.slot)
        self.freed = True
        if lane.spoilt:
            self._fire(lane.worker)
        else:
            self._spare.append(lane.worker)
            if len(self._spare) > self.setting.brief.cores + 2:
                self._fire(self._spare[0])

    def _hire(self, character: object) -> WorkerProcess:
        others = [*self._private, *(pipe for worker in self._workers.values() for pipe in worker.descriptors)]
        worker = WorkerProcess(self.setting, others, character)
        self._workers[worker.pid] = worker
        for pipe in (worker.reports, worker.stdout, worker.stderr):
            self._owners[pipe] = worker
            self.pipes.register(pipe, select.POLLIN)
        return worker

    def _fire(self, worker: WorkerProcess) -> None:
        del self._workers[worker.pid]
        if worker in self._spare:
            self._spare.remove(worker)
        for pipe in (worker.reports, worker.stdout, worker.stderr):
            self._forget(pipe)
        worker.destroy()

    def _forget(self, pipe: int) -> None:
        if self._owners.pop(pipe, None):
            self.pipes.unregister(pipe)
