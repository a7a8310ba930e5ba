"""How each marker changes a run's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hpcflow.graph.values import Missing, Value
from hpcflow.instance import journal, markers
from hpcflow.state.ledger import Ledger, Runner, Watch
from hpcflow.state.outcomes import cancel, finish, reject
from hpcflow.state.retries import Past
from hpcflow.state.revision import GrowthError
from hpcflow.state.tasks import (
    CANCELLED,
    DONE,
    PUBLISHED,
    RUNNING,
    Node,
)


def hear(state: Ledger, record: journal.Heard) -> None:
    name = record.runner
    for marker in record.markers:
        if name in state.departed:
            return
        if on_task := _ON_TASK_MARKER.get(type(marker)):
            parcel = state.held.get(marker.task)  # type: ignore[union-attr]
            if parcel and parcel.runner == name:
                on_task(state, marker)
        else:
            _on_runner_marker(state, name, marker)
    if name in state.runners:
        state.runners[name].offset = record.offset


def _on_runner_marker(state: Ledger, name: str, marker: markers.Marker) -> None:
    if isinstance(marker, markers.Hello):
        state.runners[name] = Runner(marker)
        if marker.token in state.arrays:
            job = state.job(marker.token, marker.index)
            job.id, job.state, job.reason = job.id or marker.job, "running", ""
            if state.arrays[marker.token].runners == 1:  # it may have been requeued
                job.departed = 0
    elif isinstance(marker, markers.Claimed) and marker.parcel in state.parcels:
        state.parcels[marker.parcel].runner = name
        state.runners[name].parcels.add(marker.parcel)
        if state.unproven and (array := state.arrays.get(state.runners[name].hello.token)):
            for token in state.unproven_like(array.token):
                del state.unproven[token]
    elif isinstance(marker, markers.Returned):
        state.take_back(
            [task for task in marker.tasks if task in state.held and state.held[task].runner == name]
        )
    elif isinstance(marker, markers.Leaving):
        runner = state.runners[name]
        for parcel in sorted(runner.parcels):
            state.take_back(list(state.parcels[parcel].tasks))
        array = state.arrays.get(runner.hello.token)
        if array and not array.shape.local:
            state.idle += marker.idle * array.shape.cores
        state.depart(name)


def _started(state: Ledger, marker: markers.Started) -> None:
    state.graph.move(marker.task, RUNNING)
    if past := state.pasts.get(marker.task):
        past.anew = False
        if marker.checkpoint != past.checkpoint:  # it is getting somewhere
            past.checkpoint, past.losses, past.timeouts = marker.checkpoint, 0, 0


def _provisional(state: Ledger, marker: markers.Provisional) -> None:
    state.provisional[marker.task] = marker.finished


def _output(state: Ledger, marker: markers.Output) -> None:
    """Outputs of two attempts are never mixed, since each may be random."""
    graph, task, value = state.graph, marker.task, marker.value
    node = graph.node_of(task)
    earlier = node.values.get(marker.name)
    if task in graph.doomed:
        return
    if isinstance(earlier, Value):
        if (earlier.data, earlier.blob, earlier.needs) == (value.data, value.blob, value.needs):
            return
        if _is_in_use(state, node):
            node.diverged = True  # the first attempt's outputs stand, if it set them all
            return
        node.values.clear()
        graph.revised.append(node.group.name)
        state.reviser.needs_rebuild = True
    elif node.diverged:
        why = (
            "it ran again, and changed an output that another task had already used.\n"
            "  Make each attempt set the same value, or set it last.\n"
            f"  To run it and those tasks afresh: hpcflow resume --rerun {graph.name_of(task)}"
        )
        reject(state, task, why)
        return
    graph.set_output(task, marker.name, value)


def _is_in_use(state: Ledger, node: Node) -> bool:
    tasks = (task for consumer in state.reviser.consumers_of(node) for task in state.graph.tasks_of(consumer))
    return node.handed_up or any(
        task not in state.held[task].chained if task in state.held else state.graph.state_of(task) == DONE
        for task in tasks
    )


def _created(state: Ledger, marker: markers.Created) -> None:
    if marker.groups and marker.task not in state.graph.doomed:
        if marker.task in state.pasts and marker.groups[-1].name not in state.graph.numbers:
            state.pasts[marker.task].losses = 0  # a parent may live for weeks, and it is getting somewhere
        try:
            state.reviser.create(marker.groups, marker.task)
        except GrowthError as error:
            reject(state, marker.task, str(error))


def _watching(state: Ledger, marker: markers.Watching) -> None:
    watch = state.watches.setdefault(marker.task, Watch([]))
    watch.keys += marker.keys
    watch.number = marker.number


def _blocked(state: Ledger, marker: markers.Blocked) -> None:
    state.watches.setdefault(marker.task, Watch([]))
    state.blocked[marker.task] = marker


def _parked(state: Ledger, marker: markers.Parked) -> None:
    task = marker.task
    state.let_go(task)
    past = state.pasts.setdefault(task, Past())
    past.attempts += 1
    past.dirty = True
    state.parked.add(task)
    state.graph.move(task, PUBLISHED)
    if task in state.graph.doomed or task not in state.blocked or not state.blocked[task].firm:
        state.wake(task)


def _cancelling(state: Ledger, marker: markers.Cancelling) -> None:
    if marker.name in state.graph.numbers:
        cause = Missing(marker.name, "cancelled", f"cancelled by {state.graph.name_of(marker.task)}")
        for node in state.reviser.family_of(state.graph.named(marker.name)):
            if node.open or CANCELLED in node.states:
                node.excused = node.called_off = True
            cancel(state, state.graph.tasks_of(node), cause)


def _tolerating(state: Ledger, marker: markers.Tolerating) -> None:
    names = [name for name in marker.names if name in state.graph.numbers]
    while names:
        for node in state.reviser.family_of(state.graph.named(names.pop())):
            if node.cause and not node.excused:
                node.excused = True
                causes = (n.producer for n in node.group.needs if state.graph.named(n.producer).cause)
                names += causes


_ON_TASK_MARKER: dict[type, Callable[[Ledger, Any], None]] = {
    markers.Started: _started,
    markers.Finished: finish,
    markers.Provisional: _provisional,
    markers.Output: _output,
    markers.Created: _created,
    markers.Watching: _watching,
    markers.Blocked: _blocked,
    markers.Parked: _parked,
    markers.Cancelling: _cancelling,
    markers.Tolerating: _tolerating,
}
