"""Failed tasks, grouped by cause."""

from __future__ import annotations

import os
import re

from hpcflow.graph.context import STDERR
from hpcflow.graph.outcomes import describe
from hpcflow.graph.values import END
from hpcflow.instance.layout import Layout
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import FAILED
from hpcflow.util.files import tail
from hpcflow.views.console import as_text, first_few, one_line
from hpcflow.views.loading import folder_of

MOST_CAUSES = 5  # on a terminal
MOST_LOGS = 5000  # reading each takes a few operations on a filesystem that the whole site shares
TAIL_BYTES = 4000
_ERROR_WORDS = (
    r"(?i)error|fail|fatal|exception|cannot|can't|unable|not found|no such|denied|killed|fault|abort"
)
# What Open MPI adds when a rank fails, which would push the program's own message out of sight.
_LAUNCHER_BANNER = r"(?ms)^-{70,}\n(?:Primary job|MPI_ABORT was|(?:mpi|prte)\w+ detected).*?^-{70,}\n?"
_NUMBER = r"0x[0-9a-fA-F]+|\b(?=[a-f]*\d)[0-9a-f]{8,}\b|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"


class FailureCause:
    """Tasks that failed in the same way. The texts are those of the first task."""

    def __init__(self, ending: str, error: str, stderr: str, failure_allowed: bool) -> None:
        self.ending = ending  # like "exit code 3"
        self.error = error  # what there is to add, such as a traceback
        self.stderr = stderr
        self.failure_allowed = failure_allowed
        self.tasks: list[int] = []

    @property
    def line(self) -> str:
        """The cause in one line."""
        message = "" if self.error else message_in(self.stderr)
        return one_line(f"{self.ending}: {message}" if message else self.ending)


def find_causes(layout: Layout, state: RunState) -> list[FailureCause]:
    """Group the failed tasks by cause, the commonest first.

    Parents that failed because a child did come later, and failures that the workflow allows come last.
    """
    graph = state.graph
    causes: dict[object, FailureCause] = {}
    logs = 0
    failed = failed_tasks(state)
    for task in failed:
        node, outcome = graph.node_of(task), state.retry_states[task].outcome
        assert outcome
        ending, error, folder = describe(outcome), outcome.error.strip(), folder_of(layout, state, task)
        stderr = None
        if error:
            messages = [ending]
        elif (logs := logs + 1) <= MOST_LOGS:
            messages = _error_lines(stderr := last_lines(f"{folder}/{STDERR}"))
        else:
            messages, stderr = [], ""
            ending += f" (only the first {MOST_LOGS:,} logs were read)"
        normalised = _normalised("\n".join(messages), graph.name_of(task), folder) if messages else ""
        key = (
            node.failure_allowed,
            "" if error else ending,
            normalised or node.group.kind or node.group.name,
        )
        if key not in causes:
            stderr = last_lines(f"{folder}/{STDERR}") if stderr is None else stderr
            causes[key] = FailureCause(ending, error, stderr, node.failure_allowed)
        causes[key].tasks.append(task)
    parents = {graph.node_of(task).parent for task in failed}

    def rank(cause: FailureCause) -> tuple[int, ...]:
        end = graph.node_of(cause.tasks[0]).values.get(END)
        return (
            cause.failure_allowed,
            parents.issuperset(cause.tasks),
            -len(cause.tasks),
            end.order if end else 0,
        )

    return sorted(causes.values(), key=rank)


def failed_tasks(state: RunState) -> list[int]:
    graph = state.graph
    return sorted(
        task
        for task in state.retry_states
        if task in graph.tasks_of(node := graph.node_of(task))
        and graph.state_of(task) == FAILED
        and node.listed
    )


def reason_of(layout: Layout, state: RunState, task: int) -> str:
    """Why a task's last attempt did not succeed, in one line, with the error from its stderr."""
    retry = state.retry_states.get(task)
    if not (retry and retry.outcome):
        return ""
    stderr = "" if retry.outcome.error else last_lines(f"{folder_of(layout, state, task)}/{STDERR}")
    return FailureCause(describe(retry.outcome), retry.outcome.error, stderr, False).line


def last_lines(path: str, lines: int = 10) -> str:
    """The end of a log, ready to be shown, or "" if it cannot be read."""
    text = tail(path, TAIL_BYTES)
    text = re.sub(_LAUNCHER_BANNER, "", text).strip("\n") or text
    return as_text("\n".join(text.rstrip().splitlines()[-lines:]))


def message_in(stderr: str) -> str:
    """The line of stderr that is likeliest to give the cause."""
    lines = _error_lines(stderr)
    errors = [line for line in lines if re.search(_ERROR_WORDS, line)]
    return next(
        (line for line in [*errors[::-1], *lines[::-1]] if not _is_generic(line)), "".join(lines[-1:])
    )


def _error_lines(stderr: str) -> list[str]:
    """The last real message in stderr, and earlier lines that sound like errors. Progress is left out."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    last = len(lines) - (2 if lines and _is_generic(lines[-1]) else 1)
    return [line for at, line in enumerate(lines) if at >= last or re.search(_ERROR_WORDS, line)]


def _is_generic(line: str) -> bool:
    """Whether a line is like "Aborted" or "job failed", which follow the real message."""
    return bool(re.fullmatch(r"(?i)[\w ]{0,12}(failed|aborted|aborting|exiting|giving up|stop)\W*\d*", line))


def _normalised(text: str, name: str, folder: str) -> str:
    """Replace numbers and the task's name and folder with #, so that tasks' messages can be compared."""
    text = text.replace(folder, "#").replace(name, "#").replace(os.path.basename(folder) or "#", "#")
    own = re.split(r"[./]", name)[-1]
    if own and own in text:
        text = "".join("#" if word == own else word for word in re.split(r"([^\w-]+)", text))
    return "\n".join(dict.fromkeys(re.sub(r"[ \t]+", " ", re.sub(_NUMBER, "#", text)).splitlines()))


def names_of(state: RunState, tasks: list[int], most: int) -> str:
    return one_line(first_few(map(state.graph.name_of, tasks), most))
