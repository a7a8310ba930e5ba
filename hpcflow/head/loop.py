"""The head's loop: wait for news, let the core decide, write that down, and then act on it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Protocol

from hpcflow.backend import Backend
from hpcflow.head.core import Core
from hpcflow.head.courier import Courier
from hpcflow.head.desk import Desk
from hpcflow.head.journal import CHECK_EVERY, Journal
from hpcflow.head.listener import Listener
from hpcflow.instance.journal import MarkersRead
from hpcflow.instance.markers import Marker
from hpcflow.util.errors import HpcflowError
from hpcflow.util.host import this_machine

QUIET = 3.0  # for how long a single pass goes on after the last news
LAST_WORDS = 15.0
PASS_BACKLOG = 1000  # parcels for each slot that a single pass leaves behind


class Observer(Protocol):
    def tick(self, complaint: str) -> float:
        """Show progress and the scheduler's last error. Returns the seconds until the next call."""

    def heard(self, markers: list[Marker]) -> None:
        """Relay what tasks have printed."""


class Interrupted(HpcflowError):
    """The head leaves, and the jobs go on."""


class Head:
    def __init__(
        self, journal: Journal, prefix: str, backend: Backend, env: Mapping[str, str], observer: Observer
    ) -> None:
        self.journal, self.state, self.observer = journal, journal.state, observer
        self.desk = Desk(self.state, prefix, journal.epoch, this_machine(env))
        self.desk.now = self._heard_at = time.monotonic()
        self.desk.wall_offset = time.time() - self.desk.now
        self.core = Core(self.desk)
        self.listener = Listener(journal.layout, self.desk, self._hear)
        self.courier = Courier(self.core, journal, self.listener, backend, env)
        self._alarm = -1
        self._signals: list[int] = []

    def run(self, once: bool = False, leave_at: float = float("inf")) -> bool:
        """True when the run is over. False if it goes on after a single pass, or past `leave_at`."""
        desk, core = self.desk, self.core
        if once:
            core.dispatcher.backlog = PASS_BACKLOG
        tick_at = 0.0
        with self._catching_signals() as self._alarm:
            self.listener.read_all()
            while True:
                self._heed_requests()
                self._decide()
                if core.finished:
                    return True
                settled = not (core.closing or core.witness.has_suspects or core.pools.delayed)
                if once and settled and desk.now - self._heard_at > QUIET:
                    return False
                if desk.now >= leave_at:
                    self._end_local_runners()
                    return False
                self.journal.snapshot()
                if desk.now >= tick_at:
                    tick_at = desk.now + self.observer.tick(self.courier.complaint)
                wakeup_fds = self.courier.local.wakeup_fds()
                sweep_at = self.listener.sweep(all_have_bells=len(wakeup_fds) >= len(self.state.jobs))
                if not desk.records:
                    self._wait(
                        [self._alarm, *wakeup_fds],
                        min(desk.wake_at, sweep_at, tick_at, desk.now + CHECK_EVERY),
                    )

    def _end_local_runners(self) -> None:
        """They would die with this job anyway. Asked, they say what they held."""
        local = self.courier.local
        local.cancel(
            [job.id for job in self.state.jobs.values() if self.desk.is_local(job)], pending_only=False
        )
        deadline = time.monotonic() + LAST_WORDS
        while local.wakeup_fds() and time.monotonic() < deadline:
            self._wait(list(local.wakeup_fds()), deadline)
        self.journal.write(self.desk.records)

    def _decide(self) -> None:
        while True:
            self.desk.now = time.monotonic()
            records, instructions = self.core.decide()
            self.journal.write(records)
            if not instructions:
                return
            self.courier.carry_out(instructions)

    def _hear(self, heard: MarkersRead) -> None:
        self.core.heard(heard)
        self.observer.heard(heard.markers)
        if heard.runner in self.state.runners and self.desk.is_local(self.state.runners[heard.runner]):
            self._heard_at = self.desk.now

    def _wait(self, pipes: list[int], until: float) -> None:
        rung = select.select(pipes, [], [], max(0, until - time.monotonic()))[0]
        self.desk.now = time.monotonic()
        for pipe in rung:
            if pipe == self._alarm:
                os.read(pipe, 64)
            elif not self.courier.local.read_wakeup(pipe):
                self.core.witness.poll_soon(local=True)
        if rung:
            self.listener.read_local()

    def _heed_requests(self) -> None:
        self.journal.keep_hold()
        if signal.SIGTERM in self._signals or self._signals.count(signal.SIGINT) > 2:
            self.journal.write(self.desk.records)
            raise Interrupted("the head was told to leave. Its jobs go on.")
        if self._signals or self.journal.cancel_requested:
            self.desk.stop("cancelled", "")

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[int]:
        """Signals only leave a note, so that no decision is ever half made."""
        alarm, trigger = os.pipe()

        def note(number: int, frame: object) -> None:
            self._signals.append(number)
            os.write(trigger, b"!")

        handlers = {signal.SIGINT: note, signal.SIGTERM: note, signal.SIGHUP: signal.SIG_IGN}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}  # type: ignore[arg-type]
        try:
            yield alarm
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            os.close(alarm)
            os.close(trigger)
