"""Tasks, as the engine is given them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Raw, Struct, json

from hpcflow.branching import payloads
from hpcflow.branching.scopes import Gate
from hpcflow.branching.terms import Template, Term, flatten
from hpcflow.graph.model import Group, Need
from hpcflow.graph.resources import Resources
from hpcflow.instance.migration import FINGERPRINTED_ENTRIES
from hpcflow.pytask.fingerprints import fingerprint_plain
from hpcflow.util.digest import digest
from hpcflow.util.errors import Problem

BESIDE_THE_HEAD = Resources(local=True, retries=0)
_ORDINARY = Resources()
# Past these, a folder under tree/ would leave its task too little of the longest path that Linux takes.
_MAX_PATH = 3000
_MAX_FOLDERS = 250


class Slot(NamedTuple):
    """A task's place in the workflow."""

    name: str
    subject: str  # how messages name it
    origin: str
    gate: Gate


class Function(NamedTuple):
    label: str
    digest: str
    term: Term | None  # if it is sent, and not looked up by its label


def call_group(
    slot: Slot,
    function: Function,
    arguments: Mapping[str, Term],
    resources: Resources | None,
    choice: Template | None = None,
    results: tuple[str, ...] | None = None,
) -> Group:
    """An ordinary task, a condition with its `choice`, or a generator with the names of its `results`."""
    entry = payloads.CALL if results is None else payloads.GENERATE
    operands, position = flatten(filter(None, [function.term, *arguments.values()]))
    call = payloads.Call(
        slot.subject,
        function.label,
        position[function.term] if function.term else None,
        {key: position[term] for key, term in arguments.items()},
        operands,
        choice.value if choice else None,
        results or (),
    )
    inputs = sorted((key, term.digest) for key, term in arguments.items())
    group = _group(slot, entry, call, (operand.task for operand in operands if operand.task))
    group.fingerprint = fingerprint_plain(
        (FINGERPRINTED_ENTRIES[entry], function.digest, inputs, choice and choice.digest, results)
    )
    group.kind = function.label
    group.resources = resources or _ORDINARY
    return group


def gather_group(slot: Slot, prefix: str, patterns: tuple[str, ...], tasks: Sequence[str]) -> Group:
    group = _group(slot, payloads.GATHER, payloads.Gathering(prefix, patterns), tasks)
    group.fingerprint = fingerprint_plain((FINGERPRINTED_ENTRIES[payloads.GATHER], tasks))
    group.kind = "gather"
    return group


def failing_group(slot: Slot, problems: Iterable[Problem], hidden: bool) -> Group:
    """A task that reports a mistake in the workflow, once control has really got that far."""
    message = "\n".join(map(str, problems))
    group = _group(slot, payloads.FAIL, payloads.Failure(message), ())
    group.fingerprint = digest(message.encode(errors="replace"))
    group.resources, group.hidden = BESIDE_THE_HEAD, hidden
    return group


def _group(slot: Slot, entry: str, payload: Struct, producers: Iterable[str]) -> Group:
    needs = [Need(task, output=payloads.RETURN) for task in dict.fromkeys(producers)]
    needs += [Need(task, control=True) for task in slot.gate]
    path = slot.name.encode()
    fits = len(path) <= _MAX_PATH and path.count(b"/") < _MAX_FOLDERS
    folder = f"tree/{slot.name}" if fits else f"deep/{digest(path)}"
    return Group(slot.name, entry, Raw(json.encode(payload)), folder, needs=tuple(needs), origin=slot.origin)
