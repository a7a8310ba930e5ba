"""The task that this worker is running: its children's names, and the values that it waits for."""

from __future__ import annotations

import os
from _thread import RLock
from collections.abc import Callable, Collection, Iterable
from typing import Any

from hpcflow.graph.context import Context
from hpcflow.graph.model import Group
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import Delivered, Key, Missing, Value
from hpcflow.pytask.importing import open_code
from hpcflow.pytask.paths import recording_output_files
from hpcflow.pytask.pickling import unpack
from hpcflow.pytask.promised import closure, unpack_whole
from hpcflow.pytask.run_task import run_isolated
from hpcflow.steps.naming import Names
from hpcflow.util.errors import HpcflowError

_VERB = " did not succeed: "


class StepFailed(Exception):
    """A value will never come. `step` is the full name of the step where the trouble began."""

    __module__ = "hpcflow"
    step = ""


def failure(missing: Missing) -> StepFailed:
    """A step that failed only by waiting passes on the first one's name and cause."""
    passed_on = missing.why.removeprefix("hpcflow.StepFailed: ")
    error = StepFailed(f"{missing.task}{_VERB}{missing.why}" if passed_on == missing.why else passed_on)
    error.step = str(error).partition(_VERB)[0]
    return error


class Unsuccessful(HpcflowError):
    """Ends a task with this outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Kin:
    """The children of one class."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._watched: dict[str, int] = {}  # for how many of them, by output

    def likely_next(self, output: str) -> list[Key]:
        """A parent that blocks on one output for the second time is going through them all."""
        start = self._watched.get(output)
        self._watched[output] = 0 if start is None else len(self.names)
        return [] if start is None else [(name, output) for name in self.names[start:]]


class Execution:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.root = ctx.root
        self.outputs: dict[str, Value] = {}
        self.unwatched: list[Key] = []  # of promises made since the last wait
        self.arrivals: list[Key] = []
        self.cancelled: set[str] = set()
        self.chores: set[str] = set()
        self.files: list[str] = []  # those met while packing a call
        self.products: set[Key] = set()  # the outputs of its Commands that are files
        self._kin: dict[str, Kin] = {}  # by each child's name
        self._kin_by_class: dict[type, Kin] = {}
        self.names: Names | None = None
        self._lock = RLock()  # `execute` may use threads

    def name_child(self, name: str) -> str:
        with self._lock:
            self.names = self.names or Names(self.ctx.name)
            return self.names.claim(name)

    def release_name(self, name: str, full_name: str) -> None:
        """A call was refused, and may be tried again."""
        assert self.names
        self.names.given.remove(name)
        self.names.labels.remove(full_name[len(self.ctx.name) + 1 :])

    def create(self, *groups: Group) -> None:
        with self._lock:
            self.ctx.create(groups)

    def note_child(self, step: type, name: str) -> None:
        kin = self._kin[name] = self._kin_by_class.get(step) or self._kin_by_class.setdefault(step, Kin())
        kin.names.append(name)

    def set_output(self, name: str, value: Value) -> None:
        with self._lock:
            self.outputs[name] = value
            self.ctx.output(name, value)

    def cancel(self, name: str) -> None:
        with self._lock:
            self.cancelled.add(name)
            self.ctx.cancel(name)

    def wait(self, keys: Collection[Key]) -> None:
        """Block for one of `keys`. Each block is a round trip, so ask for every promise made so far."""
        with self._lock:
            wanted, self.unwatched = self.unwatched, []
            self.ctx.watch([*wanted, *keys])
            self.arrivals += self.ctx.wait(keys)

    def delivered(self, key: Key) -> Delivered:
        values = self.ctx.values
        if key not in values and (kin := self._kin.get(key[0])):
            self.unwatched += kin.likely_next(key[1])
        while key not in values:
            self.wait((key,))
        return values[key]

    def closure(self, keys: Iterable[Key]) -> dict[Key, Delivered]:
        """Wait for values and all that they hold promises of. The inner ones come first."""
        return closure(keys, self.delivered)

    def failures(self, keys: Iterable[Key]) -> list[str]:
        """The steps to blame, if any of these values will never be whole."""
        missing = {key: value for key, value in self.closure(keys).items() if isinstance(value, Missing)}
        return [name for key, value in missing.items() for name in (value.task, key[0])]

    def fetch(self, key: Key) -> Any:
        """A copy of an output. Raises StepFailed."""
        value = self.delivered(key)
        if isinstance(value, Missing):
            raise failure(value)
        return self.load(value)

    def load_input(self, given: Key | Value) -> Any:
        """As `load`, once this host sees the files in it whole. Any that have gone are made again."""
        with recording_output_files() as made:
            value = self.load(given) if isinstance(given, Value) else self.fetch(given)
        if gone := [file for file in made if not self.ctx.await_file(file.path, file.size)]:
            producers = tuple(dict.fromkeys(file.task for file in gone))
            raise Unsuccessful(
                Outcome("input", error=f"{gone[0].path} has gone, or is cut short.", lacking=producers)
            )
        return value

    def load(self, value: Value) -> Any:
        """The object, with values in place of its promises."""
        if not value.needs:
            return unpack(self.root, value)
        inner = self.closure(value.needs)
        for each in inner.values():
            if isinstance(each, Missing):
                raise failure(each)
        return unpack_whole(self.root, value, inner)


_current: Execution | None = None


def current() -> Execution:
    if _current is None:
        raise RuntimeError(
            "Steps and their promises exist only inside a running step's execute(). "
            "Start the first one with Automation(Main).run() or hpcflow.submit(Main)."
        )
    return _current


def note_file(path: str) -> None:
    if _current:
        _current.files.append(path)


def perform(ctx: Context, work: Callable[[Execution], Outcome | None]) -> Outcome | None:
    """Do a task in the launch directory, and leave the worker as it was for the next."""
    global _current
    os.chdir(open_code(ctx.root).directory)
    execution = _current = Execution(ctx)
    try:
        return run_isolated(lambda: work(execution))
    except Unsuccessful as error:
        return error.outcome
    finally:
        _current = None
