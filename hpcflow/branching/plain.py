"""Plain data reaches a task as it would after a trip through JSON, which TaskBlaster's workflows count on.

Tuples become lists, and the keys of a dict become strings, in sorted order. All else is sent as it is.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from hpcflow.pytask.pickling import ATOMS, Unsendable

_DICTS = (dict, defaultdict, Counter)
_KEY_WORDS = {True: "true", False: "false", None: "null"}


class Recipe:
    """Is sent in place of `make(*parts)`, and arrives as that."""

    def __init__(self, make: Callable[..., object], *parts: object) -> None:
        self.recipe = make, parts

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.recipe


def plain(value: object, folder: str = "") -> Any:
    """`value` in the form in which it is sent. Given a `folder`, relative paths are taken to be in it."""
    try:
        return _plain(value, folder, {})
    except RecursionError:
        raise Unsendable("it is nested too deeply") from None


def _plain(value: Any, folder: str, open_copies: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if id(value) in open_copies:  # it contains itself
        return open_copies[id(value)]
    copy: Any
    if kind is list or kind is tuple:
        if ATOMS.issuperset(map(type, value)):
            return list(value)
        copy = open_copies[id(value)] = []
        for item in value:
            copy.append(_plain(item, folder, open_copies))
    elif kind in _DICTS:
        copy = open_copies[id(value)] = {}
        for text, key in _keys(value).items():
            copy[text] = _plain(value[key], folder, open_copies)
    elif hasattr(kind, "tb_encode") and hasattr(kind, "tb_decode"):
        return Recipe(kind.tb_decode, _plain(value.tb_encode(), folder, open_copies))
    elif folder and hasattr(kind, "joinpath") and isinstance(value, os.PathLike):
        return kind(folder, value)
    else:
        return value
    del open_copies[id(value)]
    return copy


def _keys(table: dict[Any, Any]) -> dict[Any, Any]:
    """Each key as it will arrive, with the key that it is now."""
    if not all(key is None or isinstance(key, str | int | float) for key in table):
        return {key: key for key in table}
    try:
        keys = sorted(table)
    except TypeError:
        keys = sorted(table, key=_key_text)
    texts = {_key_text(key): key for key in keys}
    if len(texts) < len(keys):
        lost = next(key for key in keys if texts[_key_text(key)] is not key)
        raise Unsendable(f"keys become strings, and two keys of one dict would both be {_key_text(lost)!r}")
    return texts


def _key_text(key: str | float | None) -> str:
    if isinstance(key, str):
        return key
    if key is None or isinstance(key, bool):
        return _KEY_WORDS[key]
    return str(int(key) if isinstance(key, int) else float(key))
