"""What can be learnt of a workflow without running it, by calling each method once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from hpcflow.branching.arguments import pack_argument
from hpcflow.branching.members import REQUIRED, Member, Node
from hpcflow.branching.mistakes import FatalMistake, Mistake, with_subject
from hpcflow.branching.references import Reference, phi_argument, short_repr
from hpcflow.branching.roots import NamedItem
from hpcflow.branching.tasks import check_role, known_function
from hpcflow.branching.workflows import (
    Branch,
    WorkflowStructure,
    arguments_of,
    node_of,
    structure_of,
    subworkflow_of,
)
from hpcflow.util.errors import InputError, Problem, did_you_mean

_MAX_CLASSES = 2000  # a function that makes classes could go on for ever
_TAKES_ANY_KEYWORD = 0x08  # inspect.CO_VARKEYWORDS, which is slow to import


class ReferenceUse(NamedTuple):
    """A reference in a member's arguments."""

    argument: str
    name: str  # a member or variable of the same workflow
    reference: Reference
    came_from: str = ""  # in a Phi: the branch after which it applies, or "default"


class MemberReport(NamedTuple):
    """What a member's method returns. It is empty if the method fails."""

    node: Node[Any] | None = None
    nested: WorkflowStructure | None = None
    arguments: dict[str, Any] = {}  # noqa: RUF012
    uses: tuple[ReferenceUse, ...] = ()


class Inspection:
    """A report on each member of every workflow class that the roots lead to, and their mistakes."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.reports: dict[WorkflowStructure, dict[str, MemberReport]] = {}  # by workflow and member
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []  # mistakes that fail a task only if its branch is visited
        self._reported: set[tuple[Problem, ...]] = set()
        self._instances = list(roots)
        for instance in self._instances:
            structure = structure_of(instance)
            if structure not in self.reports and len(self.reports) < _MAX_CLASSES:
                members = structure.members.items()
                self.reports[structure] = {name: self._inspect(instance, member) for name, member in members}

    def _inspect(self, instance: object, member: Member[Any]) -> MemberReport:
        report, subject = MemberReport(), structure_of(instance).subject(member)
        if member.tags and not member.resources:
            cause = f"{subject}: its tags ({', '.join(member.tags)}) do not decide where it runs."
            fix = "Say what it needs, like resources=tb.Resources(gpus=1) or tb.Resources(profile=...)."
            self.warnings.append(Problem(cause, fix, member.origin))
        try:
            if member.kind == "subworkflow":
                self._instances.append(nested := subworkflow_of(instance, member))
                report = MemberReport(nested=structure_of(nested), arguments=arguments_of(nested))
            else:
                node = node_of(instance, member)
                report = MemberReport(node, arguments=node.arguments)
            uses = (use for key, given in report.arguments.items() for use in _uses(key, given))
            report = report._replace(uses=tuple(uses))
            if report.node and (function := known_function(report.node.target)):
                check_role(function, report.node.label, member.kind == "generator")
                _check_keywords(function, report.node)
        except InputError as error:
            if not isinstance(error, FatalMistake):
                self.warnings += with_subject(error, subject, member.origin)
            elif error.problems not in self._reported:  # a broken tasks.py is met by every task
                self._reported.add(error.problems)
                self.errors += with_subject(error, subject, member.origin)
        return report


def _uses(argument: str, given: object, came_from: str = "") -> Iterator[ReferenceUse]:
    """The references in an argument, with those in every argument of a Phi."""
    for reference in pack_argument("", given, f"the argument {argument!r}").references:
        start = reference._start_
        if isinstance(start, str):
            yield ReferenceUse(argument, start, reference, came_from)
        else:
            for branch, given_to_phi in start.items():
                yield from _uses(argument, phi_argument(given_to_phi), branch)
        yield from _uses(argument, reference._accesses_, came_from)


def _check_keywords(function: Any, node: Node[Any]) -> None:
    """Compare a node's arguments with the parameters of a plain function."""
    if type(function) is not FunctionType or function.__code__.co_flags & _TAKES_ANY_KEYWORD:
        return
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    optional = {*names[code.co_argcount - len(function.__defaults__ or ()) : code.co_argcount]}
    optional.update(function.__kwdefaults__ or ())
    for key in node.arguments:
        if key not in names:
            known = f"It takes: {', '.join(names) or 'nothing'}."
            raise Mistake(f"{node.label} has no parameter {key!r}.", did_you_mean(key, names, known))
    for name in names:
        if name not in optional and name not in node.arguments:
            raise Mistake(f"{node.label} needs the argument {name!r}.", f"Add {name}=... to tb.node.")


def plan_of(roots: Sequence[NamedItem], inspection: Inspection) -> dict[str, object]:
    """The workflow classes, as `plan --json` prints them."""
    labels: dict[WorkflowStructure, str] = {}
    counts: dict[str, int] = {}
    for structure in inspection.reports:
        counts[structure.name] = count = counts.get(structure.name, 0) + 1
        labels[structure] = structure.name if count == 1 else f"{structure.name}#{count}"
    return {
        "roots": [
            {
                "subdirectory": name,
                "workflow": labels.get(structure_of(root)),
                "arguments": _texts(arguments_of(root)),
            }
            for name, root in roots
        ],
        "workflows": {
            labels[structure]: {
                "variables": {
                    name: None if variable.default is REQUIRED else short_repr(variable.default)
                    for name, variable in structure.variables.items()
                },
                "branches": {
                    name: _branch(branch, reports, labels) for name, branch in structure.branches.items()
                },
            }
            for structure, reports in inspection.reports.items()
        },
    }


def _branch(
    branch: Branch, reports: Mapping[str, MemberReport], labels: Mapping[WorkflowStructure, str]
) -> object:
    members = {member.name: _member(member, reports[member.name], labels) for member in branch.members}
    return {"loop": branch.loop, "members": members}


def _member(member: Member[Any], report: MemberReport, labels: Mapping[WorkflowStructure, str]) -> object:
    routes = member.choice.routes if member.choice else {}
    entry = {
        "kind": member.kind,
        "target": report.node and report.node.label,
        "workflow": report.nested and labels.get(report.nested),
        "arguments": _texts(report.arguments),
        "uses": sorted({use.name for use in report.uses}),
        "fixedpoint": member.fixed_point,
        "jump": member.jump,
        "if": {short_repr(result): target for result, target in routes.items()},
        "results": member.results,
    }
    return {key: value for key, value in entry.items() if value}


def _texts(arguments: Mapping[str, object]) -> dict[str, str]:
    return {key: short_repr(given) for key, given in arguments.items()}
