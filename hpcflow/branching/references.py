"""Lazy references: what `self.task`, `self.variable` and `self.Phi(...)` give."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Literal, NoReturn

from hpcflow.branching.mistakes import Mistake, caller
from hpcflow.branching.plain import Recipe
from hpcflow.pytask.pickling import PendingOutput

Step = tuple[Literal["attribute", "item", "call"], Any]

_USE_IF = "Move the test into a task, and choose a branch from its result with @tb._if."
_USE_TASK = "Pass the reference to tb.node(...) and do this in the task's function."
_USE_GENERATOR = "Index it, or make a task for each item with @tb.dynamical_workflow_generator."

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxother = 80, 120

# While an object is being packed: the references met in it, by id, each with its number.
holes: ContextVar[dict[int, tuple[int, Reference]]] = ContextVar("holes")


def brief(value: object) -> str:
    """A short `repr` that is the same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", _brief.repr(value))


class Reference:
    """A value that does not exist yet. Every attribute, item and call gives a new reference.

    It starts at a member or variable of `_owner_`, or, for a Phi, at one of several arguments.
    The odd field names leave all usual ones to the value.
    """

    __slots__ = ("_owner_", "_start_", "_steps_")

    def __init__(self, owner: object, start: str | dict[str, object], steps: tuple[Step, ...] = ()) -> None:
        self._owner_ = owner
        self._start_ = start
        self._steps_ = steps

    def __getattr__(self, name: str) -> Reference:
        if name.startswith("_") and name.endswith("_"):
            raise AttributeError(name)
        return _extended(self, ("attribute", name))

    def __getitem__(self, key: object) -> Reference:
        return _extended(self, ("item", key))

    def __call__(self, /, *args: object, **kwargs: object) -> Reference:
        return _extended(self, ("call", (args, kwargs)))

    def __deepcopy__(self, memo: object) -> Reference:
        return self

    def _sent_as_(self) -> PendingOutput | Recipe:
        met = holes.get(None)
        if met is None:
            return Recipe(Reference, self._owner_, self._start_, self._steps_)
        return PendingOutput("", str(met.setdefault(id(self), (len(met), self))[0]))

    def __repr__(self) -> str:
        start = self._start_
        if isinstance(start, dict):
            start = f"Phi({', '.join(f'{branch}=...' for branch in start)})"
        return f"self.{start}{steps_text(self._steps_)}"


def _extended(reference: Reference, step: Step) -> Reference:
    return Reference(reference._owner_, reference._start_, (*reference._steps_, step))


def _refusal(use: str, fix: str) -> Callable[..., NoReturn]:
    def refuse(self: Reference, *_: object) -> NoReturn:
        raise Mistake(
            f"{self!r} is a reference, which has no value yet, so it cannot be {use}.", fix, caller()
        )

    return refuse


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
for _names, _use, _fix in (
    ("bool", "true or false", _USE_IF),
    ("eq ne lt le gt ge contains", "compared", _USE_IF),
    ("iter len", "counted, unpacked or looped over", _USE_GENERATOR),
    ("str format fspath", "turned into text", _USE_TASK),
    ("int float index", "turned into a number", _USE_TASK),
    ("hash", "a key or a member of a set", _USE_TASK),
    ("setitem delitem", "changed", _USE_TASK),
    (
        f"{_OPERATORS} r{_OPERATORS.replace(' ', ' r')} neg pos abs invert round",
        "used in arithmetic",
        _USE_TASK,
    ),
):
    for _name in _names.split():
        setattr(Reference, f"__{_name}__", _refusal(_use, _fix))


def Phi(**arguments: object) -> Any:
    """The argument that is named after the branch that control has just come from.

    `default` is for the first visit to `entry`. In a workflow, `self.Phi` is this function.
    """
    return Reference(None, arguments)


def steps_text(steps: Iterable[Step]) -> str:
    return "".join(_step_text(*step) for step in steps)


def _step_text(kind: str, operand: Any) -> str:
    if kind == "attribute":
        return f".{operand}"
    if kind == "item":
        return f"[{brief(operand)}]"
    args, kwargs = operand
    return f"({', '.join([*map(brief, args), *(f'{key}={brief(value)}' for key, value in kwargs.items())])})"


def follow(value: Any, step: Step) -> Any:
    """Do to a real value what was done to its reference."""
    kind, operand = step
    if kind == "attribute":
        return getattr(value, operand)
    if kind == "item":
        return value[operand]
    return value(*operand[0], **operand[1])
