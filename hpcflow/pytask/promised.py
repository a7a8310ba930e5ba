"""Outputs that hold promises of other outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from hpcflow.graph.values import Key, Value, walk_promises
from hpcflow.pytask.pickling import unpack

T = TypeVar("T")


def closure(keys: Iterable[Key], look_up: Callable[[Key], T]) -> dict[Key, T]:
    """The values of `keys`, and of all the promises in them. Inner values come first."""
    return dict(walk_promises(keys, look_up))


def unpack_whole(root: str, value: Value, inner: Mapping[Key, Any]) -> Any:
    """Unpack a value, with objects in place of its promises.

    `inner` has the value of every promise at any depth, inner ones first, as `walk_promises` gives them.
    """
    loaded: dict[Key, object] = {}
    for key, each in inner.items():
        loaded[key] = unpack(root, each, loaded.__getitem__)
    return unpack(root, value, loaded.__getitem__)
