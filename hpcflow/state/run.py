"""A run's state, and how each record of the journal changes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hpcflow.graph.context import Outcome
from hpcflow.graph.values import Missing
from hpcflow.instance import journal, markers
from hpcflow.instance.journal import Record
from hpcflow.state.hearing import hear
from hpcflow.state.ledger import Job, Ledger, Shipment, job_name
from hpcflow.state.outcomes import finish, reject
from hpcflow.state.retries import Past
from hpcflow.state.tasks import (
    NO_PARENT,
    PUBLISHED,
    WAITING,
)


class RunState(Ledger):
    def apply(self, record: Record) -> None:
        _ON_RECORD[type(record)](self, record)
        if self.reviser.needs_rebuild:
            self.reviser.needs_rebuild = False
            self.graph.rebuild()


def _began(state: Ledger, record: journal.Began) -> None:
    state.settings = record.settings
    state.began = state.began or record.at
    state.successor = None


def _head_queued(state: Ledger, record: journal.HeadQueued) -> None:
    state.successor = record


def _defined(state: Ledger, record: journal.Defined) -> None:
    if state.defined_at:
        state.reviser.change_site(state.defined_at, state.settings.site)
        state.reviser.update(record.groups)
    elif record.groups:
        state.reviser.create(record.groups, NO_PARENT)
    state.defined_at = state.settings.site


def _reopened(state: Ledger, record: journal.Reopened) -> None:
    state.stopping = state.ended = None
    state.strikes.clear()
    state.unproven.clear()
    state.reviser.reopen()
    state.reviser.rerun(record.rerun, "asked for")
    state.reviser.rerun(record.outdated, "an input file changed")


def _published(state: Ledger, record: journal.Published) -> None:
    parcel = state.parcels[record.parcel] = Shipment(record.parcel, dict.fromkeys(record.tasks), set())
    for task in record.tasks:
        if state.graph.state_of(task) == WAITING:
            parcel.chained.add(task)
        state.graph.move(task, PUBLISHED)
        state.held[task] = parcel


def _withdrawn(state: Ledger, record: journal.Withdrawn) -> None:
    if record.parcel in state.parcels:
        state.take_back(list(state.parcels[record.parcel].tasks))


def _rejected(state: Ledger, record: journal.Rejected) -> None:
    for task in record.tasks:
        reject(state, task, record.why)


def _orphaned(state: Ledger, record: journal.Orphaned) -> None:
    for task in record.tasks:
        parent = state.graph.name_of(state.graph.node_of(task).parent)
        state.graph.doom([task], Missing(parent, "cancelled", "it did not get as far as creating this"))


def _submitting(state: Ledger, record: journal.Submitting) -> None:
    state.arrays[record.token] = record
    state.unproven[record.token] = False
    for index in range(record.count):
        state.jobs[job_name(record.token, index)] = Job(record.token, index)


def _submitted(state: Ledger, record: journal.Submitted) -> None:
    state.refusal = record.refusal
    for index in range(state.arrays[record.token].count):
        if record.ids:
            state.job(record.token, index).id = record.ids[index]
        else:
            state.jobs.pop(job_name(record.token, index), None)


def _job_seen(state: Ledger, record: journal.JobSeen) -> None:
    job = state.job(record.token, record.index)
    if record.state == "pending":  # it may have been requeued
        job.departed = 0
    job.id, job.state, job.reason = record.id, record.state, record.reason


def _job_ended(state: Ledger, record: journal.JobEnded) -> None:
    if record.by_itself and record.token in state.unproven:
        state.unproven[record.token] = True
    state.jobs.pop(job_name(record.token, record.index), None)


def _runner_lost(state: Ledger, record: journal.RunnerLost) -> None:
    runner = state.runners.get(record.runner)
    for name in record.claims:
        for task in state.parcels[name].tasks:
            state.pasts.setdefault(task, Past()).dirty = True
        _withdrawn(state, journal.Withdrawn(name))
    if runner:
        for task, finished in list(state.provisional.items()):
            if state.held[task].runner == record.runner:
                finish(state, finished)
        for name in sorted(runner.parcels):
            # Markers may be missing for any of them, but they ran in order.
            first, *rest = state.parcels[name].tasks
            for task in rest:
                state.pasts.setdefault(task, Past()).dirty = True
            state.take_back(rest)
            finish(
                state, markers.Finished(first, 0, 0, Outcome("memory" if record.out_of_memory else "lost"))
            )
    state.depart(record.runner)


def _ended(state: Ledger, record: journal.Ended) -> None:
    for name in list(state.runners):
        _runner_lost(state, journal.RunnerLost(name))
    state.take_back(list(state.held))
    for task in sorted(state.parked):
        state.wake(task)
    for node in state.graph.nodes:
        if node.open:
            cause = Missing(node.group.name, "cancelled", "the run was stopped")
            state.graph.doom(state.graph.tasks_of(node), cause)
    state.ended = record


_ON_RECORD: dict[type, Callable[[Ledger, Any], None]] = {
    journal.Began: _began,
    journal.Defined: _defined,
    journal.Reopened: _reopened,
    journal.Heard: hear,
    journal.Published: _published,
    journal.Withdrawn: _withdrawn,
    journal.Woken: lambda state, record: state.wake(record.task),
    journal.Rejected: _rejected,
    journal.Orphaned: _orphaned,
    journal.Submitting: _submitting,
    journal.Submitted: _submitted,
    journal.JobSeen: _job_seen,
    journal.JobEnded: _job_ended,
    journal.RunnerLost: _runner_lost,
    journal.Stopping: Ledger.stop,
    journal.Ended: _ended,
    journal.HeadQueued: _head_queued,
    journal.Beat: lambda state, record: None,
}
