"""Workflow classes: their branches, the checks of their decorators, and their instances."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from hpcflow.branching.members import DEFINE, ENTRY, REQUIRED, Attribute, Member, Node, Variable, var
from hpcflow.branching.mistakes import FatalMistake, Mistake, call_user_code, caller
from hpcflow.branching.references import Phi, packed_references, short_repr
from hpcflow.util.errors import Problem, did_you_mean

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


T = TypeVar("T")

MAX_VISITS = 1_000_000
MAX_ENDLESS_VISITS = 1_000

# While `workflow(runner)` runs: the variables that the command line will give.
supplied: ContextVar[Collection[str]] = ContextVar("supplied", default=())


class Branch:
    """The members that are created together when control visits a branch."""

    def __init__(self, name: str, members: list[Member[Any]]) -> None:
        self.name = name
        self.members = members
        self.loop = members[0].loop
        self.exits = [member for member in members if member.jump or member.choice]
        self.jump = self.exits[0].jump if self.exits else None
        self.endless = False  # jumps alone lead back to it

    @property
    def max_visits(self) -> int:
        if not self.loop:
            return 1
        stated = (member.max_visits for member in self.members if member.max_visits)
        return min(stated, default=MAX_ENDLESS_VISITS if self.endless else MAX_VISITS)


class WorkflowStructure:
    """A workflow class's variables, members and branches, as its decorators give them."""

    def __init__(self, name: str, origin: str, attributes: Mapping[str, Attribute[Any]]) -> None:
        self.name = name
        self.origin = origin
        self.variables = {key: each for key, each in attributes.items() if isinstance(each, Variable)}
        self.members = {key: each for key, each in attributes.items() if isinstance(each, Member)}
        members_of: dict[str, list[Member[Any]]] = {}
        for member in self.members.values():
            members_of.setdefault(member.branch, []).append(member)
        self.branches = {name: Branch(name, members) for name, members in members_of.items()}
        self._mark_endless_loops()

    def _mark_endless_loops(self) -> None:
        """Mark each branch that lies on a cycle of jumps."""
        walked_from: dict[Branch, Branch] = {}
        for start in self.branches.values():
            branch: Branch | None = start
            while branch and branch not in walked_from:
                walked_from[branch] = start
                branch = self.branches.get(branch.jump or "")
            while branch and walked_from[branch] is start and not branch.endless:
                branch.endless = True
                branch = self.branches.get(branch.jump or "")

    def subject(self, member: Member[Any], name: str = "") -> str:
        """How a message begins. `name` is the member's full name in a run."""
        return f"workflow {self.name}, branch {member.branch}, {member.kind} {name or member.name}"

    def problems(self) -> Iterator[Problem]:
        if ENTRY not in self.branches:
            cause = f"workflow {self.name} has nothing in the branch 'entry', where control starts."
            yield Problem(cause, "Give it a @tb.task without @tb.branch.", self.origin)
        for member in self.members.values():
            for cause, fix in self._member_problems(member):
                yield Problem(f"{self.subject(member)}: {cause}", fix, member.origin)

    def _member_problems(self, member: Member[Any]) -> Iterator[tuple[str, str]]:
        """The cause and the fix of each mistake in a member's decorators."""
        branch = self.branches[member.branch]
        one_way = "A branch has one way out: one @tb._if, or jumps to one branch."
        if member.loop != branch.loop:
            yield (
                f"it has loop={member.loop}, but {branch.members[0].name} has loop={branch.loop}.",
                f"Put @tb.branch({branch.name!r}, loop=True) on every member of the branch, or on none.",
            )
        if member.choice and member.kind != "task":
            yield (
                f"@tb._if needs a result to decide on, and a {member.kind} has none.",
                f"Put it on a task that reads one of the tasks of {member.name}.",
            )
        if member.choice and member.jump:
            yield "it has both @tb._if and @tb.jump.", one_way
        elif member in branch.exits[1:] and not (member.jump and member.jump == branch.jump):
            yield (
                f"it has {_exit_text(member)}, and {branch.exits[0].name} has {_exit_text(branch.exits[0])}.",
                one_way,
            )
        for target in dict.fromkeys([member.jump, *(member.choice.routes.values() if member.choice else ())]):
            if target and target not in self.branches:
                known = f"The branches are: {', '.join(self.branches)}."
                yield f"there is no branch {target!r} to go to.", did_you_mean(target, self.branches, known)


