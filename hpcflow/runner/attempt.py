"""One attempt of one task, inside a worker: the `Context` that its entry function gets."""

from __future__ import annotations

import _thread
import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from hpcflow.graph.context import Context
from hpcflow.graph.front_end import find_entry
from hpcflow.graph.model import REPLICA_MASK, Group
from hpcflow.graph.outcomes import SUCCESS, Outcome
from hpcflow.graph.values import END, Delivered, Key, Value
from hpcflow.instance import markers
from hpcflow.instance.files import DISK_FULL, await_file
from hpcflow.instance.messages import TaskSpec
from hpcflow.runner.exits import disk_is_full
from hpcflow.runner.folders import checkpoint_stamp, set_aside, size_of
from hpcflow.runner.shift import Shift, Unjudged, outliving
from hpcflow.runner.wire import Pause, Wake
from hpcflow.util.errors import HpcflowError

if TYPE_CHECKING:
    from resource import struct_rusage

MAX_ERROR = 16_000
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def call_entry(ctx: Context) -> Outcome | None:
    entry = find_entry(ctx.group.entry)
    if ctx.group.spawns or not ctx.resources.signal:
        return entry(ctx)
    with outliving(signal.SIGTERM):  # of the whole job; the runner then sends the task's own signal
        return entry(ctx)


