"""What follows from the way that an attempt ended."""

from __future__ import annotations

from collections.abc import Iterable

from hpcflow.graph.context import Outcome
from hpcflow.graph.model import REPLICA_MASK
from hpcflow.graph.values import Missing
from hpcflow.instance import journal, markers
from hpcflow.state.ledger import Ledger
from hpcflow.state.retries import Past, deserves_retry
from hpcflow.state.tasks import (
    DONE,
    FAILED,
    SKIPPED,
    Node,
)

DISK_FULL = "the disk or the quota is full. Free some space, then: hpcflow resume"


def finish(state: Ledger, marker: markers.Finished) -> None:
    task, outcome, graph = marker.task, marker.outcome, state.graph
    parcel = state.held[task]
    runner = state.runners[parcel.runner]
    state.let_go(task)
    state.forget_waits(task)
    node = graph.node_of(task)
    # A success counts for nothing if the producer before it in the parcel was then found lost, or
    # if the head has rejected what the task did.
    void = task in parcel.chained or (task in graph.doomed and graph.doomed[task].state == "failed")
    if outcome.reason != "ok" or outcome.then or void:
        _not_done(state, node, marker, runner.hello.host)
        return
    if state.strikes:
        state.strikes.pop(runner.hello.host, None)
    if marker.sizes:
        width, replica = len(marker.sizes), task & REPLICA_MASK
        node.sizes = node.sizes or [-1] * (width * len(node.states))
        node.sizes[replica * width : (replica + 1) * width] = marker.sizes
    if task in state.pasts and node.group.grows:
        state.reviser.retire_unconfirmed(task)
    if parcel.chained:
        parcel.chained.discard(next(iter(parcel.tasks), task))
    graph.end(task, DONE)


def _not_done(state: Ledger, node: Node, marker: markers.Finished, host: str) -> None:
    task, outcome, graph = marker.task, marker.outcome, state.graph
    past = state.pasts.setdefault(task, Past())
    past.attempts += 1
    past.in_place = outcome.then == "restart"
    past.restarts += past.in_place
    past.dirty = not past.in_place
    if task not in graph.doomed or graph.doomed[task].state != "failed":
        past.outcome = outcome
    if outcome.reason == "lost":
        past.outlasted = max(past.outlasted, marker.seconds)
    if outcome.reason == "disk":
        state.stop(journal.Stopping("failed", DISK_FULL))
    for producer in (*marker.purged, *map(graph.find, outcome.lacking)):
        if producer is not None:
            state.reviser.remake(producer)
    blameless = outcome.reason in ("cancelled", "disk") or (outcome.reason == "lost" and state.stopping)
    if blameless or past.in_place or task in graph.doomed or not graph.may_run(task):
        graph.put_back(task)
    elif outcome.then == "skip":
        graph.end(task, SKIPPED, Missing(graph.name_of(task), "skipped", describe(outcome)))
    elif deserves_retry(past, outcome, state.resources_of(task), state.settings):
        if outcome.reason not in ("time", "memory", "input") and not node.group.resources.local:
            state.strikes[host] = state.strikes.get(host, 0) + 1
        graph.put_back(task)
    else:
        _judge_failure(state, task)
        graph.end(task, FAILED, Missing(graph.name_of(task), "failed", describe(outcome)))


def reject(state: Ledger, task: int, why: str) -> None:
    if task in state.parked:
        state.wake(task)
    if state.graph.state_of(task) < DONE and task not in state.graph.doomed:
        state.pasts.setdefault(task, Past()).outcome = Outcome("setup", error=why)
        state.graph.doom([task], Missing(state.graph.name_of(task), "failed", why))
        _judge_failure(state, task)


def _judge_failure(state: Ledger, task: int) -> None:
    node, name = state.graph.node_of(task), state.graph.name_of(task)
    if node.group.on_failure == "contain":
        for other in state.graph.nodes:
            if other is node or (other.group.scope == node.group.scope and other.open):
                other.excused = True
                rest = (t for t in state.graph.tasks_of(other) if t != task)
                cancel(state, rest, Missing(name, "cancelled", "failed"))
    elif node.group.on_failure == "stop" and not state.settings.keep_going:
        state.stop(journal.Stopping("failed", ""))


def cancel(state: Ledger, tasks: Iterable[int], cause: Missing) -> None:
    state.graph.doom(tasks, cause)
    for task in sorted(state.parked & state.graph.doomed.keys()):
        state.wake(task)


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
