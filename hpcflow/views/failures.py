"""Failed tasks, grouped by cause."""

from __future__ import annotations

import contextlib
import os
import re

from hpcflow.graph.context import STDERR
from hpcflow.graph.outcomes import describe
from hpcflow.graph.values import END
from hpcflow.instance.layout import Layout
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import FAILED
from hpcflow.views.console import as_text, one_line
from hpcflow.views.reading import folder_of

MOST_CAUSES = 5  # on a terminal
MOST_LOGS = 5000  # each is a few operations on a filesystem that the whole site shares
_ALARM = r"(?i)error|fail|fatal|exception|cannot|can't|unable|not found|no such|denied|killed|fault|abort"
# What Open MPI adds when a rank fails, which would push the program's own words out of sight.
_LAUNCHER_BANNER = r"(?ms)^-{70,}\n(?:Primary job|MPI_ABORT was|(?:mpi|prte)\w+ detected).*?^-{70,}\n?"
_NUMBER = r"0x[0-9a-fA-F]+|\b(?=[a-f]*\d)[0-9a-f]{8,}\b|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"


class Cause:
    """Tasks that failed in one way. The words are those of the first."""

    def __init__(self, ending: str, error: str, stderr: str, failure_allowed: bool) -> None:
        self.ending = ending  # in one line
        self.error = error  # what there is to add, such as a traceback
        self.stderr = stderr
        self.failure_allowed = failure_allowed  # the workflow allows it
        self.tasks: list[int] = []

    @property
    def line(self) -> str:
        message = "" if self.error else message_in(self.stderr)
        return one_line(f"{self.ending}: {message}" if message else self.ending)


def find_causes(layout: Layout, state: RunState) -> list[Cause]:
    """The commonest first. Last come parents, which fail for their children, and what the workflow allows."""
    graph = state.graph
    causes: dict[object, Cause] = {}
    logs = 0
    failed = failed_tasks(state)
    for task in failed:
        node, outcome = graph.node_of(task), state.retry_states[task].outcome
        assert outcome
        ending, error, folder = describe(outcome), outcome.error.strip(), folder_of(layout, state, task)
        stderr = None
        if error:
            said = [ending]
        elif (logs := logs + 1) <= MOST_LOGS:
            said = _telling(stderr := tail(f"{folder}/{STDERR}"))
        else:
            said, stderr = [], ""
            ending += f" (only the first {MOST_LOGS:,} logs were read)"
        words = _general("\n".join(said), graph.name_of(task), folder) if said else ""
        key = (node.failure_allowed, "" if error else ending, words or node.group.kind or node.group.name)
        if key not in causes:
            stderr = tail(f"{folder}/{STDERR}") if stderr is None else stderr
            causes[key] = Cause(ending, error, stderr, node.failure_allowed)
        causes[key].tasks.append(task)
    parents = {graph.node_of(task).parent for task in failed}

    def rank(cause: Cause) -> tuple[int, ...]:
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
    """Why a task's last attempt did not succeed, in one line, with what it said itself."""
    past = state.retry_states.get(task)
    if not (past and past.outcome):
        return ""
    stderr = "" if past.outcome.error else tail(f"{folder_of(layout, state, task)}/{STDERR}")
    return Cause(describe(past.outcome), past.outcome.error, stderr, False).line


def tail(path: str, lines: int = 10) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4000))
        text = file.read().decode(errors="replace")
        text = re.sub(_LAUNCHER_BANNER, "", text).strip("\n") or text
        return as_text("\n".join(text.rstrip().splitlines()[-lines:]))
    return ""


def message_in(stderr: str) -> str:
    """The line that is likeliest to give the cause."""
    lines = _telling(stderr)
    alarming = [line for line in lines if re.search(_ALARM, line)]
    return next((line for line in [*alarming[::-1], *lines[::-1]] if not _is_curt(line)), "".join(lines[-1:]))


def _telling(stderr: str) -> list[str]:
    """The last words and those that sound like an error, without the progress before them."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    last = len(lines) - (2 if lines and _is_curt(lines[-1]) else 1)
    return [line for at, line in enumerate(lines) if at >= last or re.search(_ALARM, line)]


def _is_curt(line: str) -> bool:
    """Like "Aborted" or "job failed", which follow the real message."""
    return bool(re.fullmatch(r"(?i)[\w ]{0,12}(failed|aborted|aborting|exiting|giving up|stop)\W*\d*", line))


def _general(text: str, name: str, folder: str) -> str:
    """Without what differs from task to task."""
    text = text.replace(folder, "#").replace(name, "#").replace(os.path.basename(folder) or "#", "#")
    own = re.split(r"[./]", name)[-1]
    if own and own in text:
        text = "".join("#" if word == own else word for word in re.split(r"([^\w-]+)", text))
    return "\n".join(dict.fromkeys(re.sub(r"[ \t]+", " ", re.sub(_NUMBER, "#", text)).splitlines()))


def names_of(state: RunState, tasks: list[int], most: int) -> str:
    more = ", ..." if len(tasks) > most else ""
    return one_line(", ".join(map(state.graph.name_of, tasks[:most]))) + more
