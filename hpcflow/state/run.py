"""All that is known of a run, and how each record changes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct, field

from hpcflow.graph.context import Outcome
from hpcflow.graph.model import REPLICA_MASK
from hpcflow.graph.resources import Resources
from hpcflow.graph.values import Key, Missing
from hpcflow.instance import journal, markers
from hpcflow.instance.journal import Ending, Record, Settings
from hpcflow.site.model import Site
from hpcflow.site.placement import tailor
from hpcflow.state.retries import Past, deserves_retry
from hpcflow.state.revision import GrowthError, Reviser
from hpcflow.state.tasks import (
    CANCELLED,
    DONE,
    FAILED,
    NO_PARENT,
    PUBLISHED,
    RUNNING,
    SKIPPED,
    Node,
    TaskGraph,
)

DISK_FULL = "the disk or the quota is full. Free some space, then: hpcflow resume"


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
    runner: str = ""


class Watch(Struct):
    keys: list[Key]
    number: int = 0


def job_name(token: str, index: int) -> str:
    return f"{token}.{index}"


class RunState(Struct, dict=True):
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
    refusal: str = ""  # why the last array was not accepted
    strikes: dict[str, int] = field(default_factory=dict)  # attempts in a row that had to be retried, by host
    successor: journal.HeadQueued | None = None
    idle: float = 0  # core-seconds

    def __post_init__(self) -> None:
        self.reviser = Reviser(self.graph, self.pasts)
        self.held = {task: parcel for parcel in self.parcels.values() for task in parcel.tasks}

    def apply(self, record: Record) -> None:
        _ON_RECORD[type(record)](self, record)
        if self.reviser.needs_rebuild:
            self.reviser.needs_rebuild = False
            self.graph.rebuild()

    def resources_of(self, task: int) -> Resources:
        past, group = self.pasts.get(task), self.graph.node_of(task).group
        return (past and past.resources) or tailor(self.settings.site, group.name, group.resources)

    def verdict(self) -> Ending:
        """How the run ends, once no task is left to run."""
        if self.stopping:
            return self.stopping.ending
        troubled = (n for n in self.graph.nodes if n.cause and not n.excused and not n.retired)
        return "failed" if any(FAILED in n.states or CANCELLED in n.states for n in troubled) else "done"

    # The head's own records

    def _began(self, record: journal.Began) -> None:
        self.settings = record.settings
        self.began = self.began or record.at
        self.successor = None

    def _head_queued(self, record: journal.HeadQueued) -> None:
        self.successor = record

    def _defined(self, record: journal.Defined) -> None:
        if self.defined_at:
            self.reviser.change_site(self.defined_at, self.settings.site)
            self.reviser.update(record.groups)
        elif record.groups:
            self.reviser.create(record.groups, NO_PARENT)
        self.defined_at = self.settings.site

    def _reopened(self, record: journal.Reopened) -> None:
        self.stopping = self.ended = None
        self.strikes.clear()
        self.reviser.reopen()
        self.reviser.rerun(record.rerun, "asked for")
        self.reviser.rerun(record.outdated, "an input file changed")

    def _published(self, record: journal.Published) -> None:
        parcel = self.parcels[record.parcel] = Shipment(record.parcel, dict.fromkeys(record.tasks))
        for task in record.tasks:
            self.graph.move(task, PUBLISHED)
            self.held[task] = parcel

    def _withdrawn(self, record: journal.Withdrawn) -> None:
        if record.parcel in self.parcels:
            self._return(list(self.parcels[record.parcel].tasks))

    def _woken(self, record: journal.Woken) -> None:
        self.parked.discard(record.task)
        self._forget_waits(record.task)
        self.graph.put_back(record.task)

    def _rejected(self, record: journal.Rejected) -> None:
        for task in record.tasks:
            self._reject(task, record.why)

    def _orphaned(self, record: journal.Orphaned) -> None:
        for task in record.tasks:
            parent = self.graph.name_of(self.graph.node_of(task).parent)
            self.graph.doom([task], Missing(parent, "cancelled", "it did not get as far as creating this"))

    def _submitting(self, record: journal.Submitting) -> None:
        self.arrays[record.token] = record
        for index in range(record.count):
            self.jobs[job_name(record.token, index)] = Job(record.token, index)

    def _submitted(self, record: journal.Submitted) -> None:
        self.refusal = record.refusal
        for index in range(self.arrays[record.token].count):
            if record.ids:
                self._job(record.token, index).id = record.ids[index]
            else:
                self.jobs.pop(job_name(record.token, index), None)

    def _job(self, token: str, index: int) -> Job:
        """A job that was given up may turn up after all."""
        return self.jobs.setdefault(job_name(token, index), Job(token, index))

    def _job_seen(self, record: journal.JobSeen) -> None:
        job = self._job(record.token, record.index)
        if record.state == "pending":  # it may have been requeued
            job.departed = 0
        job.id, job.state, job.reason = record.id, record.state, record.reason

    def _job_ended(self, record: journal.JobEnded) -> None:
        self.jobs.pop(job_name(record.token, record.index), None)

    def _runner_lost(self, record: journal.RunnerLost) -> None:
        runner = self.runners.get(record.runner)
        for name in record.claims:
            for task in self.parcels[name].tasks:
                self.pasts.setdefault(task, Past()).dirty = True
            self._withdrawn(journal.Withdrawn(name))
        if runner:
            for task, finished in list(self.provisional.items()):
                if self.held[task].runner == record.runner:
                    self._finished(finished)
            for name in sorted(runner.parcels):
                # Markers may be missing for any of them, but they ran in order.
                first, *rest = self.parcels[name].tasks
                for task in rest:
                    self.pasts.setdefault(task, Past()).dirty = True
                self._return(rest)
                self._finished(
                    markers.Finished(first, 0, 0, Outcome("memory" if record.out_of_memory else "lost"))
                )
        self._depart(record.runner)

    def _stopping(self, record: journal.Stopping) -> None:
        self.stopping = self.stopping or record

    def _ended(self, record: journal.Ended) -> None:
        for name in list(self.runners):
            self._runner_lost(journal.RunnerLost(name))
        self._return(list(self.held))
        for task in sorted(self.parked):
            self._woken(journal.Woken(task))
        for node in self.graph.nodes:
            if node.open:
                cause = Missing(node.group.name, "cancelled", "the run was stopped")
                self.graph.doom(self.graph.tasks_of(node), cause)
        self.ended = record

    # Markers

    def _heard(self, record: journal.Heard) -> None:
        name = record.runner
        for marker in record.markers:
            if name in self.departed:
                return
            if on_task := _ON_TASK_MARKER.get(type(marker)):
                parcel = self.held.get(marker.task)  # type: ignore[union-attr]
                if parcel and parcel.runner == name:
                    on_task(self, marker)
            else:
                self._on_runner_marker(name, marker)
        if name in self.runners:
            self.runners[name].offset = record.offset

    def _on_runner_marker(self, name: str, marker: markers.Marker) -> None:
        if isinstance(marker, markers.Hello):
            self.runners[name] = Runner(marker)
            if marker.token in self.arrays:
                job = self._job(marker.token, marker.index)
                job.id, job.state, job.reason = job.id or marker.job, "running", ""
                if self.arrays[marker.token].runners == 1:  # it may have been requeued
                    job.departed = 0
        elif isinstance(marker, markers.Claimed) and marker.parcel in self.parcels:
            self.parcels[marker.parcel].runner = name
            self.runners[name].parcels.add(marker.parcel)
        elif isinstance(marker, markers.Returned):
            self._return(
                [task for task in marker.tasks if task in self.held and self.held[task].runner == name]
            )
        elif isinstance(marker, markers.Leaving):
            runner = self.runners[name]
            for parcel in sorted(runner.parcels):
                self._return(list(self.parcels[parcel].tasks))
            array = self.arrays.get(runner.hello.token)
            if array and not array.shape.local:
                self.idle += marker.idle * array.shape.cores
            self._depart(name)

    def _depart(self, name: str) -> None:
        self.departed.add(name)
        runner = self.runners.pop(name, None)
        if runner and (job := self.jobs.get(job_name(runner.hello.token, runner.hello.index))):
            job.departed += 1

    def _let_go(self, task: int) -> None:
        parcel = self.held.pop(task)
        del parcel.tasks[task]
        self.provisional.pop(task, None)
        if not parcel.tasks:
            del self.parcels[parcel.name]
            if parcel.runner:
                self.runners[parcel.runner].parcels.remove(parcel.name)

    def _forget_waits(self, task: int) -> None:
        if self.watches.pop(task, None):
            self.blocked.pop(task, None)

    def _return(self, tasks: list[int]) -> None:
        for task in tasks:
            self._let_go(task)
            self._forget_waits(task)
            self.graph.put_back(task)

    def _started(self, marker: markers.Started) -> None:
        self.graph.move(marker.task, RUNNING)
        if past := self.pasts.get(marker.task):
            past.anew = False
            if marker.checkpoint != past.checkpoint:  # it is getting somewhere
                past.checkpoint, past.losses, past.timeouts = marker.checkpoint, 0, 0

    def _provisional(self, marker: markers.Provisional) -> None:
        self.provisional[marker.task] = marker.finished

    def _finished(self, marker: markers.Finished) -> None:
        task, outcome, graph = marker.task, marker.outcome, self.graph
        runner = self.runners[self.held[task].runner]
        self._let_go(task)
        self._forget_waits(task)
        node = graph.node_of(task)
        # A success counts for nothing if the producer before it in the parcel was then found lost.
        if outcome.reason != "ok" or outcome.then or (node.group.needs and not graph.may_run(task)):
            self._not_done(node, marker, runner.hello.host)
            return
        if self.strikes:
            self.strikes.pop(runner.hello.host, None)
        if marker.sizes:
            width, replica = len(marker.sizes), task & REPLICA_MASK
            node.sizes = node.sizes or [-1] * (width * len(node.states))
            node.sizes[replica * width : (replica + 1) * width] = marker.sizes
        if task in self.pasts and node.group.grows:
            self.reviser.retire_unconfirmed(task)
        graph.end(task, DONE)

    def _not_done(self, node: Node, marker: markers.Finished, host: str) -> None:
        task, outcome, graph = marker.task, marker.outcome, self.graph
        past = self.pasts.setdefault(task, Past())
        past.attempts += 1
        past.in_place = outcome.then == "restart"
        past.restarts += past.in_place
        past.dirty = not past.in_place
        if task not in graph.doomed or graph.doomed[task].state != "failed":
            past.outcome = outcome
        if outcome.reason == "lost":
            past.outlasted = max(past.outlasted, marker.seconds)
        if outcome.reason == "disk":
            self._stopping(journal.Stopping("failed", DISK_FULL))
        if marker.purged is not None:
            self.reviser.remake(marker.purged)
        blameless = outcome.reason in ("cancelled", "disk") or (outcome.reason == "lost" and self.stopping)
        if blameless or past.in_place or task in graph.doomed or not graph.may_run(task):
            graph.put_back(task)
        elif outcome.then == "skip":
            graph.end(task, SKIPPED, Missing(graph.name_of(task), "skipped", describe(outcome)))
        elif deserves_retry(past, outcome, self.resources_of(task), self.settings):
            if outcome.reason not in ("time", "memory", "input") and not node.group.resources.local:
                self.strikes[host] = self.strikes.get(host, 0) + 1
            graph.put_back(task)
        else:
            self._judge_failure(task)
            graph.end(task, FAILED, Missing(graph.name_of(task), "failed", describe(outcome)))

    def _reject(self, task: int, why: str) -> None:
        if task in self.parked:
            self._woken(journal.Woken(task))
        if self.graph.state_of(task) < DONE and task not in self.graph.doomed:
            self.pasts.setdefault(task, Past()).outcome = Outcome("setup", error=why)
            self.graph.doom([task], Missing(self.graph.name_of(task), "failed", why))
            self._judge_failure(task)

    def _judge_failure(self, task: int) -> None:
        node, name = self.graph.node_of(task), self.graph.name_of(task)
        if node.group.on_failure == "contain":
            for other in self.graph.nodes:
                if other is node or (other.group.scope == node.group.scope and other.open):
                    other.excused = True
                    rest = (t for t in self.graph.tasks_of(other) if t != task)
                    self._cancel(rest, Missing(name, "cancelled", "failed"))
        elif node.group.on_failure == "stop" and not self.settings.keep_going:
            self._stopping(journal.Stopping("failed", ""))

    def _cancel(self, tasks: Iterable[int], cause: Missing) -> None:
        self.graph.doom(tasks, cause)
        for task in sorted(self.parked & self.graph.doomed.keys()):
            self._woken(journal.Woken(task))

    def _output(self, marker: markers.Output) -> None:
        if marker.task not in self.graph.doomed:
            self.graph.set_output(marker.task, marker.name, marker.value)

    def _created(self, marker: markers.Created) -> None:
        if marker.groups and marker.task not in self.graph.doomed:
            if marker.task in self.pasts and marker.groups[-1].name not in self.graph.numbers:
                self.pasts[marker.task].losses = 0  # a parent may live for weeks, and it is getting somewhere
            try:
                self.reviser.create(marker.groups, marker.task)
            except GrowthError as error:
                self._reject(marker.task, str(error))

    def _watching(self, marker: markers.Watching) -> None:
        watch = self.watches.setdefault(marker.task, Watch([]))
        watch.keys += marker.keys
        watch.number = marker.number
        for name, _ in marker.keys:
            if name in self.graph.numbers:
                self.graph.named(name).read = True

    def _blocked(self, marker: markers.Blocked) -> None:
        self.watches.setdefault(marker.task, Watch([]))
        self.blocked[marker.task] = marker

    def _parked(self, marker: markers.Parked) -> None:
        task = marker.task
        self._let_go(task)
        past = self.pasts.setdefault(task, Past())
        past.attempts += 1
        past.dirty = True
        self.parked.add(task)
        self.graph.move(task, PUBLISHED)
        if task in self.graph.doomed or task not in self.blocked or not self.blocked[task].firm:
            self._woken(journal.Woken(task))

    def _cancelling(self, marker: markers.Cancelling) -> None:
        if marker.name in self.graph.numbers:
            cause = Missing(marker.name, "cancelled", f"cancelled by {self.graph.name_of(marker.task)}")
            for node in self.reviser.family_of(self.graph.named(marker.name)):
                node.excused |= node.open > 0
                self._cancel(self.graph.tasks_of(node), cause)

    def _tolerating(self, marker: markers.Tolerating) -> None:
        names = [name for name in marker.names if name in self.graph.numbers]
        while names:
            for node in self.reviser.family_of(self.graph.named(names.pop())):
                if node.cause and not node.excused:
                    node.excused = True
                    causes = (n.producer for n in node.group.needs if self.graph.named(n.producer).cause)
                    names += causes


def describe(outcome: Outcome) -> str:
    """An attempt's end, in one line."""
    if outcome.error:
        lines = outcome.error.strip().splitlines()
        return lines[-1] if lines[0].startswith("Traceback") else lines[0]
    words = {
        "lost": "its job ended under it",
        "time": "out of time",
        "memory": "out of memory",
        "disk": "the disk is full",
    }
    if outcome.reason in ("killed", "interrupted", "signal") and outcome.exit_code:
        return f"exit code {outcome.exit_code} (signal {outcome.exit_code - 128})"
    code = outcome.reason if outcome.exit_code is None else f"exit code {outcome.exit_code}"
    return words.get(outcome.reason, code)


