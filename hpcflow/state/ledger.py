"""All that is known of a run: its graph, its jobs and runners, and who holds which task."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from hpcflow.graph.resources import Resources
from hpcflow.graph.values import Key
from hpcflow.instance import journal, markers
from hpcflow.instance.journal import Ending, Settings
from hpcflow.site.model import Site
from hpcflow.site.placement import tailor
from hpcflow.state.retries import Past
from hpcflow.state.revision import Reviser
from hpcflow.state.tasks import (
    CANCELLED,
    FAILED,
    TaskGraph,
)


class Job(Struct, omit_defaults=True):
    token: str
    index: int
    id: str = ""
    state: Literal["pending", "running", "unsure"] = "pending"
    reason: str = ""
    departed: int = 0  # how many of its runners have gone


class Runner(Struct, omit_defaults=True):
    hello: markers.Hello
    offset: int = 0
    parcels: set[str] = field(default_factory=set)


class Shipment(Struct, omit_defaults=True, gc=False):
    """A parcel whose tasks have not all come back."""

    name: str
    tasks: dict[int, None]  # an ordered set
    chained: set[int]  # those whose producer, just before them, has not succeeded yet
    runner: str = ""


class Watch(Struct):
    keys: list[Key]
    number: int = 0


def job_name(token: str, index: int) -> str:
    return f"{token}.{index}"


class Ledger(Struct, dict=True):
    graph: TaskGraph = field(default_factory=TaskGraph)
    settings: Settings = field(default_factory=lambda: Settings(site=Site()))
    began: float = 0
    defined_at: Site | None = None  # the site as it was when the workflow was last read
    stopping: journal.Stopping | None = None
    ended: journal.Ended | None = None
    pasts: dict[int, Past] = field(default_factory=dict)
    parcels: dict[str, Shipment] = field(default_factory=dict)
    watches: dict[int, Watch] = field(default_factory=dict)
    blocked: dict[int, markers.Blocked] = field(default_factory=dict)
    provisional: dict[int, markers.Finished] = field(default_factory=dict)
    parked: set[int] = field(default_factory=set)
    arrays: dict[str, journal.Submitting] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)  # that have not ended
    runners: dict[str, Runner] = field(default_factory=dict)  # that have not gone
    departed: set[str] = field(default_factory=set)
    # Arrays since whose submission no job of their shape has claimed work, and whether one has ended.
    unproven: dict[str, bool] = field(default_factory=dict)
    refusal: str = ""  # why the last array was not accepted
    strikes: dict[str, int] = field(default_factory=dict)  # attempts in a row that had to be retried, by host
    successor: journal.HeadQueued | None = None
    idle: float = 0  # core-seconds

    def __post_init__(self) -> None:
        self.reviser = Reviser(self.graph, self.pasts)
        self.held = {task: parcel for parcel in self.parcels.values() for task in parcel.tasks}

    def resources_of(self, task: int) -> Resources:
        past, group = self.pasts.get(task), self.graph.node_of(task).group
        return (past and past.resources) or tailor(self.settings.site, group.name, group.resources)

    def unproven_like(self, token: str) -> list[str]:
        return [other for other in self.unproven if self.arrays[other].shape == self.arrays[token].shape]

    def verdict(self) -> Ending:
        """How the run ends, once no task is left to run."""
        if self.stopping:
            return self.stopping.ending
        troubled = (n for n in self.graph.nodes if n.cause and not n.retired and not self.graph.is_excused(n))
        return "failed" if any(FAILED in n.states or CANCELLED in n.states for n in troubled) else "done"

    def stop(self, record: journal.Stopping) -> None:
        self.stopping = self.stopping or record

    def job(self, token: str, index: int) -> Job:
        """A job that was given up may turn up after all."""
        return self.jobs.setdefault(job_name(token, index), Job(token, index))

    def depart(self, name: str) -> None:
        self.departed.add(name)
        runner = self.runners.pop(name, None)
        if runner and (job := self.jobs.get(job_name(runner.hello.token, runner.hello.index))):
            job.departed += 1

    def let_go(self, task: int) -> None:
        parcel = self.held.pop(task)
        del parcel.tasks[task]
        self.provisional.pop(task, None)
        if not parcel.tasks:
            del self.parcels[parcel.name]
            if parcel.runner:
                self.runners[parcel.runner].parcels.remove(parcel.name)

    def forget_waits(self, task: int) -> None:
        if self.watches.pop(task, None):
            self.blocked.pop(task, None)

    def take_back(self, tasks: list[int]) -> None:
        for task in tasks:
            self.let_go(task)
            self.forget_waits(task)
            self.graph.put_back(task)

    def wake(self, task: int) -> None:
        self.parked.discard(task)
        self.forget_waits(task)
        self.graph.put_back(task)
