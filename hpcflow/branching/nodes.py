"""The description of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from hpcflow.branching.mistakes import Mistake, caller
from hpcflow.branching.references import Reference, brief
from hpcflow.graph.resources import Resources

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
Target = str | Callable[..., Any]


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
        cause = f"the target of tb.node must be a function or its name, not {brief(target)}."
        raise Mistake(cause, 'Write tb.node("function", x=...), or tb.node(function, x=...).', caller())
    described: Node[Any] = Node(target, kwargs)
    if args:
        fix = f"Name each one: tb.node({described.label!r}, name={brief(args[0])})."
        raise Mistake("tb.node takes its function's arguments by keyword only.", fix, caller())
    return described


def checked_resources(resources: object) -> Resources | None:
    if resources is None or isinstance(resources, Resources):
        return resources
    fix = 'Write it like tb.Resources(cpus=8, memory="16G", time="2h").'
    raise Mistake(f"{brief(resources)} is not a Resources object.", fix, caller())
