"""What a workflow class holds, the decorators that make it, and the nodes that its methods return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar, overload

from hpcflow.branching.mistakes import Mistake, caller, file_and_line
from hpcflow.branching.references import Reference, short_repr
from hpcflow.graph.resources import Resources

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound="Member[Any]")
Target = str | Callable[..., Any]
Kind = Literal["task", "subworkflow", "generator"]

ENTRY = "entry"  # the branch where control starts
DEFINE = "define"  # the built-in target
INIT = "init"  # the task in which a generator's function runs
REQUIRED: Any = ...  # the default of a variable that has none
GENERATES = "_generates_tasks_"  # the attribute that marks a generator's function


class Node(Generic[T_co]):
    """A function and the arguments to call it with."""

    def __init__(self, target: Target, arguments: dict[str, Any], resources: Resources | None = None) -> None:
        self.target = target
        self.arguments = arguments
        self.resources = resources

    def with_resources(self, resources: Resources) -> Node[T_co]:
        """The same call with its own resources, which replace those of its `@tb.task`."""
        return Node(self.target, self.arguments, checked_resources(resources))

    @property
    def label(self) -> str:
        """The target's name, for messages and views."""
        if isinstance(self.target, str):
            return self.target
        return str(getattr(self.target, "__name__", type(self.target).__name__))

    def __repr__(self) -> str:
        return f"tb.node({self.label!r}, ...)"


