"""What listings say of a task."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from msgspec import Raw, Struct

from hpcflow.graph.context import STDOUT
from hpcflow.graph.model import REPLICA_MASK
from hpcflow.graph.outcomes import describe
from hpcflow.instance.markers import Finished
from hpcflow.state.task_graph import CANCELLED, DONE, FAILED, RUNNING, SKIPPED, GraphNode
from hpcflow.views.counts import LABELS
from hpcflow.views.failures import MOST_LOGS, reason_of, tail
from hpcflow.views.history import History
from hpcflow.views.reading import Run, folder_of, output_of


class Listed(Struct, gc=False):
    """A line of `ls --json`."""

    name: str
    state: str
    attempts: int
    exit_code: int | None
    reason: str | None
    job: str | None
    host: str | None
    output: Raw | dict[str, Raw]


class Facts(Struct, gc=False):
    """Of a task and its last attempt."""

    task: int
    node: GraphNode
    listed: Listed
    started: float | None
    finished: Finished | None

    @property
    def seconds(self) -> float | None:
        if self.finished:
            return self.finished.seconds
        return max(0, time.time() - self.started) if self.started and self.listed.state == "running" else None


def facts_of(
    run: Run, history: History, tasks: Iterable[int], with_logs: bool = False, large: bool = True
) -> Iterator[Facts]:
    """`with_logs` adds to a failure's reason what the task wrote to stderr."""
    graph, retry_states, logs = run.graph, run.state.retry_states, MOST_LOGS if with_logs else 0
    node = output = None
    for task in tasks:
        if node is None or not 0 <= task - node.first < len(node.states):
            node = graph.node_of(task)
            output = output_of(run.layout, node, large)
        assert output is not None
        now, past = node.states[task & REPLICA_MASK], retry_states.get(task)
        attempts = history.attempts.get(task)
        last = attempts[-1] if attempts else None
        finished = last.finished if last else None
        hello = history.hellos.get(last.runner) if last else None
        reason = describe(past.outcome) if past and past.outcome and now != DONE else None
        if now == FAILED and (logs := logs - 1) >= 0:
            reason = reason_of(run.layout, run.state, task)
        elif now in (SKIPPED, CANCELLED) and not reason:
            reason = why_not_run(run, task)
        listed = Listed(
            node.group.task_name(task & REPLICA_MASK),
            LABELS[now],
            (past.attempts if past else 0) + (now in (RUNNING, DONE)),
            finished.outcome.exit_code if finished else None,
            reason,
            hello.job if hello else None,
            hello.host if hello else None,
            output,
        )
        yield Facts(task, node, listed, last.at if last else None, finished)


def last_printed(run: Run, facts: Facts) -> str:
    """A command's output, which is the last line of its stdout."""
    if facts.node.group.spawns and facts.listed.state == "done":
        return tail(f"{folder_of(run.layout, run.state, facts.task)}/{STDOUT}", 1)
    return ""


def why_not_run(run: Run, task: int) -> str | None:
    """Of a task that was cancelled or skipped."""
    graph, replica = run.graph, task & REPLICA_MASK
    node = graph.node_of(task)
    culprits = [
        graph.named(need.producer).first + replica
        for need in node.group.needs
        if need.each and not need.tolerant
    ]
    # A group keeps one cause for all its replicas, which may be that of another.
    if node.cause and not culprits:
        origin = graph.find(node.cause.task)
        if origin == task or (origin is None and node.cause.state == "cancelled"):
            return node.cause.why
        culprits += [origin] if origin is not None and graph.node_of(origin) is not node else []
    for culprit in culprits:
        if (state := graph.state_of(culprit)) > DONE:
            return f"{graph.name_of(culprit)} {'failed' if state == FAILED else 'was ' + LABELS[state]}"
    return "the run was stopped" if run.state.stopping and graph.state_of(task) == CANCELLED else None


def clock_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
