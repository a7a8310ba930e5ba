"""Observers: a driver starts a task for each periodic run, so no slot is held between the runs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from hpcflow.flowir import copying
from hpcflow.flowir.groups import Order, Place, Watch, driver, encoded, needs_of
from hpcflow.flowir.recipe import Address, Reference
from hpcflow.flowir.summary import leave_note
from hpcflow.graph.context import STDERR, STDOUT, Context
from hpcflow.graph.model import Group, Need
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import END, Key, Missing

STREAMS = "streams"
KEPT_STREAMS = 5
FIRST_LOOKS = 1.0  # seconds between looks, until every replica has run once


def run_once(
    ctx: Context, order: Order, place: Place, execute: Callable[[list[Reference]], Outcome]
) -> Outcome:
    """One run of an observer. `execute` is told which references to stage."""
    repeat = order.recipe.repeat
    assert repeat
    staged = order.recipe.command.references_at(order.iteration)
    if os.path.isdir(STREAMS):  # only what comes from a running producer can have changed
        staged = [reference for reference in staged if reference.watched and not ctx.in_place]
    outcome = execute(staged)
    _keep_streams()
    if order.periodic is not None or outcome.reason == "ok":
        return Outcome(exit_code=outcome.exit_code)
    if outcome.reason == "setup":
        return outcome
    if ctx.restarts < repeat.retries and outcome.reason != "time":
        return replace(outcome, then="restart")
    how = "ran out of time" if outcome.reason == "time" else f"failed with exit code {outcome.exit_code}"
    leave_note(
        place.root, ctx.name, f"the last run of the observer {ctx.name} {how}. See {ctx.folder}/{STDERR}"
    )
    return Outcome(exit_code=outcome.exit_code)


def _keep_streams() -> None:
    copying.make_folder(os.path.abspath(STREAMS))
    numbers = [int(stem) for name in os.listdir(STREAMS) if (stem := name.partition(".")[0]).isdecimal()]
    number = max(numbers, default=-1) + 1
    for stream, suffix in ((STDOUT, "stdout"), (STDERR, "stderr")):
        with suppress(FileNotFoundError):
            copying.copy(stream, f"{STREAMS}/{number}.{suffix}")
        copying.remove(f"{STREAMS}/{number - KEPT_STREAMS}.{suffix}")


def repeat(ctx: Context) -> None:
    _Repeater(ctx, msgspec.json.decode(ctx.group.payload, type=Watch)).run()


def do_nothing(ctx: Context) -> None:
    """See `_Repeater._witness`."""


class _Repeater:
    def __init__(self, ctx: Context, watch: Watch) -> None:
        self.ctx, self.watch, self.place = ctx, watch, Place.of(ctx, watch.own)
        self.recipe = watch.observer.recipe
        assert self.recipe.repeat
        self.repeat = self.recipe.repeat
        self.references = self.recipe.command.references_at(watch.iteration)
        self.watched = [reference for reference in self.references if reference.watched]
        self.running: dict[int, Key] = {}  # by replica
        self.last: dict[int, tuple[float, object]] = {}  # when each last ran, and what it saw

    def run(self) -> None:
        ctx, replicas = self.ctx, range(self.watch.observer.group.count)
        ends = [(need.producer, END) for need in needs_of(self.watched, self.watch.iteration, self.place)]
        ctx.create([self._witness()])
        pause = 0.0
        while True:
            self._wait_for(ends, time.monotonic() + pause)
            if all(key in ctx.values for key in ends):
                break
            self._forget_ended()
            if due := [group for replica in replicas if (group := self._next_run(replica))]:
                ctx.create(due)
                ctx.watch(self.running.values())
            waiting = len(self.last) < len(replicas)
            pause = min(2 * pause or FIRST_LOOKS / 4, 5 * FIRST_LOOKS) if waiting else self.repeat.interval
        last_call = self.repeat.last_call
        self._wait_for(
            list(self.running.values()), None if last_call is None else time.monotonic() + last_call
        )
        self._forget_ended()
        for name, _ in self.running.values():
            ctx.cancel(name)
        self._wait_for(list(self.running.values()), None)

    def _witness(self) -> Group:
        """A child that is run again whenever a producer is, which has this driver replayed as well."""
        own = Address(f"{self.watch.own.name}-end", self.watch.own.folder)
        needs = needs_of(self.watched, self.watch.iteration, self.place)
        group = driver(own, "flowir.nothing", None, self.place)
        return replace(group, needs=tuple(Need(need.producer, control=True) for need in needs))

    def _wait_for(self, keys: list[Key], deadline: float | None) -> None:
        while missing := [key for key in keys if key not in self.ctx.values]:
            # Always with a timeout: a wait without one may end in a replay.
            self.ctx.wait(missing, 60 if deadline is None else max(deadline - time.monotonic(), 0))
            if deadline is not None and time.monotonic() >= deadline:
                return

    def _forget_ended(self) -> None:
        for replica, key in list(self.running.items()):
            if key in self.ctx.values:
                del self.running[replica]
                if isinstance(self.ctx.values[key], Missing):
                    self.ctx.tolerate([key[0]])

    def _next_run(self, replica: int) -> Group | None:
        now, (then, seen) = time.monotonic(), self.last.get(replica, (None, None))
        if replica in self.running or (then is not None and now - then < self.repeat.interval):
            return None
        written = list(self._written(replica))
        if self.repeat.needs_new_output:
            if not all(written) or hash(tuple(written)) == seen:
                return None
        elif None in written:
            return None
        self.last[replica] = now, hash(tuple(written))
        task = self.recipe.address(self.watch.iteration, replica)
        own = Address(f"{task.name}@{os.urandom(4).hex()}-run", task.folder)
        self.running[replica] = (self.place.names + own.name, END)
        ended = needs_of(
            [each for each in self.references if not each.watched], self.watch.iteration, self.place
        )
        return replace(
            self.watch.observer.group,
            name=self.place.names + own.name,
            folder=self.place.folders + own.folder,
            payload=encoded(Order(own, self.recipe, self.watch.iteration, replica)),
            replicas=None,
            needs=tuple(need for need in ended if need.output),
            products=(),
            on_failure="continue",
            scope="",
            shares_folder=True,
            hidden=True,
        )

    def _written(self, replica: int) -> Iterator[frozenset[tuple[str, int, int]] | None]:
        """For each producer, the files that it has written. None if it has not started."""
        for reference in self.watched:
            given = self.repeat.staged.get(f"stage{reference.stage}.{reference.producer}", [])
            producers = reference.producers(replica, self.watch.iteration, {})
            started = [
                path for each in producers if os.path.isdir(path := f"{self.place.root}/{each.folder}")
            ]
            yield frozenset(file for path in started for file in _files_in(path, given)) if started else None


def _files_in(folder: str, given: list[str]) -> Iterator[tuple[str, int, int]]:
    with suppress(OSError), os.scandir(folder) as entries:  # the producer may be removing them
        for entry in entries:
            if entry.name in given:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(entry.path, [])
            elif (status := entry.stat(follow_symlinks=False)).st_size or entry.name not in (STDOUT, STDERR):
                yield entry.path, status.st_size, status.st_mtime_ns
