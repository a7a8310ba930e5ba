"""Values that pass between tasks. The head carries them and never looks inside."""

from __future__ import annotations

from typing import Literal

from msgspec import Raw, Struct

from hpcflow.graph.model import NULL

# A group's name and one of its outputs. The output END stands for the end of the whole group.
Key = tuple[str, str]
END = ""
INLINE_LIMIT = 16 * 1024  # larger values belong in a blob


class Value(Struct, tag="value", omit_defaults=True, gc=False):
    data: bytes = b""  # the value itself, if small
    blob: str = ""  # or else its name in the instance's blob store
    json: Raw = NULL  # for listings, where JSON can hold it
    json_blob: str = ""  # the same, where that is too long to travel in a marker
    needs: tuple[Key, ...] = ()  # values that it holds promises of; they are delivered along with it
    order: int = 0  # set by the head: its place among the run's values, the same in a replay


class Missing(Struct, tag="missing", gc=False):
    """Stands in for a value that will never come."""

    task: str  # where the trouble began
    state: Literal["failed", "skipped", "cancelled"]
    why: str
    order: int = 0


Delivered = Value | Missing
