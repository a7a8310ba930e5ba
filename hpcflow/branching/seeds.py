"""Workflows and nodes that are made outside a class: the roots of a run, and what a generator yields."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hpcflow.branching.mistakes import Mistake
from hpcflow.branching.nodes import Node
from hpcflow.branching.references import Reference, brief
from hpcflow.branching.terms import Template, template
from hpcflow.branching.workflows import arguments_of, structure_of

_MAX_SEGMENT = 255


class Seed(NamedTuple):
    name: str  # a root's is its subdirectory, and may be empty
    item: Any  # a node, or an instance of a workflow class


def sealed(root: str, seed: Seed) -> Seed:
    """Pack each argument as it is now. The evaluator can then hand it on without loading it."""
    item = seed.item
    if isinstance(item, Node):
        item = Node(item.target, dict(item.arguments), item.resources)
        arguments, owner = item.arguments, item.label
    else:
        # In place, since other seeds may hold references to this very object.
        arguments, owner = arguments_of(item), structure_of(item).name
    for key, given in arguments.items():
        if type(given) not in (Reference, Template):
            arguments[key] = template(root, given, f"the argument {key!r} of {owner}")
    return Seed(seed.name, item)


def checked_name(given: object) -> str:
    """A name that can be a path of folders under `tree/`."""
    if not isinstance(given, str | int | float | os.PathLike):
        raise Mistake(f"{brief(given)} cannot be a name.", "Use a string.")
    name = str(given)
    for segment in name.split("/"):
        if segment in ("", ".", "..") or not segment.isprintable() or len(segment.encode()) > _MAX_SEGMENT:
            fix = (
                f"Each part between slashes names a folder: 1 to {_MAX_SEGMENT} printable bytes, not . or .."
            )
            raise Mistake(f"{brief(name)} cannot be a name.", fix)
    return name


def clashes(names: Iterable[str]) -> Iterator[tuple[str, str]]:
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