def _exit_text(member: Member[Any]) -> str:
    return f"@tb.jump({member.jump!r})" if member.jump else "@tb._if"


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(var,))
def workflow(cls: type[T]) -> type[T]:
    """Make a workflow of a class that holds variables, tasks, subworkflows and generators."""
    if not isinstance(cls, type):
        fix = "The file's `def workflow(runner)` needs no decorator."
        raise Mistake(f"@tb.workflow belongs on a class, not on {short_repr(cls)}.", fix, caller())
    structure = WorkflowStructure(cls.__name__, caller(), dict(_attributes(cls)))
    problems = list(structure.problems())
    for name, fix in (("__init__", "Declare its inputs with tb.var()."), ("Phi", "Choose another name.")):
        if name in vars(cls):
            problems.append(Problem(f"workflow {cls.__name__} cannot define {name}.", fix, structure.origin))
    if problems:
        raise FatalMistake(*problems)
    added = {
        "_structure_": structure,
        "__init__": _construct,
        "__getstate__": _state,
        "Phi": staticmethod(Phi),
    }
    for name, attribute in added.items():
        setattr(cls, name, attribute)
    return cls


def _attributes(cls: type) -> Iterator[tuple[str, Attribute[Any]]]:
    """A class's variables and members, with those that it inherits. Each is told its name."""
    visible = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    for name, attribute in visible.items():
        if isinstance(attribute, Attribute):
            if attribute.name not in ("", name):  # one object under a second name
                from copy import copy

                attribute = copy(attribute)
                setattr(cls, name, attribute)
            attribute.name = name
            yield name, attribute


def _construct(self: Any, /, *args: object, **arguments: object) -> None:
    """The `__init__` of every workflow class."""
    name = type(self).__name__
    if not is_workflow(self):
        raise Mistake(f"class {name} inherits from a workflow, and needs its own @tb.workflow.", "", caller())
    self._arguments_ = arguments
    _check_variables(structure_of(self), arguments, positional=bool(args))


def _state(self: object) -> dict[str, object]:
    """The `__getstate__` of every workflow class.

    A bound method that is a node's target brings its workflow along. That copy goes without the variables.
    """
    return vars(self) if packed_references.get(None) is None else {**vars(self), "_arguments_": {}}


def _check_variables(structure: WorkflowStructure, arguments: Collection[str], positional: bool) -> None:
    later = supplied.get()
    name, variables = structure.name, structure.variables
    faults = [
        (
            f"workflow {name} has no variable {key!r}.",
            did_you_mean(key, variables, known_variables(structure)),
        )
        for key in arguments
        if key not in variables
    ] + [
        (f"workflow {name} needs the variable {key!r}.", f"Write {name}({key}=...), or give it a default.")
        for key, variable in variables.items()
        if variable.default is REQUIRED and key not in arguments and key not in later
    ]
    if positional:
        faults = [(f"workflow {name} takes its variables by keyword only.", known_variables(structure))]
    if faults:
        raise FatalMistake(*(Problem(cause, fix, caller()) for cause, fix in faults))


def known_variables(structure: WorkflowStructure) -> str:
    return f"Its variables are: {', '.join(structure.variables)}." if structure.variables else "It has none."


def is_workflow(candidate: object) -> bool:
    """Whether this is an instance of a workflow class."""
    return "_structure_" in vars(type(candidate))


def structure_of(instance: Any) -> WorkflowStructure:
    structure: WorkflowStructure = instance._structure_
    return structure


def arguments_of(instance: Any) -> dict[str, Any]:
    """The variables that an instance was given, in its own dict."""
    arguments: dict[str, Any] = instance._arguments_
    return arguments


def not_a_workflow(found: object) -> str:
    """The fix for something that should have been an instance of a workflow class."""
    if isinstance(found, type) and "_structure_" in vars(found):
        return f"Call the class: {found.__name__}(...)."
    return "A workflow is an instance of a class that has @tb.workflow."


def node_of(instance: object, member: Member[Any]) -> Node[Any]:
    """Call the method of a task or generator."""
    returned = call_user_code(member.method, instance)
    if member.defines:
        return Node(DEFINE, {"obj": returned})
    if isinstance(returned, Node):
        return returned
    if is_workflow(returned):
        fix = "Use @tb.subworkflow for a method that returns a workflow."
        raise Mistake(f"its method returns the workflow {type(returned).__name__}, not a node.", fix)
    fix = "Return tb.node(...), or use @tb.define for a plain value."
    raise Mistake(f"its method returns {short_repr(returned)}, not a node.", fix)


def subworkflow_of(instance: object, member: Member[Any]) -> object:
    """Call the method of a subworkflow."""
    returned = call_user_code(member.method, instance)
    if is_workflow(returned):
        return returned
    fix = "Use @tb.task for a method that returns a node." if isinstance(returned, Node) else ""
    raise Mistake(
        f"its method returns {short_repr(returned)}, not a workflow.", fix or not_a_workflow(returned)
    )
