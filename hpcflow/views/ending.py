"""What a run prints when it ends."""

from __future__ import annotations

import os

from hpcflow.graph.context import STDOUT
from hpcflow.instance.layout import Layout
from hpcflow.state.run_state import RunState
from hpcflow.util.units import counted, format_time
from hpcflow.views.console import as_text, indented, say, show, shown_path
from hpcflow.views.wording import tasks_in_words

MOST_NAMES = 50  # of tasks whose failure the workflow allows
MOST_ROOT_LINES = 20


def show_ending(layout: Layout, state: RunState) -> int:
    """Print how a run ended, and return its exit code."""
    ended, stopping = state.ended, state.stopping
    assert ended
    if state.retry_states:
        _show_failures(layout, state)
    for warning in ended.warnings:
        say(f"warning: {warning}")
    for why in filter(None, [stopping and stopping.why, ended.why]):
        say(f"error: {why}")
    if stopping and stopping.token:
        _show_job_log(layout, stopping.token)
    took = format_time(max(0, ended.at - state.began))
    idle = f"; runners were idle for {state.idle / 3600:.2f} core-hours" if state.idle >= 36 else ""
    say(f"{ended.ending.capitalize()} after {took}: {tasks_in_words(state.graph.counts)}{idle}.")
    if ended.ending != "done":
        say(f"Finished work is kept. To go on: hpcflow resume {shown_path(layout.root)}")
    if ended.results:
        show(ended.results.rstrip("\n"))
    return int(ended.ending != "done")


def show_root_output(layout: Layout, state: RunState) -> None:
    """Print the end of the root step's stdout, which usually holds its result."""
    from hpcflow.views.failures import last_lines

    for node in state.graph.nodes[:1]:
        if node.group.relays and (
            text := last_lines(f"{layout.root}/{node.group.folder}/{STDOUT}", MOST_ROOT_LINES)
        ):
            show(text)


def _show_job_log(layout: Layout, token: str) -> None:
    """Print the end of one job's log, from the array `token`, whose failure stopped the run."""
    from hpcflow.views.failures import last_lines

    for name in sorted(os.listdir(layout.jobs)):
        path = f"{layout.jobs}/{name}"
        if name.startswith(token) and name.endswith(".out") and (text := last_lines(path)):
            say(f"{indented(text, '  | ')}\n  log: {shown_path(path)}")
            return


def _show_failures(layout: Layout, state: RunState) -> None:
    from hpcflow.views.failures import MOST_CAUSES, find_causes, names_of
    from hpcflow.views.loading import folder_of

    found = find_causes(layout, state)
    causes = [cause for cause in found if not cause.failure_allowed]
    for cause in causes[:MOST_CAUSES]:
        task, *others = cause.tasks
        attempts, folder = state.retry_states[task].attempts, folder_of(layout, state, task)
        tries = f", after {attempts} attempts" if attempts > 1 else ""
        lines = [
            f"error: {state.graph.name_of(task)} failed{tries}: {cause.ending}",
            indented(cause.error.removeprefix(cause.ending).strip("\n"), "  "),
            indented(cause.stderr, "  | "),
        ]
        if os.path.isdir(folder):
            lines.append(f"  folder: {shown_path(folder)}")
        if others:
            lines.append(f"  {len(others):,} more failed the same way: {names_of(state, others, 3)}")
        say(as_text("\n".join(filter(None, lines))))
    if rest := sum(len(cause.tasks) for cause in causes[MOST_CAUSES:]):
        say(f"{rest:,} more failed otherwise. See: hpcflow ls {shown_path(layout.root)} --state failed")
    if allowed := sorted(task for cause in found if cause.failure_allowed for task in cause.tasks):
        names = names_of(state, allowed, MOST_NAMES)
        say(f"{counted(len(allowed), 'task')} failed, which the workflow allows: {names}")
