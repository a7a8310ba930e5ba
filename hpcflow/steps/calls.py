"""Turns the call of a step class into a group for the engine."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct, json, msgpack

from hpcflow.graph.model import Group, Need
from hpcflow.graph.resources import Resources
from hpcflow.graph.values import END, Key, Value
from hpcflow.instance.blobs import blob_path, store_blob
from hpcflow.instance.files import stamp_of
from hpcflow.pytask.fingerprints import fingerprint, fingerprint_plain
from hpcflow.pytask.importing import is_importable
from hpcflow.pytask.paths import relative_to_instance
from hpcflow.pytask.pickling import PendingOutput, Unsendable, as_json, pack, unpack
from hpcflow.steps.config import config_digest
from hpcflow.steps.fields import Field, fields_of
from hpcflow.steps.naming import folder_of
from hpcflow.steps.package_copies import packages_digest
from hpcflow.steps.promise import PROMISES
from hpcflow.util.errors import did_you_mean

if TYPE_CHECKING:
    from hpcflow.steps.execution import Execution
    from hpcflow.steps.step import Step

STEP_ENTRY = "steps.step"
_SHORT = 200
_INT64 = 1 << 63


class Call(Struct, array_like=True, gc=False):
    """A step's payload."""

    step: str  # "module:class", or the blob of a class that cannot be imported
    name: str
    inputs: dict[str, int | float | bool | str | Key | Value | None]  # a key is a promise


decode_call = json.Decoder(Call).decode
_encode = json.Encoder().encode


class Template:
    """What all the calls of one step class have in common."""

    def __init__(self, root: str, step: type[Step]) -> None:
        self.root, self.step = root, step
        self.inputs = fields_of(step).inputs
        self.resources: Resources = _setting(step, "resources", Resources, Resources())
        self.cap: int = _setting(step, "max_running", int, 0)
        module = step.__module__
        self.kind = step.__qualname__ if module == "__main__" else f"{module}.{step.__qualname__}"
        self.reference = f"{module}:{step.__qualname__}" if is_importable(step) else _store(root, step)
        self.digest = fingerprint(step, root) + config_digest(root, step) + packages_digest(root, step)
        self.products = step._products_()
        code = getattr(step.execute, "__code__", None)
        own = code and not step.execute.__module__.startswith("hpcflow.")
        self.origin = f"{code.co_filename}:{code.co_firstlineno}" if code and own else ""
        # Such as a script that it runs. They count as input files.
        members = (member for base in step.__mro__ for member in vars(base).values())
        self.own_files = [os.path.abspath(each) for each in members if hasattr(type(each), "_is_file_")]
        self.digests: dict[bytes | str, str] = {}  # of packed inputs, by their bytes or blob

    def complete(self, given: dict[str, Any]) -> None:
        """Add the defaults to a call's inputs."""
        for name in given.keys() - self.inputs.keys():
            fix = did_you_mean(name, self.inputs, f"It takes: {', '.join(self.inputs) or 'nothing'}.")
            raise TypeError(f"{self.step.__name__}() has no input {name!r}. {fix}")
        for name, field in self.inputs.items():
            if given.setdefault(name, field.default) is ...:
                raise TypeError(f"{self.step.__name__}() is missing its required input {name!r}.")

    def group(
        self,
        full_name: str,
        name: str,
        given: Mapping[str, Any],
        resources: Resources | None,
        parent: Execution | None,
    ) -> Group:
        inputs: dict[str, Any] = {}
        marks: list[object] = [self.digest]
        keys: list[Key] = []
        files = parent.files if parent else []
        files[:] = self.own_files
        for attribute, field in self.inputs.items():
            mark = value = given[attribute]
            kind = type(value)
            if kind in PROMISES and type(value._sent_as_()) is PendingOutput:
                mark = value = value._key_
                keys.append(value)
            elif field.prepares or not (
                (kind is int and -_INT64 < value < _INT64)
                or (kind is str and len(value) < _SHORT and value.isascii())
                or (kind is float and value - value == 0)  # JSON has no infinity or NaN
                or kind is bool
                or value is None
            ):
                value = field.pack(self.root, full_name, value)
                keys += value.needs
                if 0 < len(value.data) < _SHORT and not value.needs:
                    value.json = as_json(given[attribute], _SHORT)  # for `view`
                mark = [self._digest(field, given[attribute], value)]
            inputs[attribute] = value
            marks.append(mark)
        return Group(
            full_name,
            STEP_ENTRY,
            Raw(_encode(Call(self.reference, name, inputs))),
            folder_of(full_name),
            needs=needs_of(keys, parent.products if parent else ()) if keys else (),
            resources=resources or self.resources,
            fingerprint=fingerprint_plain(marks),
            **_input_files(self.root, files) if files else {},
            kind=self.kind,
            cap=self.cap,
            spawns=self.step._spawns_,
            grows=True,
            relays=True,
            origin=self.origin,
        )

    def _digest(self, field: Field, obj: object, value: Value) -> str:
        """Equal bytes are equal objects, so what is passed to many children is walked once."""
        content = value.blob or value.data
        if content not in self.digests:
            if len(self.digests) > 256:
                self.digests.clear()
            self.digests[content] = fingerprint(field.sendable(obj), self.root)
        return self.digests[content]


