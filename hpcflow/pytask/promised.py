"""Outputs that hold promises of other outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from hpcflow.graph.values import Key, Value
from hpcflow.pytask.pickling import unpack

T = TypeVar("T")


def closure(keys: Iterable[Key], look_up: Callable[[Key], T]) -> dict[Key, T]:
    """Values and all that they hold promises of. The inner ones come first."""
    done: dict[Key, T] = {}
    opened: set[Key] = set()
    stack = list(keys)[::-1]
    while stack:  # not recursion: an output may be handed up through any number of parents
        key = stack[-1]
        value = look_up(key)
        if key not in opened and isinstance(value, Value) and value.needs:
            opened.add(key)
            stack += [inner for inner in value.needs if inner not in opened]
        else:
            done.setdefault(stack.pop(), value)
    return done


def unpack_whole(root: str, value: Value, inner: Mapping[Key, Any]) -> Any:
    """The object, with values in place of its promises. `inner` is their closure, with none missing."""
    loaded: dict[Key, object] = {}
    for key, each in inner.items():
        loaded[key] = unpack(root, each, loaded.__getitem__)
    return unpack(root, value, loaded.__getitem__)
