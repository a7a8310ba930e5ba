"""Outputs that hold promises of other outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hpcflow.graph.values import Key, Value
from hpcflow.pytask.pickling import unpack


def unpack_whole(root: str, value: Value, inner: Mapping[Key, Any]) -> Any:
    """Unpack a value, with objects in place of its promises.

    `inner` has the value of every promise at any depth, inner ones first, as `walk_promises` gives them.
    """
    loaded: dict[Key, object] = {}
    for key, each in inner.items():
        loaded[key] = unpack(root, each, loaded.__getitem__)
    return unpack(root, value, loaded.__getitem__)
