"""The execution summary."""

from __future__ import annotations

from collections.abc import Sequence

from hpcflow.graph.front_end import Progress
from hpcflow.graph.model import TaskState
from hpcflow.steps.calls import STEP_ENTRY

_RULE = "-" * 60
_MOST_NAMES = 50


def name_list(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def summary(progress: Progress, succeeded: bool) -> str:
    states = {
        group.name: progress.states_of(group.name)[0]
        for group in progress.specs()
        if group.entry == STEP_ENTRY
    }
    failed = [name for name, state in states.items() if state == TaskState.FAILED]
    executed = list(states.values()).count(TaskState.DONE)
    lines = [
        _RULE,
        "Execution summary:",
        f"Steps instantiated: {len(states)}",
        f"Steps incomplete: {len(states) - executed - len(failed)}",
        f"Steps executed: {executed}",
        f"Steps failed: {len(failed)}",
    ]
    if failed:
        lines.append(f"{'Failed, as allowed' if succeeded else 'Failed'}: {name_list(failed)}")
    return "\n".join([*lines, _RULE])
