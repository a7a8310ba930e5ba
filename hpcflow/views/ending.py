"""What a run prints when it ends."""

from __future__ import annotations

import contextlib
import os

from hpcflow.graph.context import STDERR
from hpcflow.graph.model import REPLICA_MASK
from hpcflow.instance.layout import Layout
from hpcflow.state.run import RunState, describe
from hpcflow.state.tasks import FAILED
from hpcflow.units import counted, format_time
from hpcflow.views.console import as_text, say, show, shown_path
from hpcflow.views.counts import tasks_in_words

MOST_CAUSES = 5
MOST_NAMES = 50


def show_ending(layout: Layout, state: RunState) -> int:
    """Print how a run ended, and return its exit code."""
    ended, stopping = state.ended, state.stopping
    assert ended
    failed = list(state.graph.tasks_in(FAILED)) if any(node.cause for node in state.graph.nodes) else []
    excused = [
        t for t in failed if state.graph.node_of(t).excused and not state.graph.node_of(t).group.hidden
    ]
    _show_failures(layout, state, [task for task in failed if not state.graph.node_of(task).excused])
    if excused:
        names = _names(state, excused, MOST_NAMES)
        say(f"{counted(len(excused), 'task')} failed, which the workflow allows: {names}")
    for why in filter(None, [stopping and stopping.why, ended.why]):
        say(f"error: {why}")
    if stopping and stopping.token:
        for name in sorted(os.listdir(layout.jobs)):
            if (
                name.startswith(stopping.token)
                and (text := tail(f"{layout.jobs}/{name}"))
                and name.endswith(".out")
            ):
                say(f"{_indented(text, '  | ')}\n  log: {shown_path(f'{layout.jobs}/{name}')}")
                break
    took = format_time(max(0, ended.at - state.began))
    idle = f"; runners were idle for {state.idle / 3600:.2f} core-hours" if state.idle >= 36 else ""
    say(f"{ended.ending.capitalize()} after {took}: {tasks_in_words(state.graph.counts)}{idle}.")
    if ended.ending != "done":
        say(f"Finished work is kept. To go on: hpcflow resume {shown_path(layout.root)}")
    if ended.results:
        show(ended.results.rstrip("\n"))
    return int(ended.ending != "done")


def tail(path: str, lines: int = 10) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4000))
        return as_text("\n".join(file.read().decode(errors="replace").splitlines()[-lines:]))
    return ""


def _show_failures(layout: Layout, state: RunState, tasks: list[int]) -> None:
    graph = state.graph
    causes: dict[tuple[str, str], list[int]] = {}
    for task in tasks:
        outcome = state.pasts[task].outcome
        assert outcome
        causes.setdefault((graph.node_of(task).group.kind, describe(outcome)), []).append(task)
    for (_, cause), (task, *others) in list(causes.items())[:MOST_CAUSES]:
        past, folder = (
            state.pasts[task],
            f"{layout.root}/{graph.node_of(task).group.task_folder(task & REPLICA_MASK)}",
        )
        tries = f", after {past.attempts} attempts" if past.attempts > 1 else ""
        lines = [f"error: {graph.name_of(task)} failed{tries}: {cause}"]
        if past.outcome and past.outcome.error.strip() not in ("", cause):
            lines.append(_indented(past.outcome.error.strip().removeprefix(cause).strip("\n"), "  "))
        if text := tail(f"{folder}/{STDERR}"):
            lines.append(_indented(text, "  | "))
        if os.path.isdir(folder):
            lines.append(f"  folder: {shown_path(folder)}")
        if others:
            lines.append(f"  {len(others):,} more failed the same way: {_names(state, others, 5)}")
        say(as_text("\n".join(lines)))
    if rest := sum(map(len, list(causes.values())[MOST_CAUSES:])):
        say(f"{rest:,} more failed otherwise. See: hpcflow ls {shown_path(layout.root)} --state failed")


def _names(state: RunState, tasks: list[int], most: int) -> str:
    return as_text(", ".join(map(state.graph.name_of, tasks[:most]))) + (", ..." if len(tasks) > most else "")


def _indented(text: str, margin: str) -> str:
    return "\n".join(margin + line for line in text.splitlines())
