"""The runner's loop: claim parcels while there is room, heed the inbox, and leave when idle."""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import time
from typing import Literal

import msgspec

from hpcflow.backend import JOB_END, JOB_ID, JOB_INDEX, NODE, WAKEUP_FDS
from hpcflow.instance import markers, messages
from hpcflow.instance import timing as pacing
from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import read_whole_lines
from hpcflow.instance.messages import MESSAGES, ParcelName, RunnerConfig
from hpcflow.runner.claims import Claims
from hpcflow.runner.crew import Crew
from hpcflow.runner.exits import OomCounter
from hpcflow.runner.link import Setting
from hpcflow.runner.reporter import Reporter
from hpcflow.runner.room import Room
from hpcflow.util.host import visible_gpus
from hpcflow.util.units import NEVER

SIGNAL_GRACE = {True: 0.05, False: 1.0}  # by whether the runner is local
MOST_MISSES = 4  # claims that others win, after which the listing is too old to use
ORPHAN_IDLE = 2.0  # how long a local runner waits for work once its head has gone


class Runner:
    def __init__(self, layout: Layout, token: str, brief: RunnerConfig) -> None:
        self.brief, self.timing, shape = brief, brief.site.timing, brief.shape
        self.now = self._news_at = self._idle_since = time.monotonic()
        index = int(os.environ.pop(JOB_INDEX))
        name = f"{token}.{index}.{os.urandom(4).hex()}"
        bell = [int(pipe) for pipe in os.environ.pop(WAKEUP_FDS, "").split(",") if pipe]
        self._bell = bell[0] if bell else None
        self._alarm, trigger = os.pipe()
        for pipe in (*bell, self._alarm, trigger):
            os.set_blocking(pipe, False)
            os.set_inheritable(pipe, False)

        self._pace = brief.pace
        self._allowance = pacing.RateLimit(NEVER if shape.local else pacing.runner_rate(brief.pace))
        self._inbox, self._inbox_offset, self._inbox_read_at = f"{layout.inboxes}/{name}", 0, -NEVER
        # Made here, so that this host never remembers it as "not found".
        os.close(os.open(self._inbox, os.O_CREAT | os.O_WRONLY, 0o600))
        grace = SIGNAL_GRACE[shape.local]
        self.reporter = Reporter(
            f"{layout.runners}/{name}", grace, self._allowance, bell[1] if bell else None
        )
        host = os.environ.get(NODE) or os.uname().nodename
        self.reporter.add_at_once(markers.Hello(token, index, os.environ[JOB_ID], host, time.time()))
        self.claims = Claims(layout, brief.pool, name, brief.epoch)

        self._job_time = (
            float(os.environ[JOB_END]) - time.time() if os.environ.get(JOB_END) else brief.time or NEVER
        )
        self._job_end = self.now + self._job_time
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (max(open_files[0], min(open_files[1], 8192)), open_files[1])
            )
        gpus = visible_gpus(os.environ)
        gpus = gpus[: shape.gpus] if len(gpus) >= shape.gpus else list(map(str, range(shape.gpus)))
        setting = Setting(layout, brief, self._job_end, open_files, OomCounter())
        self.crew = Crew(
            setting, Room(brief.cores, shape.memory, gpus), self._tell, [*bell, self._alarm, trigger]
        )
        for pipe in (*bell[:1], self._alarm):
            self.crew.pipes.register(pipe, select.POLLIN)

        self._why_leaving: Literal["idle", "told", "time", "signal"] | None = None
        self._signalled = self._aborted = False
        self._fresh = True
        self._look_at = 0.0
        self._idle = 0.0
        signal.set_wakeup_fd(trigger, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Slurm sends this to every process of a job before it sends SIGTERM to any.
        signal.signal(signal.SIGCONT, lambda *_: self.reporter.beware(time.monotonic()))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    @property
    def _inbox_interval(self) -> float:
        return pacing.inbox_interval(self._pace, self.timing.grace)

    def run(self) -> None:
        self.reporter.write(self.now, urgent=True)
        try:
            while not (self._why_leaving and not self.crew.lanes and not self.reporter.is_holding):
                self._wait(self._turn())
            self.reporter.add_at_once(markers.Leaving(self._why_leaving, time.time(), round(self._idle, 3)))
            self.reporter.write(self.now, urgent=True)
        finally:
            self.crew.disband()

    def _on_signal(self, number: int, frame: object) -> None:
        self._signalled = True

    def _tell(self, marker: markers.Marker) -> None:
        self.reporter.add(marker, self.now)

    def _turn(self) -> float:
        """Do all that is due, and return when to look again."""
        now, crew = self.now, self.crew
        if self._signalled:
            self._abort("signal")
            self.reporter.disown()
        due = crew.tick(now)
        if crew.freed:
            crew.freed, self._news_at, self._look_at = False, now, 0
        inbox_at = self._inbox_read_at + self._inbox_interval
        looking = now >= self._look_at
        if now >= inbox_at or (looking and (self._bell is not None or not crew.is_busy or crew.is_lending)):
            self._read_inbox()
            due = crew.tick(now)
        if looking:
            self._fill()
            due = min(due, self._plan_next_look())
        self._mind_idleness()
        heartbeat_at = self.reporter.written_at + max(self.timing.heartbeat, self._pace)
        if now >= heartbeat_at:
            self.reporter.add_at_once(markers.Alive(round(time.time())))
        due = min(
            due,
            self.reporter.write(now, busy=not crew.room.cores),
            self._look_at,
            self._inbox_read_at + self._inbox_interval,
        )
        return (
            now
            if crew.freed or (self._why_leaving and not crew.lanes and not self.reporter.is_holding)
            else due
        )

    def _plan_next_look(self) -> float:
        if self._bell is not None or not self.crew.room.cores:
            self._look_at = self.now + self._inbox_interval if self.crew.room.cores else NEVER
        else:
            self._look_at = max(
                self.now + pacing.pause_after(self.now - self._news_at), self._allowance.free_at
            )
        return self._look_at

    def _wait(self, until: float) -> None:
        crew, was_busy, before = self.crew, self.crew.is_busy, self.now
        events = crew.pipes.poll(max(0, until - time.monotonic()) * 1000)
        self.now = now = time.monotonic()
        if was_busy:
            self._idle_since = now
        else:
            self._idle += now - before
        for pipe, _ in events:
            if pipe == self._alarm:
                os.read(pipe, 4096)
            elif pipe == self._bell:
                self._look_at = 0
                if not os.read(pipe, 4096):  # the head has gone; a later one will not ring
                    crew.pipes.unregister(pipe)
                    self._bell, self._idle_since, self._news_at = None, now, now
            else:
                crew.read(pipe, now)
        if any(pipe == self._alarm for pipe, _ in events):
            crew.reap(now)

    def _read_inbox(self) -> None:
        now, crew = self.now, self.crew
        self._allowance.spend(pacing.READ, now)
        self._inbox_read_at = now
        data = read_whole_lines(self._inbox, self._inbox_offset)
        self._inbox_offset += len(data)
        for line in data.split(b"\n"):
            with contextlib.suppress(msgspec.DecodeError):  # empty, or torn by a head that died
                self._heed(MESSAGES.decode(line))
                self._news_at, self._look_at = now, 0
        crew.renew_lease(
            0 if self._aborted and not self._signalled else now + pacing.lease(self.timing.grace)
        )

    def _heed(self, message: messages.Message) -> None:
        lanes = self.crew.lanes.values()
        match message:
            case messages.Deliver(task):
                for lane in lanes:
                    if task in lane.places:
                        lane.mail.append(message)
            case messages.Kill(tasks):
                for lane in lanes:
                    lane.kill(set(tasks), self.now)
            case messages.Adopted(epoch):
                self.claims.epoch = max(self.claims.epoch, epoch)
            case messages.Leave():
                self._why_leaving = self._why_leaving or "told"
            case messages.Stop():
                self._abort("told")

    def _abort(self, why: Literal["told", "signal"]) -> None:
        if not self._aborted:
            self._aborted, self._why_leaving = True, why
            self.crew.park(len(self.crew.lanes))
            for lane in self.crew.lanes.values():
                lane.abort("lost", self.now)

    def _fill(self) -> None:
        crew, now = self.crew, self.now
        if self._why_leaving or not crew.room.cores or crew.is_owed_a_slot(now):
            return
        self._allowance.spend(pacing.READ, now)
        offers = self.claims.on_offer()
        timely = [label for label in offers if self._has_time_for(label)]
        misses = 0
        for label in timely:
            if not crew.room.cores or misses >= MOST_MISSES:
                break
            if crew.has_room_for(label):
                self._allowance.spend(1 + pacing.READ, now)
                if data := self.claims.claim(label):
                    self.reporter.add_at_once(markers.Claimed(str(label)))
                    self.reporter.write(now)
                    self._pace = crew.start(label, data, self._fresh, now).pace
                    if not self.brief.shape.local:
                        self._allowance.rate = pacing.runner_rate(self._pace)
                    self._news_at = now
                else:
                    misses += 1
        if offers and not timely and not crew.is_busy:
            self._why_leaving = "time"
        self._fresh &= not crew.lanes

    def _has_time_for(self, label: ParcelName) -> bool:
        if self._fresh:
            return label.seconds <= (self.brief.time or NEVER) or self.brief.time >= (
                self.brief.shape.max_time or NEVER
            )
        # Of a task that nobody has timed, assume that it takes a fair part of a job.
        return (label.seconds or self._job_time / 4) <= self._job_end - self.now

    def _mind_idleness(self) -> None:
        crew = self.crew
        if crew.is_busy:
            return
        if self.brief.shape.local:
            patience = NEVER if self._bell is not None else ORPHAN_IDLE
        else:
            patience = max(self.timing.idle, 2 * self._pace)  # longer than the head's sweep
        if self.now - self._idle_since >= patience:
            self._why_leaving = self._why_leaving or "idle"
        if self._why_leaving and not self._aborted:
            crew.park(len(crew.lanes))
