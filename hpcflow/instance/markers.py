"""The lines of a runner's log. Times are by the runner's own clock, and only for people to read."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from hpcflow.graph.context import Outcome
from hpcflow.graph.model import Group
from hpcflow.graph.values import Key, Value

SUCCESS = Outcome()


class Line(Struct, tag_field="is", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Hello(Line):
    token: str
    index: int
    job: str  # the scheduler's id
    host: str
    at: float


class Claimed(Line):
    parcel: str


class Started(Line):
    """Left out for a task that finishes within moments."""

    task: int
    at: float
    checkpoint: str = ""  # changes whenever the task's checkpoint folder does


class Finished(Line):
    task: int
    at: float  # when it started
    seconds: float
    outcome: Outcome = SUCCESS
    cpu: float = 0
    memory: int = 0  # at its peak
    sizes: tuple[int, ...] = ()  # of the group's products; -1 for one that it did not make
    purged: tuple[int, ...] = ()  # the producers whose files have gone


class Provisional(Line):
    """A success that waits behind a doubtful outcome. It counts if the runner dies before its turn."""

    task: int
    finished: Finished


class Returned(Line):
    """Tasks that this runner will not start."""

    tasks: list[int]
    behind: float = 0  # for how long the task ahead of them had run


class Output(Line):
    task: int
    name: str
    value: Value


class Created(Line):
    task: int
    groups: list[Group]


class Watching(Line):
    task: int
    keys: list[Key]
    number: int  # counts this attempt's requests


class Blocked(Line):
    """A task has lent its slot until something is delivered to it."""

    task: int
    keys: list[Key]  # what it waits for; if none, any value that it watches
    seen: int  # the highest `order` delivered to it
    firm: bool  # only a new value can end the wait


class Parked(Line):
    """A blocked task was stopped, to be replayed when its wait is over."""

    task: int


class Cancelling(Line):
    task: int
    name: str


class Tolerating(Line):
    task: int
    names: list[str]


class Printed(Line):
    task: int
    stream: Literal[1, 2]
    text: str


class Alive(Line):
    at: float


class Leaving(Line):
    """The last line of a log. Whatever the runner still holds is returned."""

    why: Literal["idle", "told", "time", "signal"]
    at: float
    idle: float = 0  # the seconds for which it had nothing to run


TaskMarker = (
    Started
    | Finished
    | Provisional
    | Output
    | Created
    | Watching
    | Blocked
    | Parked
    | Cancelling
    | Tolerating
    | Printed
)
Marker = Hello | Claimed | Returned | Alive | Leaving | TaskMarker
MARKERS: msgspec.json.Decoder[Marker] = msgspec.json.Decoder(Marker)
