"""Workflow classes and their instances."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from hpcflow.branching.members import REQUIRED, Attribute, Member, var
from hpcflow.branching.mistakes import Invalid, Mistake, caller, users
from hpcflow.branching.nodes import Node
from hpcflow.branching.references import Phi, brief, holes
from hpcflow.branching.structure import Structure
from hpcflow.util.errors import Problem, did_you_mean

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


T = TypeVar("T")

# While `workflow(runner)` runs: the variables that the command line will give.
supplied: ContextVar[Collection[str]] = ContextVar("supplied", default=())


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(var,))
def workflow(cls: type[T]) -> type[T]:
    """Make a workflow of a class that holds variables, tasks, subworkflows and generators."""
    if not isinstance(cls, type):
        fix = "The file's `def workflow(runner)` needs no decorator."
        raise Mistake(f"@tb.workflow belongs on a class, not on {brief(cls)}.", fix, caller())
    structure = Structure(cls.__name__, caller(), dict(_attributes(cls)))
    problems = list(structure.problems())
    for name, fix in (("__init__", "Declare its inputs with tb.var()."), ("Phi", "Choose another name.")):
        if name in vars(cls):
            problems.append(Problem(f"workflow {cls.__name__} cannot define {name}.", fix, structure.origin))
    if problems:
        raise Invalid(*problems)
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
    visible = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    for name, attribute in visible.items():
        if isinstance(attribute, Attribute):
            if attribute.name not in ("", name):  # one object under a second name
                attribute = _shallow_copy(attribute)
                setattr(cls, name, attribute)
            attribute.name = name
            yield name, attribute


def _shallow_copy(original: T) -> T:
    twin = object.__new__(type(original))
    vars(twin).update(vars(original))
    return twin


def _construct(self: Any, /, *args: object, **arguments: object) -> None:
    name = type(self).__name__
    if not is_workflow(self):
        raise Mistake(f"class {name} inherits from a workflow, and needs its own @tb.workflow.", "", caller())
    self._arguments_ = arguments
    _check_variables(structure_of(self), arguments, positional=bool(args))


def _state(self: object) -> dict[str, object]:
    """A method that is a node's target takes its workflow along, but not the variables."""
    return vars(self) if holes.get(None) is None else {**vars(self), "_arguments_": {}}


def _check_variables(structure: Structure, arguments: Collection[str], positional: bool) -> None:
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
        raise Invalid(*(Problem(cause, fix, caller()) for cause, fix in faults))


def known_variables(structure: Structure) -> str:
    return f"Its variables are: {', '.join(structure.variables)}." if structure.variables else "It has none."


def is_workflow(candidate: object) -> bool:
    """Whether this is an instance of a workflow class."""
    return "_structure_" in vars(type(candidate))


def structure_of(instance: Any) -> Structure:
    structure: Structure = instance._structure_
    return structure


def arguments_of(instance: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = instance._arguments_
    return arguments


def not_a_workflow(found: object) -> str:
    """The fix for something that should have been an instance of a workflow class."""
    if isinstance(found, type) and "_structure_" in vars(found):
        return f"Call the class: {found.__name__}(...)."
    return "A workflow is an instance of a class that has @tb.workflow."


def node_of(instance: object, member: Member[Any]) -> Node[Any]:
    """Call the method of a task or generator."""
    returned = users(member.method, instance)
    if member.defines:
        return Node("define", {"obj": returned})
    if isinstance(returned, Node):
        return returned
    fix = "Return tb.node(...), or use @tb.define for a plain value."
    if is_workflow(returned):
        fix = "Use @tb.subworkflow for a method that returns a workflow."
    raise Mistake(f"its method returns {_described(returned)}, not a node.", fix)


def subworkflow_of(instance: object, member: Member[Any]) -> object:
    """Call the method of a subworkflow."""
    returned = users(member.method, instance)
    if is_workflow(returned):
        return returned
    fix = "Use @tb.task for a method that returns a node." if isinstance(returned, Node) else ""
    raise Mistake(f"its method returns {brief(returned)}, not a workflow.", fix or not_a_workflow(returned))


def _described(found: object) -> str:
    return f"the workflow {type(found).__name__}" if is_workflow(found) else brief(found)
