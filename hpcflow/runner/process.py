"""A worker process, as its runner holds it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterable

from hpcflow.instance.logs import encode_lines, write_all
from hpcflow.runner.link import Ends, Link, Setting
from hpcflow.runner.sessions import signal_group, signal_session
from hpcflow.runner.wire import REPORTS, Board, Order, Report
from hpcflow.runner.worker import serve


class WorkerProcess:
    def __init__(self, setting: Setting, others: Iterable[int], character: object) -> None:
        """Fork a worker. `others` are the runner's descriptors, which it must not keep open."""
        self.character = character  # a worker only runs tasks that agree on this
        self.board = Board()
        self.reaped = False
        orders, self._orders = os.pipe()
        self.reports, reports = os.pipe()
        # The worker takes a token before each task, so taking tokens back revokes tasks without a race.
        self._tokens_out, self._tokens_in = os.pipe()
        lifeline, self._lifeline = os.pipe()
        (self.stdout, stdout), (self.stderr, stderr) = os.pipe(), os.pipe()
        for pipe in (self.reports, self._tokens_out, self.stdout, self.stderr):
            os.set_blocking(pipe, False)
        self._unread = bytearray()
        self.pid = os.fork()
        if not self.pid:
            try:
                for pipe in (*others, self._orders, self.reports, self._tokens_in, self._lifeline):
                    os.close(pipe)
                signal.signal(signal.SIGCONT, signal.SIG_DFL)
                os.dup2(stdout, 1)
                os.dup2(stderr, 2)
                ends = Ends(orders, reports, self._tokens_out, lifeline, (self.stdout, self.stderr))
                serve(Link(setting, ends, self.board))
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
            finally:
                os._exit(1)
        for pipe in (orders, reports, lifeline, stdout, stderr):
            os.close(pipe)

    @property
    def descriptors(self) -> tuple[int, ...]:
        return (
            self._orders,
            self.reports,
            self._tokens_out,
            self._tokens_in,
            self._lifeline,
            self.stdout,
            self.stderr,
        )

    def send(self, order: Order) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death is noticed elsewhere
            write_all(self._orders, encode_lines([order]))

    def receive(self) -> list[Report]:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.reports, 1 << 16)
            self._unread += data
            if b"\n" in data:
                whole = self._unread.rfind(b"\n") + 1
                data, self._unread = bytes(self._unread[:whole]), self._unread[whole:]
                return REPORTS.decode_lines(data)
        return []

    def allow(self, count: int) -> None:
        os.write(self._tokens_in, bytes(count))

    def revoke(self, count: int) -> int:
        """Take back up to `count` tasks from the end of the parcel, and return how many."""
        with contextlib.suppress(BlockingIOError):
            return len(os.read(self._tokens_out, count))
        return 0

    def warn(self, number: int, worker_too: bool) -> None:
        """Signal only the task's own group: a launcher passes that on to its ranks."""
        if group := self.board.command or (worker_too and self.pid):
            signal_group(group, number)

    def signal(self, number: int, worker_too: bool) -> None:
        if self.board.command or worker_too:
            signal_session(self.pid, number)
        if worker_too:
            signal_group(self.pid, number)

    def destroy(self) -> None:
        """End the worker and all that it started."""
        self.signal(signal.SIGKILL, worker_too=True)
        if not self.reaped:
            os.kill(self.pid, signal.SIGKILL)  # it may not have its own group yet
        for pipe in self.descriptors:
            os.close(pipe)
