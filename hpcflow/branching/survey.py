"""What can be learnt of a workflow without running it, by calling each method once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from hpcflow.branching.members import Member
from hpcflow.branching.mistakes import Invalid, Mistake, blame
from hpcflow.branching.nodes import Node
from hpcflow.branching.references import Reference
from hpcflow.branching.resolution import phi_argument
from hpcflow.branching.structure import Structure
from hpcflow.branching.targets import check_role, known_function
from hpcflow.branching.terms import template
from hpcflow.branching.workflows import arguments_of, node_of, structure_of, subworkflow_of
from hpcflow.util.errors import InputError, Problem, did_you_mean

_MAX_CLASSES = 2000  # a function that makes classes could go on for ever
_TAKES_ANY_KEYWORD = 0x08  # inspect.CO_VARKEYWORDS, which is slow to import


class Use(NamedTuple):
    """A reference in a member's arguments."""

    argument: str
    name: str  # a member or variable of the same workflow
    reference: Reference
    came_from: str = ""  # in a Phi: the branch after which it applies, or "default"


class Sketch(NamedTuple):
    """What a member's method returns. It is empty if the method fails."""

    node: Node[Any] | None = None
    nested: Structure | None = None
    arguments: dict[str, Any] = {}  # noqa: RUF012
    uses: tuple[Use, ...] = ()


class Survey:
    def __init__(self, roots: Iterable[object]) -> None:
        self.sketches: dict[Structure, dict[str, Sketch]] = {}  # by workflow and member
        self.errors: list[Problem] = []
        self.doubts: list[Problem] = []  # mistakes that fail a task only if its branch is visited
        self._reported: set[tuple[Problem, ...]] = set()
        self._instances = list(roots)
        for instance in self._instances:
            structure = structure_of(instance)
            if structure not in self.sketches and len(self.sketches) < _MAX_CLASSES:
                members = structure.members.items()
                self.sketches[structure] = {name: self._sketch(instance, member) for name, member in members}

    def _sketch(self, instance: object, member: Member[Any]) -> Sketch:
        sketch, subject = Sketch(), structure_of(instance).subject(member)
        if member.tags and not member.resources:
            cause = f"{subject}: its tags ({', '.join(member.tags)}) do not decide where it runs."
            fix = "Say what it needs, like resources=tb.Resources(gpus=1) or tb.Resources(profile=...)."
            self.doubts.append(Problem(cause, fix, member.origin))
        try:
            if member.kind == "subworkflow":
                self._instances.append(nested := subworkflow_of(instance, member))
                sketch = Sketch(nested=structure_of(nested), arguments=arguments_of(nested))
            else:
                node = node_of(instance, member)
                sketch = Sketch(node, arguments=node.arguments)
            uses = (use for key, given in sketch.arguments.items() for use in _uses(key, given))
            sketch = sketch._replace(uses=tuple(uses))
            if sketch.node and (function := known_function(sketch.node.target)):
                check_role(function, sketch.node.label, member.kind == "generator")
                _check_keywords(function, sketch.node)
        except InputError as error:
            if not isinstance(error, Invalid):
                self.doubts += blame(error, subject, member.origin)
            elif error.problems not in self._reported:  # a broken tasks.py is met by every task
                self._reported.add(error.problems)
                self.errors += blame(error, subject, member.origin)
        return sketch


def _uses(argument: str, given: object, came_from: str = "") -> Iterator[Use]:
    for reference in template("", given, f"the argument {argument!r}").holes:
        start = reference._start_
        if isinstance(start, str):
            yield Use(argument, start, reference, came_from)
        else:
            for branch, arm in start.items():
                yield from _uses(argument, phi_argument(arm), branch)
        yield from _uses(argument, reference._steps_, came_from)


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