@overload
def node(target: str, /, **kwargs: object) -> Node[Any]: ...
@overload
def node(target: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Node[T]: ...
def node(target: Target, /, *args: object, **kwargs: object) -> Node[Any]:
    """Describe a call of a function in tasks.py, of "package.module.function", or of a function object."""
    if type(target) is Reference or not (isinstance(target, str) or callable(target)):
        cause = f"the target of tb.node must be a function or its name, not {short_repr(target)}."
        raise Mistake(cause, 'Write tb.node("function", x=...), or tb.node(function, x=...).', caller())
    described: Node[Any] = Node(target, kwargs)
    if args:
        fix = f"Name each one: tb.node({described.label!r}, name={short_repr(args[0])})."
        raise Mistake("tb.node takes its function's arguments by keyword only.", fix, caller())
    return described


def checked_resources(resources: object) -> Resources | None:
    if resources is None or isinstance(resources, Resources):
        return resources
    fix = 'Write it like tb.Resources(cpus=8, memory="16G", time="2h").'
    raise Mistake(f"{short_repr(resources)} is not a Resources object.", fix, caller())


class Attribute(Generic[T]):
    """A variable or member of a workflow class.

    Reading it from an instance gives a reference. Type checkers see the value that it will have.
    """

    name = ""

    @overload
    def __get__(self, workflow: None, owner: type) -> Attribute[T]: ...
    @overload
    def __get__(self, workflow: object, owner: type) -> T: ...
    def __get__(self, workflow: object, owner: type) -> object:
        return self if workflow is None else Reference(workflow, self.name)


class Variable(Attribute[Any]):
    """An input of a workflow, from `tb.var`."""

    def __init__(self, default: object) -> None:
        self.default = default


class Choice(NamedTuple):
    """The branch that follows each result of a condition. None ends the control flow."""

    routes: dict[Any, str | None]
    by_truth: bool


class Member(Attribute[T]):
    """A task, subworkflow or generator."""

    branch = ENTRY
    loop = False
    max_visits: int | None = None
    jump: str | None = None
    choice: Choice | None = None
    fixed_point = False
    defines = False  # the method returns the value itself
    resources: Resources | None = None
    tags: tuple[str, ...] = ()

    def __init__(self, kind: Kind, method: Callable[[Any], object]) -> None:
        if isinstance(method, Member) or not callable(method):
            cause = f"a {kind} is made from a plain method, not from {short_repr(method)}."
            fix = "Use one of @tb.task, @tb.define, @tb.subworkflow or a generator, right above the method."
            raise Mistake(cause, fix, caller())
        self.kind = kind
        self.method = method
        self.results: dict[str, tuple[str, ...]] = {}  # a generator's, with their patterns
        code = getattr(method, "__code__", None)
        self.origin = file_and_line(code.co_filename, code.co_firstlineno) if code else caller()

    def __repr__(self) -> str:
        return f"the {self.kind} {getattr(self.method, '__qualname__', self.name)}"


def var(default: Any = REQUIRED) -> Any:
    """A keyword of the workflow's constructor, which is required unless it has a default."""
    return Variable(default)


@overload
def task(method: Callable[[Any], Node[T]], /) -> Member[T]: ...
@overload
def task(
    *, resources: Resources | None = None, tags: Collection[str] = ()
) -> Callable[[Callable[[Any], Node[T]]], Member[T]]: ...
def task(method: Any = None, /, *, resources: Resources | None = None, tags: Collection[str] = ()) -> Any:
    """Make a task of a method that returns `tb.node(...)`."""
    decorate = _runnable("task", resources, tags)
    return decorate if method is None else decorate(method)


def define(method: Callable[[Any], T], /) -> Member[T]:
    """Make a task whose output is what the method returns, with values in place of references."""
    member: Member[T] = Member("task", method)
    member.defines = True
    return member


def subworkflow(method: Callable[[Any], T], /) -> Member[T]:
    """Nest the workflow that the method returns."""
    return Member("subworkflow", method)


def dynamical_workflow_generator(
    results: Mapping[str, str | Sequence[str]] | None = None,
    /,
    *,
    resources: Resources | None = None,
    tags: Collection[str] = (),
) -> Callable[[Callable[[Any], Node[Any]]], Member[Any]]:
    """Make a generator of a method whose node yields `name, workflow or node` pairs.

    Each key of `results` becomes a task, which gathers the outputs of the tasks that its patterns match.
    """
    fix = 'Write it like @tb.dynamical_workflow_generator({"energies": "*/energy"}).'
    if not isinstance(results, Mapping | None):
        raise Mistake("a generator needs a dict of its results and their patterns.", fix, caller())
    patterns = {}
    for name, given in (results or {}).items():
        if not isinstance(name, str) or name in (INIT, "", ".", "..") or "/" in name:
            raise Mistake(f"{short_repr(name)} cannot be the name of a generator's result.", fix, caller())
        patterns[name] = tuple(given) if isinstance(given, list | tuple | set) else (given,)
        if not all(isinstance(pattern, str) for pattern in patterns[name]):
            raise Mistake(f"the result {name!r} needs a pattern, or a list of patterns.", fix, caller())
    make = _runnable("generator", resources, tags)

    def decorate(method: Callable[[Any], Node[Any]]) -> Member[Any]:
        member = make(method)
        member.results = {name: tuple(sorted(map(str, given))) for name, given in patterns.items()}
        return member

    return decorate


def dynamical_workflow_generator_task(function: F) -> F:
    """Mark a function as the target of a generator."""
    setattr(function, GENERATES, True)
    return function


def _runnable(kind: Kind, resources: object, tags: Collection[str]) -> Callable[[Any], Member[Any]]:
    """The decorator that makes a task or a generator of a method."""
    checked = checked_resources(resources)

    def decorate(method: Any) -> Member[Any]:
        member: Member[Any] = Member(kind, method)
        member.resources = checked
        member.tags = (tags,) if isinstance(tags, str) else tuple(sorted(tags or ()))
        return member

    return decorate


def branch(name: str, loop: bool = False, *, max_visits: int | None = None) -> Callable[[M], M]:
    """Put a member in a branch. `loop` lets control come back to it, at most `max_visits` times in all."""
    _check_names("branch", [name])
    if max_visits is not None and not (loop and isinstance(max_visits, int) and max_visits > 0):
        raise Mistake("max_visits must be a whole number above 0, and needs loop=True.", "", caller())
    return _control("branch", branch=name, loop=bool(loop), max_visits=max_visits)


def jump(target: str) -> Callable[[M], M]:
    """Continue at the branch `target` once this member has succeeded."""
    _check_names("jump", [target])
    return _control("jump", jump=target)


def _if(
    switch: Mapping[Any, str | None] | None = None, /, *, true: str | None = None, false: str | None = None
) -> Callable[[M], M]:
    """Choose the next branch by the truth of this task's result, or look the result up in `switch`."""
    if switch is None and (true or false):
        choice = Choice({True: true, False: false}, by_truth=True)
    elif isinstance(switch, Mapping) and switch and not (true or false):
        choice = Choice(dict(switch), by_truth=False)
    else:
        fix = 'Write @tb._if(true="A", false="B"), or @tb._if({"x": "A", "y": "B"}).'
        raise Mistake("@tb._if needs either true= and false=, or a dict of results.", fix, caller())
    _check_names("_if", [target for target in choice.routes.values() if target is not None])
    return _control("_if", choice=choice)


def fixedpoint(member: M) -> M:
    """Accepted for TaskBlaster's sake: any reference into a subworkflow waits until its task is reached."""
    return _control("fixedpoint", fixed_point=True)(member)


def _check_names(decorator: str, names: Sequence[object]) -> None:
    for name in names:
        if not (isinstance(name, str) and name):
            cause = f"@tb.{decorator} needs the name of a branch, in quotes, not {short_repr(name)}."
            raise Mistake(cause, "", caller())


def _control(decorator: str, **settings: object) -> Callable[[M], M]:
    """A decorator that sets these control-flow attributes on a member."""
    where = caller()

    def decorate(member: M) -> M:
        if not isinstance(member, Member):
            cause = f"{getattr(member, '__qualname__', member)}: @tb.{decorator} is not above a task."
            raise Mistake(cause, "Put @tb.task or @tb.subworkflow last, right above the method.", where)
        if settings.keys() & vars(member).keys():
            raise Mistake(f"{member} has @tb.{decorator} twice.", "Remove one.", where)
        vars(member).update(settings)
        return member

    return decorate