template_of: Callable[..., Template] = lru_cache(maxsize=1024)(Template)


def _setting(step: type, name: str, kind: type, default: object) -> Any:
    value = getattr(step, name)
    if isinstance(value, Field):  # an input that happens to have the name
        return default
    if not isinstance(value, kind):
        raise TypeError(f"{step.__name__}.{name} must be {kind.__name__}, but is {type(value).__name__}.")
    return value


def needs_of(keys: Iterable[Key], products: Container[Key]) -> tuple[Need, ...]:
    needs = []
    for key in dict.fromkeys(keys):
        needs.append(Need(key[0], output=key[1]))
        if key in products:
            needs.append(Need(key[0]))
    return tuple(needs)


def _input_files(root: str, paths: Iterable[str]) -> dict[str, Any]:
    places = [relative_to_instance(root, path) for path in dict.fromkeys(paths)]
    return {"files": tuple(map(os.fsencode, places)), "stamp": stamp_of(places, root)}


def _store(root: str, step: type) -> str:
    try:
        return store_blob(root, [msgpack.encode(pack(root, step))])
    except Unsendable as error:
        raise TypeError(
            f"The step class {step.__name__} cannot be sent, because of something that it uses: {error}. "
            "Define it at the top level of a file."
        ) from None


@lru_cache(maxsize=1024)
def find_step(root: str, reference: str) -> Any:
    module, colon, name = reference.partition(":")
    if not colon:
        with open(blob_path(root, reference), "rb") as file:
            return unpack(root, msgpack.decode(file.read(), type=Value))
    __import__(module)
    found = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part)
    return found


def create_chore(parent: Execution, entry: str, work: object, tolerant: bool = False) -> str:
    """Have `entry` do a little hidden work beside the head, once the promises in `work` have values.

    It is named after what it does, so that an update which adds others leaves it alone.
    """
    parent.files.clear()
    value, mark = pack(parent.root, work), fingerprint(work, parent.root)
    kind = entry.partition(".")[2]
    name = f"{parent.ctx.name}.{kind}#{mark[:12]}"
    if name in parent.chores:
        return name
    parent.chores.add(name)
    if tolerant:
        ends = dict.fromkeys((producer, END) for producer, _ in value.needs)
        needs = tuple(Need(key[0], output=key[1], tolerant=True) for key in (*value.needs, *ends))
    else:
        needs = needs_of(value.needs, parent.products)
    parent.create(
        Group(
            name,
            entry,
            Raw(_encode(value)),
            folder_of(name),
            needs=needs,
            resources=Resources(local=True),
            fingerprint=mark,
            **_input_files(parent.root, parent.files),
            kind=kind,
            hidden=True,
        )
    )
    return name


def chore_of(execution: Execution) -> Value:
    return json.decode(execution.ctx.group.payload, type=Value)
