"""The execution summary."""

from __future__ import annotations

from hpcflow.graph.front_end import RunProgress
from hpcflow.graph.model import TaskState
from hpcflow.steps.calls import STEP_ENTRY

_RULE = "-" * 60


def summary(progress: RunProgress) -> str:
    states = b"".join(
        [progress.states_of(group.name) for group in progress.specs() if group.entry == STEP_ENTRY]
    )
    executed, failed = states.count(TaskState.DONE), states.count(TaskState.FAILED)
    lines = [
        "Execution summary:",
        f"Steps instantiated: {len(states)}",
        f"Steps incomplete: {len(states) - executed - failed}",
        f"Steps executed: {executed}",
        f"Steps failed: {failed}",
    ]
    return "\n".join([_RULE, *lines, _RULE])
