"""What the engine asks of a front end."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, cast

from msgspec import Struct

from hpcflow.graph.context import Entry
from hpcflow.graph.model import Group
from hpcflow.graph.values import Delivered, Key


class Request(Struct, kw_only=True, omit_defaults=True):
    """A workflow and its options, as the user gave them."""

    source: str
    cwd: str  # what relative paths here are relative to
    inputs: tuple[str, ...] = ()  # -i
    data: tuple[str, ...] = ()  # -d
    variable_files: tuple[str, ...] = ()  # -a
    platform: str = ""  # -p
    manifest: str = ""
    dependencies: tuple[str, ...] = ()  # -s
    settings: dict[str, str] = {}  # --set
    updated: str = ""  # on an update, the instance


class Workflow(Protocol):
    """A loaded and valid workflow. Loading needs no input files and no installed programs."""

    name: str
    warnings: Sequence[str]

    def outline(self) -> Sequence[Group]:
        """The groups known before the run, to look at: their payloads may be empty."""

    def plan(self) -> Mapping[str, object]:
        """What `plan --json` prints."""

    def check(self, programs: bool = True) -> None:
        """Raise InputError if an input file is missing, or with `programs` one that the PATH lacks."""

    def sources(self) -> Sequence[str]:
        """The user's files that define it, so that `resume` can say when one has been edited."""

    def fingerprinted(self, root: str) -> Sequence[Group]:
        """What `install` would return, as far as names, needs and fingerprints go. Writes nothing."""

    def install(self, root: str) -> Sequence[Group]:
        """Copy into the instance all that the run needs, and return the groups that it starts with."""


class RunProgress(Protocol):
    """A run's state, read-only."""

    def specs(self) -> Iterator[Group]:
        """Every group, in order of creation."""

    def states_of(self, name: str) -> bytes:
        """The `TaskState` of each replica of a group."""

    def value(self, key: Key) -> Delivered | None:
        """An output, or None if it may yet come."""


class Conclusion(Struct):
    text: str = ""  # the results, for stdout
    error: str = ""  # why the run has failed although no task did
    warnings: Sequence[str] = ()


class FrontEnd(Protocol):
    """The module `hpcflow.<name>.front_end`."""

    def load(self, request: Request) -> Workflow:
        """Raise InputError, with every problem at once, if the workflow is not valid."""

    def observe(self, root: str, progress: RunProgress) -> None:
        """Called every few seconds while tasks end, in the head's process. Must be quick."""

    def conclude(self, root: str, progress: RunProgress, succeeded: bool) -> Conclusion:
        """Called once no task is left to run."""

    def describe(self, root: str, group: Group, replica: int) -> Mapping[str, str]:
        """A task's command or function under "run", and then its parameters. Runs no user code."""


def open_front_end(name: str) -> FrontEnd:
    return cast(FrontEnd, importlib.import_module(f"hpcflow.{name}.front_end"))


@functools.cache
def find_entry(name: str) -> Entry:
    """The function for a group's `entry`, from the table `ENTRIES` in its front end's package.

    Instances store the table's keys, so the functions are free to move.
    """
    front_end, _, key = name.partition(".")
    module, _, function = importlib.import_module(f"hpcflow.{front_end}").ENTRIES[key].partition(":")
    return cast(Entry, getattr(importlib.import_module(module), function))
