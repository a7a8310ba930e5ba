"""The lines of a head's log: what it heard and what it decided, in order. A run's state is their sum."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from hpcflow.graph.model import Group
from hpcflow.instance.markers import Line, Marker
from hpcflow.site.model import Site
from hpcflow.site.shape import Shape

Ending = Literal["done", "failed", "cancelled"]


class Settings(Struct, kw_only=True, omit_defaults=True):
    site: Site
    slots: int = 0  # the most cores in use at once
    keep_going: bool = False
    retries: int = 0


class Began(Line):
    """The first line of every head's log."""

    process: str  # see `hpcflow.processes`
    at: float
    settings: Settings
    # How far the previous head's log counts: that head may wake up and write more.
    previous_epoch: int = 0
    previous_size: int = 0


class Defined(Line):
    """The groups that the run starts with. A later one updates the run."""

    groups: list[Group]


class Reopened(Line):
    """What failed or was cancelled gets another chance, and the tasks in `rerun` run again."""

    rerun: list[int] = []  # noqa: RUF012
    outdated: list[int] = []  # noqa: RUF012  # so do these, for an input file that has changed


class Heard(Line):
    runner: str
    offset: int  # in its log, after these markers
    markers: list[Marker]


class Published(Line):
    parcel: str
    tasks: list[int]


class Withdrawn(Line):
    """No runner has this parcel, or ever will."""

    parcel: str


class Woken(Line):
    task: int


class Rejected(Line):
    """Tasks fail by the head's own judgement."""

    tasks: list[int]
    why: str


class Orphaned(Line):
    """Tasks are cancelled, since the replay that was to create them again has failed."""

    tasks: list[int]


class Submitting(Line):
    token: str
    shape: Shape
    count: int
    runners: int
    time: float
    at: float


class Submitted(Line):
    token: str
    ids: list[str]  # none if the array was refused
    refusal: str = ""


class JobSeen(Line):
    token: str
    index: int
    id: str
    state: Literal["pending", "running", "unsure"]
    reason: str = ""


class JobEnded(Line):
    token: str
    index: int
    by_itself: bool = False  # unasked, while work waited for it


class RunnerLost(Line):
    runner: str
    claims: list[str] = []  # noqa: RUF012  # parcels that it renamed but never reported
    out_of_memory: bool = False


class Stopping(Line):
    ending: Ending
    why: str
    token: str = ""  # of jobs whose output explains more


class Ended(Line):
    ending: Ending
    at: float
    why: str = ""  # if no task and no `Stopping` is the cause
    results: str = ""  # as printed
    warnings: tuple[str, ...] = ()


class HeadQueued(Line):
    """The next head is a batch job."""

    token: str
    id: str


class Beat(Line):
    """Shows other hosts that the head is alive."""


Record = (
    Began
    | Defined
    | Reopened
    | Heard
    | Published
    | Withdrawn
    | Woken
    | Rejected
    | Orphaned
    | Submitting
    | Submitted
    | JobSeen
    | JobEnded
    | RunnerLost
    | Stopping
    | Ended
    | HeadQueued
    | Beat
)
RECORDS: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)
