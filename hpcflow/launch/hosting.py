"""A worker's side of a Python task that runs in another process."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import find_spec

from msgspec import json

from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.instance import markers
from hpcflow.instance.logs import encode_lines
from hpcflow.launch import channel
from hpcflow.launch.channel import Arrived, Done, Ready, Report, Task, Wait
from hpcflow.runner.exits import outcome_of
from hpcflow.runner.sessions import signal_group
from hpcflow.runner.shift import Shift, Unjudged

BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap.py")
_LOOK = 0.05  # how often to see whether the guest has ended


@lru_cache(maxsize=1)
def lent_packages() -> list[str]:
    """The folder of hpcflow, and then those of the packages that a task's use of it may import."""
    specs = map(find_spec, ("hpcflow", "msgspec", "cloudpickle", "click", "yaml"))
    return [os.path.dirname(spec.origin) for spec in specs if spec and spec.origin]


class Guest:
    """A Python process, or a launcher with its ranks. It leaves when the worker's end of the pipes closes."""

    def __init__(self, shift: Shift, python: Sequence[str], env: dict[str, str], launcher: str) -> None:
        self.folder = f"{shift.layout.private}/guests/{os.urandom(8).hex()}"
        os.makedirs(self.folder, 0o700)
        self._orders, self._reports = map(self._open, (channel.ORDERS, channel.REPORTS))
        self._unsent, self._unread = memoryview(b""), bytearray()
        self.status: int | None = None  # once it has ended
        self.ready = False
        self.pid = 0
        argv = [*python, BOOTSTRAP, self.folder, str(shift.resources.ranks), launcher, *lent_packages()]
        started = shift.start(argv, env, ())
        if isinstance(started, Outcome):
            self.close()
            raise Unjudged(started)
        self.pid = started

    def _open(self, name: str) -> int:
        os.mkfifo(f"{self.folder}/{name}", 0o600)
        return os.open(f"{self.folder}/{name}", os.O_RDWR | os.O_NONBLOCK)

    def has_ended(self, block: bool = False) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
            self.status = status if pid else None
        return self.status is not None

    def send(self, order: Task | Arrived) -> None:
        self._unsent = memoryview(encode_lines([order]))

    def reports(self) -> Iterator[Report]:
        """Until it ends."""
        while True:
            readable, writable, _ = select.select(
                [self._reports], [self._orders][: len(self._unsent)], [], _LOOK
            )
            if writable:
                with contextlib.suppress(BlockingIOError):
                    self._unsent = self._unsent[os.write(self._orders, self._unsent) :]
            if readable:
                data = os.read(self._reports, 1 << 16)
                self._unread += data
                if b"\n" in data:
                    *lines, self._unread = self._unread.split(b"\n")
                    yield from map(channel.decode_report, lines)
            elif self.status is not None:
                return
            else:
                self.has_ended()  # and then one more look, for its last words

    def failure(self) -> Outcome | None:
        """What the lowest rank that failed left behind."""
        with contextlib.suppress(FileNotFoundError):
            if names := [name for name in os.listdir(self.folder) if name.startswith(channel.FAILURE)]:
                with open(
                    f"{self.folder}/{min(names, key=lambda name: int(name.split('-')[1]))}", "rb"
                ) as file:
                    return json.decode(file.read(), type=Outcome)
        return None

    def tidy(self) -> None:
        """Open pipes need no names."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                os.unlink(f"{self.folder}/{name}")
            os.rmdir(self.folder)

    def close(self) -> None:
        if self.pid:
            signal_group(self.pid, signal.SIGKILL)
            self.has_ended(block=True)
        os.close(self._orders)
        os.close(self._reports)
        self.tidy()


_warm: dict[object, Guest] = {}  # at most one


def host(
    ctx: Context, shift: Shift, task: Task, python: Sequence[str], env: dict[str, str], launcher: str
) -> Done:
    """Have a guest run a task. `python` is the command that starts its interpreter."""
    key = (tuple(python), tuple(env.items()))
    guest = _warm.pop(key, None)
    if guest and guest.has_ended():
        _warm[key], guest = guest, None
    while _warm:
        _warm.popitem()[1].close()
    guest = guest or Guest(shift, python, env, launcher)
    began, keep = time.monotonic(), False
    shift.attend(guest.pid)
    try:
        guest.send(task)
        # Consumers start on an output at once, and until the end another rank may fail.
        held: list[markers.OutputSet] | None = [] if launcher else None
        done = _relay(ctx, guest, held)
        if launcher or not done:
            guest.has_ended(block=True)
            if guest.status or not done:
                done = Done(guest.failure() or _explain(guest, launcher), 0, 0, spoilt=True)
        done.outcome = shift.judge(done.outcome, time.monotonic() - began)
        for output in held if held and done.outcome.reason == "ok" else ():
            ctx.output(output.name, output.value)
        keep = not done.spoilt
        return done
    finally:
        if keep:
            _warm[key] = guest
        else:
            guest.close()
        shift.attend(0)


def _relay(ctx: Context, guest: Guest, held: list[markers.OutputSet] | None) -> Done | None:
    for report in guest.reports():
        match report:
            case Done():
                return report
            case Ready():
                guest.ready = True
                if held is None:
                    guest.tidy()
            case markers.OutputSet(_, name, value):
                ctx.output(name, value) if held is None else held.append(report)
            case markers.Created(_, groups):
                ctx.create(groups)
            case markers.Watching(_, keys):
                ctx.watch(keys)
            case markers.Cancelling(_, name):
                ctx.cancel(name)
            case markers.Tolerating(_, names):
                ctx.tolerate(names)
            case Wait(keys, timeout):
                guest.send(Arrived([(key, ctx.values[key]) for key in ctx.wait(keys, timeout)]))
    return None


def _explain(guest: Guest, launcher: str) -> Outcome:
    ended = outcome_of(guest.status or 0)
    how = f"with exit code {ended.exit_code}"
    if guest.ready:
        text = f"{'a rank' if launcher else 'its process'} ended in the middle of the task, {how}"
        return Outcome("error" if ended.reason == "ok" else ended.reason, ended.exit_code, text)
    if launcher:
        text = (
            f"`{launcher}` ended {how} before the ranks had started.\n"
            "  If it does not suit the MPI library, `hpcflow doctor --mpi` finds a launcher that does."
        )
        return Outcome("setup", ended.exit_code, text)
    return Outcome("setup", ended.exit_code, f"its Python did not start: that ended {how}.")
