"""Branching workflows as diagrams: their classes before a run, and their tasks in one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec import json

from hpcflow.branching import payloads
from hpcflow.branching.members import ENTRY, INIT
from hpcflow.graph.diagram import Box, Diagram, Spot
from hpcflow.graph.front_end import Workflow
from hpcflow.graph.model import Group

MAX_DEPTH = 8  # deeper subworkflows are drawn as one
YIELDED = "*"
_VISIT = re.compile(r"-(\d{3,})$")
_branch_in_subject = re.compile(r"workflow \w+, branch (.*?), (?:task|generator) ", re.DOTALL).match

Path = tuple[str, ...]


def sketch(workflow: Workflow) -> Diagram:
    from hpcflow.branching.front_end import BranchingWorkflow
    from hpcflow.branching.sketching import sketch_classes

    assert isinstance(workflow, BranchingWorkflow)
    return sketch_classes(workflow.roots, workflow.survey)


def trace(groups: Sequence[Group]) -> Diagram:
    """A loop's visits make one figure, and so does all that a generator yields under one name."""
    generators: set[Path] = set()
    members: dict[Path, list[Group]] = {}
    for group in groups:
        if not group.hidden:
            path = _folded(group, generators)
            members.setdefault(path, []).append(group)
            if group.entry == payloads.GENERATE:
                generators.add(path[:-1])
    calls = {
        path: json.decode(found[0].payload, type=payloads.Call)
        for path, found in members.items()
        if found[0].entry in (payloads.CALL, payloads.GENERATE)
    }
    branches = _branches({path: (members[path][0], call) for path, call in calls.items()}, generators)
    diagram = Diagram()
    for path, found in members.items():
        figure = diagram.add(Spot(_boxes(path, branches), path[-1]), found[0])
        figure.groups += found[1:]
        figure.lines = list(dict.fromkeys(group.kind for group in found if group.kind))[:3]
        figure.kind = "condition" if path in calls and calls[path].choice else "task"
    diagram.join(groups, _is_earlier_visit)
    return diagram


def _is_earlier_visit(producer: str, consumer: str) -> bool:
    for names in zip(producer.split("/"), consumer.split("/"), strict=False):
        if names[0] != names[1]:
            first, second = (_VISIT.search(name) for name in names)
            return bool(first and second and int(first[1]) < int(second[1]))
    return False


def _folded(group: Group, generators: set[Path]) -> Path:
    path: Path = ()
    *scopes, own = group.name.split("/")
    for name in scopes[:MAX_DEPTH]:
        path += (YIELDED if path in generators else _VISIT.sub("-*", name),)
    if scopes[MAX_DEPTH:]:
        path += ("...",)
    yielded = path in generators and own != INIT and group.entry != payloads.GATHER
    return (*path, YIELDED if yielded else _VISIT.sub("-*", own))


def _branches(firsts: dict[Path, tuple[Group, payloads.Call]], generators: set[Path]) -> dict[Path, str]:
    """The branch of each member, in the workflows that have more than a plain entry.

    Only a task names its branch. A subworkflow is in that of the tasks that share its visit and its gate.
    """
    visits: dict[Path, object] = {}
    named: dict[object, set[str]] = {}
    branches: dict[Path, str] = {}
    for path, (group, call) in firsts.items():
        names, gate = group.name.split("/"), [need.producer for need in group.needs if need.control]
        for depth in range(1, len(path) + 1):
            visits.setdefault(path[:depth], (*names[: depth - 1], names[depth - 1].partition("-")[2], *gate))
        member = path[:-1] if group.entry == payloads.GENERATE else path
        if member[:-1] not in generators and (subject := _branch_in_subject(call.subject)):
            branches[member] = subject[1]
            named.setdefault(visits[member], set()).add(subject[1])
    for member, visit in visits.items():
        if member not in branches and len(named.get(visit, ())) == 1 and member[:-1] not in generators:
            (branches[member],) = named[visit]
    branching = {member[:-1] for member, name in branches.items() if name != ENTRY or _loops(member)}
    return {member: name for member, name in branches.items() if member[:-1] in branching}


def _boxes(path: Path, branches: dict[Path, str]) -> tuple[Box, ...]:
    boxes = []
    for depth in range(1, len(path) + 1):
        if (member := path[:depth]) in branches:
            boxes.append(Box("loop" if _loops(member) else "branch", branches[member]))
        if member != path:
            boxes.append(Box("workflow", "all that it yields" if member[-1] == YIELDED else member[-1]))
    return tuple(boxes)


def _loops(member: Path) -> bool:
    return member[-1].endswith("-*")
