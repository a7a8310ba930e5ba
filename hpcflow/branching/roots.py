"""Workflows and nodes that are made outside a class: the roots of a run, and what a generator yields."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from hpcflow.branching.arguments import PackedArgument, pack_argument
from hpcflow.branching.members import Node
from hpcflow.branching.mistakes import Mistake, caller
from hpcflow.branching.references import Reference, short_repr
from hpcflow.branching.workflows import arguments_of, is_workflow, not_a_workflow, structure_of

T = TypeVar("T")
_MAX_SEGMENT = 255


class NamedItem(NamedTuple):
    """A root workflow, or a workflow or node that a generator has yielded."""

    name: str  # a root's is its subdirectory, and may be empty
    item: Any  # a node, or an instance of a workflow class


def with_packed_arguments(root: str, named: NamedItem) -> NamedItem:
    """Pack each argument as it is now. The evaluator can then hand it on without loading it."""
    item = named.item
    if isinstance(item, Node):
        item = Node(item.target, dict(item.arguments), item.resources)
        arguments, owner = item.arguments, item.label
    else:
        # In place, since other items may hold references to this very object.
        arguments, owner = arguments_of(item), structure_of(item).name
    for key, given in arguments.items():
        if type(given) not in (Reference, PackedArgument):
            arguments[key] = pack_argument(root, given, f"the argument {key!r} of {owner}")
    return NamedItem(named.name, item)


def checked_name(given: object) -> str:
    """A name that can be a path of folders under `tree/`."""
    if not isinstance(given, str | int | float | os.PathLike):
        raise Mistake(f"{short_repr(given)} cannot be a name.", "Use a string.")
    name = str(given)
    for segment in name.split("/"):
        if segment in ("", ".", "..") or not segment.isprintable() or len(segment.encode()) > _MAX_SEGMENT:
            fix = (
                f"Each part between slashes names a folder: 1 to {_MAX_SEGMENT} printable bytes, not . or .."
            )
            raise Mistake(f"{short_repr(name)} cannot be a name.", fix)
    return name


def name_clashes(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs of names that are equal, or of which the second would be in the folder of the first."""
    known: dict[str, None] = {}
    for name in names:
        if name in known:
            yield name, name
        known[name] = None
    for name in known:
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in known:
                yield folder, name


class Runner:
    """Collects the root workflows of a run. A file's `def workflow(runner)` is given one."""

    def __init__(self, roots: list[NamedItem], subdirectory: str = "") -> None:
        self._roots = roots
        self._subdirectory = subdirectory

    def run_workflow(self, workflow: T) -> T:
        """Add a workflow to the run, and return it: other roots may refer to its tasks."""
        if not is_workflow(workflow):
            cause = f"run_workflow needs a workflow, not {short_repr(workflow)}."
            raise Mistake(cause, not_a_workflow(workflow), caller())
        self._roots.append(NamedItem(self._subdirectory, workflow))
        return workflow

    def with_subdirectory(self, name: str | int | os.PathLike[str]) -> Runner:
        """A runner that puts `name/` before the name of every task."""
        try:
            inner = checked_name(name.rstrip("/") if isinstance(name, str) else name)
        except Mistake as mistake:
            cause, fix, _ = mistake.problems[0]
            raise Mistake(cause, fix, caller()) from None
        return Runner(self._roots, f"{self._subdirectory}/{inner}".lstrip("/"))
