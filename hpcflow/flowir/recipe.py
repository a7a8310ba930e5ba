"""All that a worker knows of a component."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from hpcflow.flowir.text import ITERATION, REPLICA, Counters, Text, render
from hpcflow.graph.context import STDOUT

SUBSTITUTED = ("ref", "output", "loopref", "loopoutput")
STAGED = ("copy", "link", "extract", "copyout")
EXIT_REASONS = (
    *("Success", "KnownIssue", "Killed", "Cancelled", "ResourceExhausted"),
    *("SystemIssue", "UnknownIssue", "SubmissionFailed"),
)
_FIRST_WORD = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^\s;|&<>]*))[ \t]*""")


class Address(NamedTuple):
    """A group's or a task's name and folder, within its package."""

    name: str
    folder: str


def address(stage: int, name: str, iteration: int | None = None, replica: int | None = None) -> Address:
    own = f"{'' if iteration is None else f'{iteration}#'}{name}{'' if replica is None else replica}"
    return Address(f"stage{stage}.{own}", f"stages/stage{stage}/{own}")


class Reference(Struct, omit_defaults=True):
    method: str
    spellings: list[Text]  # the ways to write it in `arguments`, without the method
    path: Text = ""  # in the producer's folder. With no producer: in the instance, or absolute
    producer: str = ""
    stage: int = 0
    each: bool = False  # replica i reads replica i
    gathered: int = 0  # how many replicas an aggregator reads
    loop: str = ""  # the loop that holds the producer
    iteration: Literal["", "same", "previous", "last"] = ""
    watched: bool = False  # an observer reads it while it runs
    rebound: bool = False  # its spellings hold only inside an imported document
    later: Reference | None = None  # what takes its place from the second iteration on

    @property
    def reads_text(self) -> bool:
        return self.method.endswith("output")

    def file(self, counters: Counters) -> str:
        return render(self.path, counters) or (STDOUT if self.reads_text else "")

    def label(self, counters: Counters) -> str:
        parts = (self.producer and address(self.stage, self.producer).name, render(self.path, counters))
        return f"{'/'.join(filter(None, parts))}:{self.method}"

    def iterations(self, current: int | None, lengths: Mapping[str, int]) -> range | tuple[None]:
        """The producer's iterations that it stands for, given the lengths of the loops that have ended."""
        if not self.loop:
            return (None,)
        last = lengths[self.loop] - 1 if self.iteration == "last" else current or 0
        last -= self.iteration == "previous"
        return range(0 if self.method.startswith("loop") else last, last + 1)

    def producers(self, replica: int, iteration: int | None, lengths: Mapping[str, int]) -> Iterator[Address]:
        replicas = range(self.gathered) or [replica if self.each else None]
        for one in replicas:
            for number in self.iterations(iteration, lengths):
                yield address(self.stage, self.producer, number, one)


class Command(Struct, omit_defaults=True):
    """What decides a task's result, and so goes into its fingerprint."""

    executable: Text  # if empty, the first word of `arguments`
    arguments: Text
    references: list[Reference] = []
    environment: dict[str, str] | None = None  # None inherits the launcher's
    expands: bool = True  # expandArguments: double-quote
    interpreted: bool = False
    resolves_path: bool = False

    def split(self, counters: Counters) -> tuple[str, str]:
        """The executable and the arguments."""
        arguments = render(self.arguments, counters)
        if self.interpreted and not self.executable and (first := _FIRST_WORD.match(arguments)):
            return first[1] or first[2] or first[3] or "", arguments[first.end() :]
        return render(self.executable, counters), arguments

    def references_at(self, iteration: int | None) -> list[Reference]:
        return (
            [reference.later or reference for reference in self.references] if iteration else self.references
        )


class Rules(Struct, omit_defaults=True, frozen=True):
    """What follows the end of a task."""

    shutdown_on: tuple[str, ...] = ()
    restart_on: tuple[str, ...] = ("ResourceExhausted",)
    hook: str = ""  # a file in hooks/
    max_restarts: int | None = None  # -1 for no limit


class Repeat(Struct, omit_defaults=True):
    """How an observer repeats."""

    interval: float
    retries: int
    needs_new_output: bool
    last_call: float | None  # the seconds that it may go on once its producers have ended
    staged: dict[str, list[str]] = {}  # by producer: files that were given to it, not written by it


class Recipe(Struct, omit_defaults=True):
    stage: int
    name: str
    command: Command
    replicated: bool = False
    loop: str = ""
    rules: Rules = Rules()
    repeat: Repeat | None = None
    condition: Text = ""  # the file that says whether its loop goes on
    constants: dict[str, str] = {}  # environment variables that the whole run shares

    def address(self, iteration: int | None, replica: int | None = None) -> Address:
        return address(self.stage, self.name, iteration, replica if self.replicated else None)


def counters_of(replica: int, iteration: int | None) -> Counters:
    return {REPLICA: replica, ITERATION: iteration or 0}
