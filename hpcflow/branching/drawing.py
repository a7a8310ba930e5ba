"""Branching workflows as diagrams: their classes before a run, and their tasks in one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import json

from hpcflow.branching.inspection import Inspection, MemberReport, ReferenceUse
from hpcflow.branching.members import ENTRY, INIT, REQUIRED, Member
from hpcflow.branching.references import short_repr
from hpcflow.branching.tasks import CALL, GATHER, GENERATE, CallPayload
from hpcflow.branching.workflows import Branch, WorkflowStructure, arguments_of, structure_of
from hpcflow.graph.diagram import Arrow, Box, Diagram, Figure, Spot
from hpcflow.graph.front_end import Workflow
from hpcflow.graph.model import Group
from hpcflow.instance.migration.values import branch_in_subject

MAX_FIGURES = 200  # past this, a class that has been drawn is not drawn again
MAX_CLASS_DEPTH = 30
MAX_TASK_DEPTH = 8  # deeper subworkflows are drawn as one
ANY_YIELDED = "*"
_VISIT = re.compile(r"-(\d{3,})$")

Path = tuple[str, ...]  # the parts of a task's name, with visits and yielded names folded


# In a run: its tasks


def trace(groups: Sequence[Group]) -> Diagram:
    """Draw a run's tasks. A loop's visits make one figure, as do a generator's items."""
    generators: set[Path] = set()
    members: dict[Path, list[Group]] = {}
    for group in groups:
        if not group.hidden:
            path = _folded(group, generators)
            members.setdefault(path, []).append(group)
            if group.entry == GENERATE:
                generators.add(path[:-1])
    calls = {
        path: json.decode(found[0].payload, type=CallPayload)
        for path, found in members.items()
        if found[0].entry in (CALL, GENERATE)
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
    """Whether the producer belongs to an earlier visit of a loop than its consumer."""
    for names in zip(producer.split("/"), consumer.split("/"), strict=False):
        if names[0] != names[1]:
            first, second = (_VISIT.search(name) for name in names)
            return bool(first and second and int(first[1]) < int(second[1]))
    return False


def _folded(group: Group, generators: set[Path]) -> Path:
    """A task's name, with `*` for each visit's number and each yielded name."""
    path: Path = ()
    *scopes, own = group.name.split("/")
    for name in scopes[:MAX_TASK_DEPTH]:
        path += (ANY_YIELDED if path in generators else _VISIT.sub("-*", name),)
    if scopes[MAX_TASK_DEPTH:]:
        path += ("...",)
    yielded = path in generators and own != INIT and group.entry != GATHER
    return (*path, ANY_YIELDED if yielded else _VISIT.sub("-*", own))


def _branches(firsts: dict[Path, tuple[Group, CallPayload]], generators: set[Path]) -> dict[Path, str]:
    """The branch of each member, in the workflows that have more than a plain entry.

    Only a task records its branch. A subworkflow is in that of tasks with the same visit and prerequisites.
    """
    visits: dict[Path, object] = {}
    named: dict[object, set[str]] = {}
    branches: dict[Path, str] = {}
    for path, (group, call) in firsts.items():
        names, prerequisites = group.name.split("/"), [need.producer for need in group.needs if need.control]
        for depth in range(1, len(path) + 1):
            visits.setdefault(
                path[:depth], (*names[: depth - 1], names[depth - 1].partition("-")[2], *prerequisites)
            )
        member = path[:-1] if group.entry == GENERATE else path
        if member[:-1] not in generators and (branch := call.branch or branch_in_subject(call.subject)):
            branches[member] = branch
            named.setdefault(visits[member], set()).add(branch)
    for member, visit in visits.items():
        if member not in branches and len(named.get(visit, ())) == 1 and member[:-1] not in generators:
            (branches[member],) = named[visit]
    branching = {member[:-1] for member, name in branches.items() if name != ENTRY or _loops(member)}
    return {member: name for member, name in branches.items() if member[:-1] in branching}


def _boxes(path: Path, branches: dict[Path, str]) -> tuple[Box, ...]:
    """The workflows, branches and loops around a task, the outermost first."""
    boxes = []
    for depth in range(1, len(path) + 1):
        if (member := path[:depth]) in branches:
            boxes.append(Box("loop" if _loops(member) else "branch", branches[member]))
        if member != path:
            boxes.append(Box("workflow", "all that it yields" if member[-1] == ANY_YIELDED else member[-1]))
    return tuple(boxes)


def _loops(member: Path) -> bool:
    return member[-1].endswith("-*")


# Before a run: the workflow classes


class _Element(NamedTuple):
    """A variable, member or branch in the diagram."""

    spot: Spot  # its figure, or the first in its box
    box: int | None = None
    parts: Mapping[str, _Element] = {}  # what a reference can name in it


def sketch(workflow: Workflow) -> Diagram:
    """Draw every variable, branch and subworkflow, whether or not a run would visit it."""
    from hpcflow.branching.front_end import BranchingWorkflow

    assert isinstance(workflow, BranchingWorkflow)
    drawing = _ClassDiagram(workflow.inspection)
    for name, root in workflow.roots:
        structure = structure_of(root)
        box = Box("workflow", f"{name}: {structure.name}" if name else structure.name)
        drawing.workflow(structure, (box,), arguments_of(root), (), ())
    return drawing.diagram


class _ClassDiagram:
    """Builds the diagram of workflow classes."""

    def __init__(self, inspection: Inspection) -> None:
        self.diagram = Diagram()
        self._reports = inspection.reports
        self._drawn: set[WorkflowStructure] = set()

    def workflow(
        self,
        structure: WorkflowStructure,
        boxes: tuple[Box, ...],
        arguments: Mapping[str, object],
        uses: Sequence[ReferenceUse],
        around: tuple[WorkflowStructure, ...],
    ) -> _Element:
        """Draw a class within `boxes`. `around` has the classes that contain it."""
        self._drawn.add(structure)
        reports, parts = self._reports[structure], {}
        for name, variable in structure.variables.items():
            value = arguments.get(name, variable.default)
            constant = value is not REQUIRED and all(use.argument != name for use in uses)
            parts[name] = self._figure(boxes, name, Figure("variable", [f"= {short_repr(value)}"] * constant))
        branches = {}
        for branch in _in_order_of_flow(structure):
            boxed = branch.loop or len(structure.branches) > 1
            inner = (*boxes, Box("loop" if branch.loop else "branch", branch.name)) if boxed else boxes
            for member in branch.members:
                parts[member.name] = self._member(member, reports[member.name], inner, (*around, structure))
            branches[branch.name] = _Element(parts[branch.members[0].name].spot, len(inner) - 1)
        for member in structure.members.values():
            self._join_data(reports[member.name], parts[member.name], parts)
            for label, target in _exits(member):
                source = parts[member.name]
                if target == member.branch:  # an arrow cannot end at the box that it starts in
                    end = self._figure(
                        source.spot.boxes[: len(boxes) + 1], f"({target} again)", Figure("end")
                    )
                else:
                    end = branches[target] if target else self._figure(boxes, "(end)", Figure("end"))
                self._arrow(source, end, True, label)
        return _Element(branches[ENTRY].spot, len(boxes) - 1, parts)

    def _member(
        self,
        member: Member[Any],
        report: MemberReport,
        boxes: tuple[Box, ...],
        around: tuple[WorkflowStructure, ...],
    ) -> _Element:
        if nested := report.nested:
            repeated = nested in around or (nested in self._drawn and len(self.diagram.figures) > MAX_FIGURES)
            if repeated or nested not in self._reports or len(around) >= MAX_CLASS_DEPTH:
                return self._figure(boxes, member.name, Figure("task", [f"the workflow {nested.name}"]))
            box = Box("workflow", f"{member.name}: {nested.name}")
            return self.workflow(nested, (*boxes, box), report.arguments, report.uses, around)
        call = [f"{report.node.label}({', '.join(report.arguments)})"] if report.node else []
        if member.kind != "generator":
            return self._figure(boxes, member.name, Figure("condition" if member.choice else "task", call))
        boxes = (*boxes, Box("workflow", f"{member.name}: a generator"))
        parts = {INIT: self._figure(boxes, INIT, Figure("task", call))}
        yielded = self._figure(boxes, "*", Figure("task", ["all that it yields"]))
        self._arrow(parts[INIT], yielded, True, "")
        for name, patterns in member.results.items():
            parts[name] = self._figure(boxes, name, Figure("task", [f"gathers {' '.join(patterns)}"]))
            self._arrow(yielded, parts[name], False, "")
        return _Element(parts[INIT].spot, len(boxes) - 1, parts)

    def _join_data(self, report: MemberReport, consumer: _Element, parts: Mapping[str, _Element]) -> None:
        """Draw an arrow for each reference in a member's arguments."""
        for use in report.uses:
            if source := parts.get(use.name):
                for kind, name in use.reference._accesses_:
                    if kind != "attribute" or name not in source.parts:
                        break
                    source = source.parts[name]
                target = consumer.parts.get(use.argument if report.nested else INIT, consumer)
                label = (
                    "at first" if use.came_from == "default" else use.came_from and f"after {use.came_from}"
                )
                self._arrow(source, target, False, label)

    def _figure(self, boxes: tuple[Box, ...], label: str, figure: Figure) -> _Element:
        self.diagram.figures[spot := Spot(boxes, label)] = figure
        return _Element(spot)

    def _arrow(self, source: _Element, target: _Element, control: bool, label: str) -> None:
        self.diagram.arrows[Arrow(source.spot, target.spot, control, label, source.box, target.box)] = None


def _exits(member: Member[Any]) -> list[tuple[str, str | None]]:
    """Each way on from a member: its label, and the next branch or None."""
    if member.choice:
        by_truth = member.choice.by_truth
        return [
            (short_repr(key).lower() if by_truth else short_repr(key), to)
            for key, to in member.choice.routes.items()
        ]
    return [("jump", member.jump)] if member.jump else []


def _in_order_of_flow(structure: WorkflowStructure) -> list[Branch]:
    names = [ENTRY]
    for name in names:
        for member in structure.branches[name].exits:
            names += dict.fromkeys(to for _, to in _exits(member) if to and to not in names)
    return [structure.branches[name] for name in dict.fromkeys([*names, *structure.branches])]
