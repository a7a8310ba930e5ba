"""The tags and field names that an instance stores, whatever the classes and attributes are called."""

from pathlib import Path

from msgspec import inspect

from hpcflow.instance.journal import Record
from hpcflow.instance.layout import FORMAT
from hpcflow.instance.manifest import Manifest
from hpcflow.instance.messages import Message, Parcel, RunnerConfig


def stored_objects():
    """A line for each kind of JSON object: its tag if it has one, and its fields."""
    unread, seen = list(inspect.multi_type_info([Record, Message, Parcel, RunnerConfig, Manifest])), {}
    while unread:
        kind = unread.pop()
        if not isinstance(kind, inspect.StructType):
            unread += (
                getattr(kind, name) for name in ("type", "item_type", "value_type") if hasattr(kind, name)
            )
            unread += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
        elif kind.cls not in seen:
            seen[kind.cls] = " ".join([f"{kind.tag or '-'}:", *(field.encode_name for field in kind.fields)])
            unread += (field.type for field in kind.fields)
    return sorted(seen.values())


def test_a_change_to_what_is_stored_is_deliberate():
    """If a release has this format, a change needs the next one, with a migration and new recordings."""
    assert stored_objects() == Path(__file__).with_name(f"format-{FORMAT}.txt").read_text().splitlines()
