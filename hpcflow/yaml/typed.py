"""Checking YAML data against Python types, such as msgspec Structs, with a file and line for each mistake."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from hpcflow.util.errors import Problem, did_you_mean
from hpcflow.yaml.source import Map, Seq

Keys = tuple[str, ...]  # the path from the top of a document to a value


class WrongValue(Exception):
    """A value does not fit its type. `TypedReader.read` adds where the value is."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


class TypedReader:
    """Turns YAML into plain data that `msgspec.convert` accepts, and collects every mistake on the way.

    It knows bool, int (zero or more), str, Literal, Any, `T | None`, lists, dicts and Structs.
    `Annotated[T, function]` is read by `function(reader, value, keys, where)`.
    """

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.places: dict[Keys, str] = {}  # the "file:line" of each key that was read

    def read(self, kind: Any, value: object, keys: Keys, where: str) -> Any:
        """Plain data of the type `kind`, or None if the value is empty or wrong."""
        self.places[keys] = where
        try:
            return None if value is None else self.convert(kind, value, keys, where)
        except WrongValue as wrong:
            self.problems.append(Problem(f"{'.'.join(keys)}: {wrong.cause}", wrong.fix, where))
            return None

    def convert(self, kind: Any, value: object, keys: Keys, where: str) -> Any:
        """As `read`, but raises WrongValue. A subclass can add types here."""
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is Any:
            return _untyped(value)
        if origin is Annotated:
            return arguments[1](self, value, keys, where)
        if origin in (UnionType, Union):
            return self.convert(next(part for part in arguments if part is not NoneType), value, keys, where)
        if origin is dict:
            source = self.mapping(value, "NAME: ...")
            return {
                str(key): self.read(arguments[1], item, (*keys, str(key)), source.where(key))
                for key, item in source.items()
            }
        if origin in (tuple, list, Sequence):
            if not isinstance(value, Seq):
                return [self.convert(arguments[0], value, keys, where)]
            items = (self.read(arguments[0], item, keys, value.where(i)) for i, item in enumerate(value))
            return [item for item in items if item is not None]
        if origin is Literal:
            if value not in arguments:
                fix = did_you_mean(str(value), arguments, f"Choose one of: {', '.join(arguments)}.")
                raise WrongValue(f"{value!r} is not a choice.", fix)
            return value
        if issubclass(kind, msgspec.Struct):
            return self._struct(kind, self.mapping(value, f"{kind.__struct_fields__[0]}: ..."), keys)
        return _scalar(kind, value, where)

    def mapping(self, value: object, example: str) -> Map:
        """`value`, which must be a mapping. `example` is a line that it could hold."""
        if not isinstance(value, Map):
            fix = f"Put indented lines below it, such as `{example}`."
            raise WrongValue("must hold keys and values.", fix)
        return value

    def key_types(self, kind: type[msgspec.Struct], source: Map) -> dict[str, Any]:
        """The keys that the mapping `source` may have in order to be a `kind`, each with its type."""
        return field_types(kind)

    def fix_for_key(self, key: str, known: list[str], kind: type[msgspec.Struct]) -> str:
        """The advice for a key that `kind` does not have. The key comes in lower case, with underscores."""
        return did_you_mean(key, known, f"The keys here are: {', '.join(known)}.")

    def _struct(self, kind: type[msgspec.Struct], source: Map, keys: Keys) -> dict[str, Any]:
        types = self.key_types(kind, source)
        data = {}
        for key, value in source.items():
            if key not in types:
                place = f" under {'.'.join(keys)}" if keys else ""
                fix = self.fix_for_key(re.sub("[- ]", "_", str(key).lower()), list(types), kind)
                self.problems.append(Problem(f"unknown key {key!r}{place}.", fix, source.where(key)))
            # A heading whose lines are all commented out counts as absent, and not as `null`.
            elif value is not None or not _is_heading(types[key]):
                data[key] = self.read(types[key], value, (*keys, key), source.where(key))
        return data


def field_types(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}


def _untyped(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _untyped(item) for key, item in value.items()}
    return list(map(_untyped, value)) if isinstance(value, list) else value


def _is_heading(kind: Any) -> bool:
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    return get_origin(kind) is dict or hasattr(kind, "__struct_fields__")


def _scalar(kind: type, value: object, where: str) -> object:
    if kind is bool:
        if not isinstance(value, bool):
            fix = "Write `true` or `false`, without quotes."
            raise WrongValue(f"{value!r} is neither true nor false.", fix)
        return value
    if kind is int:
        text = str(value).strip()
        if not re.fullmatch(r"[0-9]{1,18}", text) or not _is_as_written(value, where):
            raise WrongValue("must be a whole number of zero or more.", "Write plain digits, like 64.")
        return int(text)
    if isinstance(value, (bool, Map, Seq)) or not _is_as_written(value, where) or "\0" in str(value):
        raise WrongValue("must be text.", "Put quotes around the value.")
    return str(value)


def _is_as_written(value: object, where: str) -> bool:
    """Whether a value is what the user typed. YAML reads the account 0123 as 83, and 3.10 as 3.1."""
    if isinstance(value, str):
        return True
    file, _, line = where.rpartition(":")
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file)[int(line) - 1 : int(line) + 1])
    changed = re.search(r"[\s:\[,](0\w+|\d+\.\d*0)\b", text)
    return not changed or bool(re.search(rf"(?<![\w.]){re.escape(str(value))}(?![\w.])", text))
