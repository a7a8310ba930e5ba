"""`plan`: a workflow's tasks before it runs."""

from __future__ import annotations

import msgspec

from hpcflow.graph.front_end import Workflow
from hpcflow.util.units import counted
from hpcflow.views.console import as_text, first_few, show, warn

MOST_PRODUCERS = 4


def show_plan(workflow: Workflow, as_json: bool) -> None:
    warn(*workflow.warnings)
    if as_json:
        show(msgspec.json.format(msgspec.json.encode(workflow.plan())).decode())
        return
    outline = workflow.outline()
    groups = [group for group in outline if not group.hidden]
    names = {group.name for group in groups}
    width = min(40, max(map(len, names), default=0))
    lines = []
    for group in groups:
        producers = dict.fromkeys(need.producer for need in group.needs if need.producer in names)
        after = first_few(producers, MOST_PRODUCERS)
        lines.append(
            f"{group.name:<{width}}  {f'x {group.count:,}':<12}{after and 'after ' + after}".rstrip()
        )
    if any(group.grows for group in outline):
        lines.append("More tasks are created as it runs. It starts with:")
    show(as_text("\n".join([*lines, counted(sum(group.count for group in groups), "task")])))