_Handler = Callable[[RunState, Any], None]
_ON_RECORD: dict[type, _Handler] = {
    journal.Began: RunState._began,
    journal.Defined: RunState._defined,
    journal.Reopened: RunState._reopened,
    journal.Heard: RunState._heard,
    journal.Published: RunState._published,
    journal.Withdrawn: RunState._withdrawn,
    journal.Woken: RunState._woken,
    journal.Rejected: RunState._rejected,
    journal.Orphaned: RunState._orphaned,
    journal.Submitting: RunState._submitting,
    journal.Submitted: RunState._submitted,
    journal.JobSeen: RunState._job_seen,
    journal.JobEnded: RunState._job_ended,
    journal.RunnerLost: RunState._runner_lost,
    journal.Stopping: RunState._stopping,
    journal.Ended: RunState._ended,
    journal.HeadQueued: RunState._head_queued,
    journal.Beat: lambda state, record: None,
}
_ON_TASK_MARKER: dict[type, _Handler] = {
    markers.Started: RunState._started,
    markers.Finished: RunState._finished,
    markers.Provisional: RunState._provisional,
    markers.Output: RunState._output,
    markers.Created: RunState._created,
    markers.Watching: RunState._watching,
    markers.Blocked: RunState._blocked,
    markers.Parked: RunState._parked,
    markers.Cancelling: RunState._cancelling,
    markers.Tolerating: RunState._tolerating,
}
