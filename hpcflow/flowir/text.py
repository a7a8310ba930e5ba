"""Text whose variables are resolved, but for those that differ between the tasks of one component."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from hpcflow.util.errors import HpcflowError

REPLICA = "replica"
ITERATION = "loopIteration"


class Counter(Struct, tag="counter"):
    name: str  # REPLICA or ITERATION


class Pick(Struct, tag="pick"):
    """An item of an array."""

    array: str  # its name, for messages
    index: Text
    items: list[str]
    words: Text = ""  # in place of `items`, when the array itself varies


Text = str | list[str | Counter | Pick]
Counters = Mapping[str, int]


def render(text: Text, counters: Counters) -> str:
    if isinstance(text, str):
        return text
    return "".join(
        part
        if isinstance(part, str)
        else str(counters[part.name])
        if isinstance(part, Counter)
        else _pick(part, counters)
        for part in text
    )


def _pick(pick: Pick, counters: Counters) -> str:
    items, index = pick.items or render(pick.words, counters).split(), render(pick.index, counters)
    try:
        return items[int(index)]
    except (ValueError, IndexError):
        raise HpcflowError(
            f"{pick.array} has no item {index}: it has {len(items)}, counted from 0."
        ) from None


def joined(*texts: Text) -> Text:
    parts: list[str | Counter | Pick] = []
    pending: list[str] = []
    for text in texts:
        for part in [text] if isinstance(text, str) else text:
            if isinstance(part, str):
                pending.append(part)
            else:
                parts += ["".join(pending), part]
                pending = []
    last = "".join(pending)
    return [part for part in (*parts, last) if part != ""] if parts else last


def head(text: Text) -> str:
    """The start of the text, as far as it is the same for all tasks."""
    first = text if isinstance(text, str) else text[0]
    return first if isinstance(first, str) else ""


def without_head(text: Text, length: int) -> Text:
    return text[length:] if isinstance(text, str) else joined(head(text)[length:], text[bool(head(text)) :])
