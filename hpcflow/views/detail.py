"""`view`: all that is known of one task."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Sequence

from hpcflow.graph.context import STDERR, STDOUT
from hpcflow.graph.model import NULL, REPLICA_MASK
from hpcflow.graph.resources import Resources, Software
from hpcflow.graph.values import END, Value
from hpcflow.state.task_graph import NO_PARENT
from hpcflow.util.units import counted, format_size, format_time
from hpcflow.views.console import as_text, indented, one_line, show, shown_path
from hpcflow.views.counts import LABELS, duration, tasks_in_words
from hpcflow.views.facts import clock_time, facts_of
from hpcflow.views.failures import tail
from hpcflow.views.folding import count_states
from hpcflow.views.history import Attempt, History
from hpcflow.views.reading import BRANCH, RETURN, Run, decision_of, folder_of, json_of, json_text
from hpcflow.views.screen import Screen
from hpcflow.views.table import draw_table
from hpcflow.views.waiting import why_waiting

MOST_PRODUCERS = 20
MARGIN = 11


def show_task(run: Run, task: int) -> None:
    screen, history = Screen(sys.stdout), History(run, only=task)
    (facts,) = facts_of(run, history, [task])
    listed, past = facts.listed, run.state.retry_states.get(task)
    why = why_waiting(run.state, task, lambda node: node.group.name) or listed.reason
    title = f"{screen.paint(one_line(listed.name), 'bold')}: {screen.paint(listed.state, listed.state)}"
    lines = [title + (f", {one_line(why)}" if why else "")]
    for label, text in _fields(run, task):
        if text:
            lines.append(
                screen.paint(f"  {label:<{MARGIN - 2}}", "dim")
                + indented(as_text(text), " " * MARGIN)[MARGIN:]
            )
    if attempts := history.attempts.get(task):
        lines += ["", *_attempts(screen, history, attempts)]
    if (unrecorded := listed.attempts - len(attempts or ())) > 0:
        lines.append(f"{counted(unrecorded, 'attempt')} lost with a job left no record.")
    folder, troubled = folder_of(run.layout, run.state, task), listed.state != "done"
    for label, text in (
        ("The end of its stdout", tail(f"{folder}/{STDOUT}", 5) if listed.attempts else ""),
        ("The end of its stderr", tail(f"{folder}/{STDERR}", 20) if listed.attempts and troubled else ""),
        ("Error", past.outcome.error.strip() if past and past.outcome and troubled else ""),
    ):
        if text:
            lines += ["", screen.paint(f"{label}:", "bold"), indented(as_text(text), "  ")]
    show("\n".join(lines))


def _fields(run: Run, task: int) -> Iterator[tuple[str, str]]:
    graph, node = run.graph, run.graph.node_of(task)
    parameters, branch = dict(run.describe(task)), decision_of(node)
    yield "run", parameters.pop("run", "")
    yield "inputs", "\n".join(f"{name} = {text}" for name, text in parameters.items())
    outputs = {
        name: json_text(held) if (held := json_of(run.layout, value)) != NULL else _unlisted(value)
        for name, value in node.values.items()
        if isinstance(value, Value)
        and name != END
        and not (branch and name == BRANCH)
        and not (node.group.spawns and value.json == NULL)
    }
    yield "output", outputs.get(RETURN) or "\n".join(f"{name} = {text}" for name, text in outputs.items())
    yield "branch", branch
    yield "needs", _producers(run, task)
    if node.parent != NO_PARENT and graph.node_of(node.parent).listed:
        yield "parent", graph.name_of(node.parent)
    yield "asks for", resources_in_words(run.state.resources_of(task))
    yield "defined", node.group.origin
    for label, folder in (
        ("folder", folder_of(run.layout, run.state, task)),
        ("earlier", f"{run.layout.attempts}/{node.group.task_folder(task & REPLICA_MASK)}"),
    ):
        yield label, shown_path(folder) if os.path.isdir(folder) else ""


def _unlisted(value: Value) -> str:
    if value.needs:
        return f"from {', '.join(map('.'.join, value.needs[:3]))}" + (", ..." if value.needs[3:] else "")
    return "(None, or nothing that JSON can hold)"


def _producers(run: Run, task: int) -> str:
    needs = list({need.producer: need for need in reversed(run.graph.node_of(task).group.needs)}.values())[
        ::-1
    ]
    lines = []
    for need in needs[:MOST_PRODUCERS]:
        producer = run.graph.named(need.producer)
        replica = task & REPLICA_MASK if need.each else 0
        if need.each or producer.group.replicas is None:
            name, how = producer.group.task_name(replica), LABELS[producer.states[replica]]
        else:
            name, how = need.producer, tasks_in_words(count_states(bytes(producer.states)))
        lines.append(f"{name} ({how}{'; control only' if need.control else ''})")
    if needs[MOST_PRODUCERS:]:
        lines.append(f"... and {len(needs) - MOST_PRODUCERS:,} more")
    return "\n".join(lines)


def resources_in_words(resources: Resources) -> str:
    cores, software = counted(resources.cpus, "core"), resources.software or Software()
    parts = [
        f"{resources.ranks:,} ranks of {cores}" if resources.ranks > 1 else cores,
        resources.nodes and counted(resources.nodes, "node"),
        resources.gpus and counted(resources.gpus, "GPU"),
        resources.memory_bytes and format_size(resources.memory_bytes),
        resources.seconds and format_time(resources.seconds),
        resources.profile and f"profile {resources.profile}",
        resources.image and f"image {resources.image}",
        f"modules {' '.join(software.modules)}" if software.modules else "",
        (software.venv or software.conda) and f"environment {software.venv or software.conda}",
        resources.local and "beside the head",
    ]
    return ", ".join(part for part in parts if part)


def _attempts(screen: Screen, history: History, attempts: Sequence[Attempt]) -> list[str]:
    rows = []
    for number, attempt in enumerate(attempts, 1):
        hello, finished = history.hellos.get(attempt.runner), attempt.finished
        running = max(0, time.time() - attempt.at) if attempt.ending == "running" else None
        seconds = finished.seconds if finished else running
        rows.append(
            {
                "#": str(number),
                "job": hello.job if hello else "",
                "host": hello.host if hello else "",
                "started": clock_time(attempt.at),
                "time": "" if seconds is None else duration(seconds),
                "memory": format_size(finished.memory) if finished and finished.memory else "-",
                "end": attempt.ending,
            }
        )
    columns = {title: [one_line(row[title]) for row in rows] for title in rows[0]}
    return draw_table(screen, columns, right=("time", "memory"))
