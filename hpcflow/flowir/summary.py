"""What the instance keeps of its package, for reporting results."""

from __future__ import annotations

import os
from typing import Any

import msgspec
from msgspec import Struct

from hpcflow.flowir.recipe import Address, Reference, address
from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout


class KeyOutput(Struct):
    name: str
    reference: Reference
    replica: int | None
    description: str
    type: str
    earlier_stages: list[int] = []  # where to look, last first, if its own stage has not made it

    def path(self, root: str, lengths: dict[str, int]) -> str:
        """Its place in the instance, given the lengths of the loops."""
        reference = self.reference
        file = reference.file({})
        if not reference.producer:
            return file
        *_, producer = reference.producers(self.replica or 0, None, lengths)
        earlier = (address(stage, reference.producer) for stage in reversed(self.earlier_stages))
        paths = [f"{each.folder}/{file}".rstrip("/") for each in (producer, *earlier)]
        return next((path for path in paths if os.path.exists(f"{root}/{path}")), paths[0])


class Summary(Struct):
    run_id: str
    created: float
    outputs: list[KeyOutput]
    stage_weights: list[float]
    leaves: list[str]  # the groups of the last stage that have no consumers; for a loop, its driver


class Extraction(Struct):
    """One of the interface's methods: a hook, or else a CSV file."""

    name: str
    paths: list[str]
    key_output: KeyOutput | None
    hooked: bool
    options: dict[str, Any]


class Interface(Struct):
    """The payload of the two tasks that read input ids and properties."""

    own: Address
    inputs: Extraction
    additional_data: bool
    properties: list[Extraction]
    variables: dict[str, Any]


class StageWatch(Struct):
    """The payload of the task that asks hooks/status.py."""

    own: Address
    stages: list[list[str]]  # the groups of each


STAGE_WATCH = Address("status-hook", "output/status-hook")


def records_of(root: str) -> str:
    """The front end's private folder. Each file in its `notes` and `loops` has one task as its writer."""
    return f"{Layout(root).workflow}/flowir"


def read_summary(root: str) -> Summary:
    with open(f"{records_of(root)}/summary.json", "rb") as file:
        return msgspec.json.decode(file.read(), type=Summary)


def write_summary(root: str, summary: Summary) -> None:
    os.makedirs(Layout(root).private, 0o700, exist_ok=True)
    for folder in ("notes", "loops"):
        os.makedirs(f"{records_of(root)}/{folder}", exist_ok=True)
    write_whole(f"{records_of(root)}/summary.json", [msgspec.json.encode(summary)])


def leave_note(root: str, task: str, text: str) -> None:
    """Tell the user, when the run ends, of trouble that did not fail a task."""
    write_whole(f"{records_of(root)}/notes/{task[-100:]}", [os.fsencode(text)])


def take_notes(root: str) -> list[str]:
    notes = []
    for name, content in _read_all(f"{records_of(root)}/notes").items():
        notes.append(os.fsdecode(content))
        os.unlink(f"{records_of(root)}/notes/{name}")
    return notes


def record_loop(root: str, name: str, iterations: int) -> None:
    write_whole(f"{records_of(root)}/loops/{name}", [b"%d" % iterations])


def loop_lengths(root: str) -> dict[str, int]:
    """Of the loops that have ended."""
    return {name: int(content) for name, content in _read_all(f"{records_of(root)}/loops").items()}


def _read_all(folder: str) -> dict[str, bytes]:
    contents = {}
    for name in sorted(os.listdir(folder)):
        if not name.startswith("."):
            with open(f"{folder}/{name}", "rb") as file:
                contents[name] = file.read()
    return contents
