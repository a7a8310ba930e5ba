"""A worker's ties to its runner."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import select
import signal
import sys
import time
from typing import NamedTuple, NoReturn

from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import encode_lines, write_all
from hpcflow.instance.messages import RunnerConfig
from hpcflow.runner.exits import OomCounter
from hpcflow.runner.sessions import signal_session
from hpcflow.runner.wire import ORDERS, Board, Order, Report


class Setting:
    """What holds for the whole job."""

    def __init__(
        self,
        layout: Layout,
        brief: RunnerConfig,
        job_end: float,
        open_files: tuple[int, int],
        oom: OomCounter,
    ) -> None:
        self.layout, self.brief, self.oom = layout, brief, oom
        self.job_end = job_end  # by the monotonic clock
        self.open_files = open_files  # the limit that the job started with
        # A file in memory, where workers leave for each other what is slow to find out.
        self.shelf: int | None = None
        with contextlib.suppress(AttributeError, OSError):
            self.shelf = os.memfd_create("hpcflow")


class Ends(NamedTuple):
    """The worker's ends of its pipes."""

    orders: int
    reports: int
    tokens: int
    lifeline: int
    printed: tuple[int, int]  # the runner's ends of stdout and stderr


class Link:
    def __init__(self, setting: Setting, ends: Ends, board: Board) -> None:
        self.setting, self.board, self._ends = setting, board, ends
        self.pid = os.getpid()
        self.signalled = False
        self.outbox: list[Report] = []
        self._orders = open(ends.orders, "rb")  # noqa: SIM115
        self._printed = select.poll()
        for pipe in ends.printed:
            self._printed.register(pipe, select.POLLIN)
        os.setsid()
        self._streams, self._umask = (os.dup(1), os.dup(2)), os.umask(0o022)
        os.umask(self._umask)
        # A task's own forks, such as a multiprocessing pool, must not inherit our handler.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        resource.setrlimit(resource.RLIMIT_NOFILE, setting.open_files)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        sys.stdout = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        if hasattr(fcntl, "F_SETSIG"):
            # However the runner dies, its end of this pipe closes, and Linux then kills the pipe's owner.
            fcntl.fcntl(ends.lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            self.tie_to_runner(self.pid)
            fcntl.fcntl(ends.lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def tie_to_runner(self, process_group: int) -> None:
        fcntl.fcntl(self._ends.lifeline, fcntl.F_SETOWN, -process_group)

    def next_order(self) -> Order:
        line = self._orders.readline()
        if not line:
            self._follow_runner()
        return ORDERS.decode(line)

    def send(self, report: Report) -> None:
        self.outbox.append(report)
        data, self.outbox = encode_lines(self.outbox), []
        try:
            write_all(self._ends.reports, data)
        except BrokenPipeError:
            self._follow_runner()

    def _follow_runner(self) -> NoReturn:
        signal_session(self.pid, signal.SIGKILL)
        os._exit(0)

    def restore(self) -> None:
        """Undo what a Python task may have done to the process, as when it silences a library."""
        os.dup2(self._streams[0], 1)
        os.dup2(self._streams[1], 2)
        os.umask(self._umask)

    def await_printed(self) -> None:
        """Wait until the runner has taken what this task printed, so that it is filed under this task."""
        with contextlib.suppress(ValueError, OSError):  # the task may have closed them
            sys.stdout.flush()
            sys.stderr.flush()
        for _ in range(1000):  # a process that it left behind might print for ever
            if not self._printed.poll(0):
                return
            time.sleep(0.0005)

    def take_token(self) -> bool:
        try:
            return bool(os.read(self._ends.tokens, 1))
        except BlockingIOError:
            return False