class Attempt:
    rank = 0

    def __init__(self, shift: Shift, group: Group, item: TaskSpec) -> None:
        self._shift, self._link, self._item, self._task = shift, shift.link, item, item.task
        self.group, self.resources, self.root = group, shift.resources, shift.layout.root
        self.replica = item.task & REPLICA_MASK
        self.name = group.task_name(self.replica)
        self._relative = group.task_folder(self.replica)
        self.folder = f"{self.root}/{self._relative}"
        self.attempt, self.restarts, self.in_place = item.attempt, item.restarts, item.in_place
        self.environ: Mapping[str, str] = shift.environ
        self.skipped: Collection[str] = frozenset(item.skipped)
        self._values: dict[Key, Delivered] = dict(item.values)
        self.values: Mapping[Key, Delivered] = self._values
        self._outputs: dict[Key, Delivered] = {}
        self._entered = False
        self._patient_until = 0.0
        self._watched: set[Key] = set()
        self._asked = self._answered = self._seen = 0
        self._cpu, self._memory = 0.0, 0

    def take_over(self, outputs: dict[Key, Delivered]) -> bool:
        """Take what this task needs from the one before it in the parcel. False if that is not enough."""
        for need in self.group.needs:
            key = (need.producer, need.output)
            if not need.each and (need.output != END or need.tolerant) and key not in self._values:
                value = Value() if need.output == END else outputs.get(key)
                if not isinstance(value, Value) or value.needs:
                    return False
                self._values[key] = value
        return True

    def perform(self) -> dict[Key, Delivered] | None:
        """Run the task and report it. Returns its outputs if it succeeded."""
        item, group, link = self._item, self.group, self._link
        at, began, cpu = round(time.time(), 3), time.monotonic(), time.process_time()
        stamp = checkpoint_stamp(self._checkpoint) if item.attempt > 1 and not item.discard_checkpoint else ""
        link.send(markers.Started(item.task, at, stamp))
        purged: tuple[int, ...] = ()
        try:
            if item.dirty:
                self._clear_the_way()
            if item.products and (gone := [p for p in item.products if not self.await_file(p.path, p.size)]):
                purged = tuple({product.producer: None for product in gone})
                outcome = Outcome("input", error=f"{self.root}/{gone[0].path} has gone, or is cut short.")
            else:
                outcome = self._call() or SUCCESS
        except Unjudged as stop:
            outcome = stop.outcome
        except BaseException as error:
            outcome = outcome_of_error(error)
        if os.getpid() != link.pid:  # the task forked, and its child has come back here
            os._exit(0)
        seconds = time.monotonic() - began
        finished = markers.Finished(
            item.task, at, round(seconds, 6), outcome, round(self._cpu, 3), self._memory
        )
        if seconds > 0.01 and not group.spawns:
            finished.cpu = round(self._cpu + time.process_time() - cpu, 3)
            finished.memory = max(self._memory, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT)
        succeeded = outcome.reason == "ok" and not outcome.then
        if succeeded and group.products:
            finished.sizes = tuple(size_of(f"{self.folder}/{name}") for name in group.products)
        elif not succeeded:
            finished.purged = purged
            if outcome.reason == "error" and not group.spawns and disk_is_full(self.root):
                finished.outcome = Outcome("disk")
            elif len(outcome.error) > MAX_ERROR:
                cut = outcome.error[: MAX_ERROR // 2] + "\n[...]\n" + outcome.error[-MAX_ERROR // 2 :]
                finished.outcome = replace(outcome, error=cut)
        link.await_printed()
        if not group.spawns:
            link.restore()
        link.outbox.append(finished)
        return self._outputs if succeeded else None

    def _call(self) -> Outcome | None:
        return call_entry(self)

    def _account(self, usage: struct_rusage | None) -> None:
        if usage:
            self._cpu += usage.ru_utime + usage.ru_stime
            self._memory = max(self._memory, usage.ru_maxrss * RSS_UNIT)

    @property
    def _checkpoint(self) -> str:
        return f"{self._shift.layout.checkpoints}/{self._relative}"

    def _clear_the_way(self) -> None:
        """An earlier attempt's process may live on, so its folder is moved rather than emptied."""
        aside = f"{self._shift.layout.attempts}/{self._relative}/{max(1, self.attempt - 1)}"
        if self._relative and not self.group.shares_folder:
            set_aside(self.folder, aside)
        if self._relative and self._item.discard_checkpoint:
            set_aside(self._checkpoint, f"{aside}-checkpoint")

    # The Context

    def await_file(self, path: str, size: int) -> bool:
        if (path, size) in self._shift.seen:
            return True
        patience, now = self._shift.patience, time.monotonic()
        self._patient_until = self._patient_until or now + patience
        # On one host nothing lags, and a file that has shrunk was edited on purpose.
        found = await_file(os.path.join(self.root, path), size if patience else 0, self._patient_until - now)
        if found:
            self._shift.seen.add((path, size))
        return found

    def communicator(self) -> Any:
        from hpcflow.launch.world import lone_communicator

        return lone_communicator()

    def enter(self) -> None:
        if not self._entered:
            try:
                os.mkdir(self.folder)
            except (FileNotFoundError, FileExistsError):
                os.makedirs(self.folder, exist_ok=True)
        os.chdir(self.folder)
        self._entered = True

    def checkpoint(self) -> str:
        os.makedirs(self._checkpoint, exist_ok=True)
        return self._checkpoint

    def environment_for(self, env: Mapping[str, str]) -> dict[str, str]:
        merged = self._shift.environment_for(env)
        merged.update(
            HPCFLOW_TASK=self.name, HPCFLOW_ATTEMPT=str(self.attempt), HPCFLOW_CHECKPOINT=self._checkpoint
        )
        return merged

    def run(self, argv: Sequence[str], env: Mapping[str, str], launches: bool = False) -> Outcome:
        if not self._entered:
            self.enter()
        outcome, usage = self._shift.run(argv, self.environment_for(env))
        self._account(usage)
        return outcome

    def output(self, name: str, value: Value) -> None:
        self._outputs[self.group.name, name] = value
        self._link.send(markers.OutputSet(self._task, name, value))

    def create(self, groups: Iterable[Group]) -> None:
        self._link.send(markers.Created(self._task, list(groups)))

    def watch(self, keys: Iterable[Key]) -> None:
        if new := [key for key in dict.fromkeys(keys) if key not in self._watched]:
            self._watched.update(new)
            self._asked += 1
            self._link.send(markers.Watching(self._task, new, self._asked))

    def wait(self, keys: Collection[Key], timeout: float | None = None) -> list[Key]:
        values, arrived = self._values, dict[Key, None]()
        self.watch(key for key in keys if key not in values)
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._answered < self._asked or not (any(key in values for key in keys) if keys else arrived):
            left = None if deadline is None else max(0, deadline - time.monotonic())
            indefinite = left is None and self._answered == self._asked
            with contextlib.suppress(ValueError, OSError):
                sys.stdout.flush()
            named = list(keys) if len(keys) <= 100 else []  # the head then takes any watched value
            self._link.send(Pause(markers.Blocked(self._task, named, self._seen, indefinite), left))
            wake = self._link.next_order()
            assert isinstance(wake, Wake)
            for letter in wake.mail:
                self._answered = max(self._answered, letter.answered)
                for key, value in letter.values:
                    if key not in values:
                        arrived[key] = None
                    values[key] = value
                    if value.order > self._seen:
                        self._seen = value.order
            if deadline is not None and time.monotonic() >= deadline:
                break
        return list(arrived)

    def cancel(self, name: str) -> None:
        self._link.send(markers.Cancelling(self._task, name))

    def tolerate(self, names: Iterable[str]) -> None:
        self._link.send(markers.Tolerating(self._task, list(names)))


def outcome_of_error(error: BaseException) -> Outcome:
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return Outcome("disk")
    if isinstance(error, MemoryError):
        return Outcome("memory")
    if isinstance(error, HpcflowError | OSError):
        text = str(error)
    else:
        import traceback

        text = "".join(traceback.format_exception(error))
    return Outcome("setup", error=text.encode(errors="backslashreplace").decode())


def left_something_running() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return _thread._count() > 0
    return True
