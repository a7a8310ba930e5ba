"""Reading a site file, and those that it extends, into a Site. Every mistake is reported at once."""

from __future__ import annotations

import linecache
import math
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from hpcflow.site.loading import find_site
from hpcflow.site.model import NOT_IN_FILES, Limits, Options, Partition, Renamed, Site, TaskRule, Timing
from hpcflow.site.options import check_option
from hpcflow.util.errors import InputError, Problem, did_you_mean
from hpcflow.util.units import MIB, parse_size, parse_time
from hpcflow.yaml.source import Map, Seq, read_yaml

MAX_EXTENDS = 20
MAX_NUMBER = 10**18
_UNLIMITED = ("unlimited", "infinite", "none")
_NEVER_ZERO = ("file_operations", "poll", "soonest_poll", "heartbeat", "silence", "command")
_BACKENDS = ("fork", "slurm", "dask")
_SLURM_KEYS = {"account", "qos", "partition", "partitions", "profiles", "sbatch", "slurm"}
# Where a key belongs, for one that is written in the wrong place.
_HOMES = {"limits": Limits, "timing": Timing, "partitions: NAME": Partition}


def read_site(path: str) -> Site:
    reader = _Reader()
    data = reader.file(path, ())
    if not reader.problems:
        if "dask" in data:
            data.setdefault("backend", "dask")
        elif _SLURM_KEYS & data.keys():
            data.setdefault("backend", "slurm")
        site = msgspec.convert(data, Site)
        reader.check_references(site)
    if reader.problems:
        raise InputError(*reader.problems)
    site.python = os.path.expandvars(os.path.expanduser(site.python))
    return site


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            below = merged.get(key)
            merged[key] = _merge(below if isinstance(below, dict) else {}, value)
        elif key == "setup" and isinstance(value, list):
            merged[key] = merged.get(key, []) + value
        else:
            merged[key] = value
    return merged


class _Mistake(Exception):
    """Its arguments are a cause and a fix."""


class _Reader:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.places: dict[tuple[str, ...], str] = {}  # the "file:line" of each key that was read

    def file(self, path: str, extended_by: tuple[str, ...]) -> dict[str, Any]:
        document = read_yaml(path, times_as_text=True)
        if document is None:
            document = Map(path)
        if not isinstance(document, Map):
            fix = "Write `key: value` lines, such as `backend: slurm`."
            raise InputError(Problem("a site file must hold keys and values.", fix, f"{path}:1"))
        base: dict[str, Any] = {}
        where, chain = document.where("extends"), (*extended_by, os.path.realpath(path))
        if parent := self.value(str, document.pop("extends", None), ("extends",), where):
            parent = find_site(parent, where, path)
            if os.path.realpath(parent) in chain or len(chain) > MAX_EXTENDS:
                cause = f"`extends` leads in a circle, or through more than {MAX_EXTENDS} files."
                raise InputError(Problem(cause, "Remove this line.", where))
            base = self.file(parent, chain)
        name = os.path.splitext(os.path.basename(path))[0]
        return _merge({**base, "name": name}, self.struct(Site, document, ()))

    def value(self, kind: Any, value: object, keys: tuple[str, ...], where: str) -> Any:
        """Plain data of the given type, or None if the value is empty or wrong."""
        self.places[keys] = where
        try:
            return None if value is None else self.convert(kind, value, keys, where)
        except _Mistake as mistake:
            cause, fix = mistake.args
            self.problems.append(Problem(f"{'.'.join(keys)}: {cause}", fix, where))
            return None

    def convert(self, kind: Any, value: object, keys: tuple[str, ...], where: str) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is Any:
            return _plain(value)
        if kind == Options:
            return self.options(_mapping(value, "mail-type: FAIL"), keys)
        if origin is UnionType:
            return self.convert(next(part for part in arguments if part is not NoneType), value, keys, where)
        if origin is dict:
            return self.entries(arguments[1], value, keys, where)
        if origin in (tuple, Sequence):
            if not isinstance(value, Seq):
                return [self.convert(arguments[0], value, keys, where)]
            items = (self.value(arguments[0], item, keys, value.where(i)) for i, item in enumerate(value))
            return [
                _merge({}, item) if isinstance(item, dict) else item for item in items if item is not None
            ]
        if origin is Literal:
            if value not in arguments:
                fix = did_you_mean(str(value), arguments, f"Choose one of: {', '.join(arguments)}.")
                raise _Mistake(f"{value!r} is not a choice.", fix)
            return value
        if kind is TaskRule and isinstance(value, str):
            self.places[(*keys, "profile")] = where
            return {"profile": value}
        if origin is None and issubclass(kind, msgspec.Struct):
            return self.struct(kind, _mapping(value, f"{kind.__struct_fields__[0]}: ..."), keys)
        result = _amount(value, arguments[1]) if origin is Annotated else _scalar(kind, value, where)
        if result == 0 and keys[-1] in _NEVER_ZERO:
            raise _Mistake("must be above zero.", "Raise it, or remove the line.")
        return result

    def struct(self, kind: type[msgspec.Struct], source: Map, keys: tuple[str, ...]) -> dict[str, Any]:
        fields = {f.name: f.type for f in msgspec.structs.fields(kind) if f.name not in NOT_IN_FILES}
        data = {}
        for key, value in source.items():
            if key in fields:
                # A heading whose lines are all commented out removes nothing.
                if value is not None or not _is_heading(fields[key]):
                    data[key] = self.value(fields[key], value, (*keys, key), source.where(key))
            else:
                place = f" under {'.'.join(keys)}" if keys else ""
                fix = _fix_for_key(str(key), [*fields, *["extends"] * (not keys)], kind)
                self.problems.append(Problem(f"unknown key {key!r}{place}.", fix, source.where(key)))
        return data

    def entries(self, kind: Any, value: object, keys: tuple[str, ...], where: str) -> dict[str, Any]:
        if kind is Partition and isinstance(value, Seq) and all(isinstance(name, str) for name in value):
            return {name: {} for name in value}
        source = _mapping(value, "NAME: ...")
        entries = {
            str(key): self.value(kind, item, (*keys, str(key)), source.where(key))
            for key, item in source.items()
        }
        # A partition's name alone lists it, and leaves the rest to the cluster.
        return {key: item or {} for key, item in entries.items()} if kind is Partition else entries

    def options(self, source: Map, keys: tuple[str, ...]) -> dict[str, Any]:
        options = {}
        for key, value in source.items():
            name, where = str(key).removeprefix("--"), source.where(key)
            if value is None:
                fix = "Give it a value, or `true` for a bare flag, or `false` to omit it."
                self.problems.append(Problem(f"the sbatch option {name!r} has no value.", fix, where))
                continue
            kind = Renamed if isinstance(value, Map) else bool if isinstance(value, bool) else str
            options[name] = setting = self.value(kind, value, (*keys, name), where)
            if isinstance(setting, dict):
                setting["rename"] = (setting.get("rename") or "").removeprefix("--")
                setting = Renamed(setting["rename"])
            if setting is not None and (problem := check_option(name, setting)):
                self.problems.append(problem._replace(where=where))
        return options

    def check_references(self, site: Site) -> None:
        if not (site.backend.isidentifier() and find_spec(f"hpcflow_{site.backend}")):
            fix = did_you_mean(site.backend.lower(), _BACKENDS, f"Choose one of: {', '.join(_BACKENDS)}.")
            where = self.places.get(("backend",), "")
            self.problems.append(Problem(f"there is no backend named {site.backend!r}.", fix, where))
        known = [*site.profiles, *site.partitions]
        for pattern, rule in site.tasks.items():
            # A name that the file lacks may still be one of the cluster's partitions.
            if rule.profile and rule.profile not in known and (fix := did_you_mean(rule.profile, known)):
                fix += " If it is another partition, list it under `partitions`."
                where = self.places["tasks", pattern, "profile"]
                self.problems.append(Problem(f"there is no profile {rule.profile!r}.", fix, where))
        for heading, queues in (("partitions", site.partitions), ("profiles", site.profiles)):
            for name, queue in queues.items():
                for low, high in (("min_time", "max_time"), ("min_nodes", "max_nodes")):
                    if 0 < getattr(queue, high) < getattr(queue, low):
                        where = self.places[heading, name, low]
                        self.problems.append(Problem(f"{low} is above {high}.", "Lower it.", where))


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _is_heading(kind: Any) -> bool:
    return get_origin(kind) is dict or hasattr(kind, "__struct_fields__")


def _fix_for_key(key: str, known: list[str], inside: type) -> str:
    spelled = key.lower().replace("-", "_").replace(" ", "_")
    if spelled not in known:
        if inside in (Site, Partition) and spelled in ("cores", "cpus", "memory", "gpus"):
            return "A node's size goes under a partition's `nodes`, as in `nodes: {cores: 64, memory: 250G}`."
        for heading, home in _HOMES.items():
            if inside is Site and spelled in home.__struct_fields__:
                return f"It belongs under `{heading}:`, indented."
    return did_you_mean(spelled, known, f"The keys here are: {', '.join(known)}.")


def _mapping(value: object, example: str) -> Map:
    if not isinstance(value, Map):
        raise _Mistake("must hold keys and values.", f"Put indented lines below it, such as `{example}`.")
    return value


def _scalar(kind: type, value: object, where: str) -> object:
    if kind is bool:
        if not isinstance(value, bool):
            raise _Mistake(
                f"{value!r} is neither true nor false.", "Write `true` or `false`, without quotes."
            )
        return value
    if kind is int:
        text = str(value).strip().lower()
        if text in _UNLIMITED:
            return 0
        if not re.fullmatch(r"[0-9]{1,18}", text) or not _as_written(value, where):
            raise _Mistake("must be a whole number of zero or more.", "Write plain digits, like 64.")
        return int(text)
    if isinstance(value, (bool, Map, Seq)) or not _as_written(value, where) or "\0" in str(value):
        raise _Mistake("must be text.", "Put quotes around the value.")
    return str(value)


def _as_written(value: object, where: str) -> bool:
    """Whether a value is what the user typed. YAML reads the account 0123 as 83, and 3.10 as 3.1."""
    if isinstance(value, str):
        return True
    file, _, line = where.rpartition(":")
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file)[int(line) - 1 : int(line) + 1])
    changed = re.search(r"[\s:\[,](0\w+|\d+\.\d*0)\b", text)
    return not changed or bool(re.search(rf"(?<![\w.]){re.escape(str(value))}(?![\w.])", text))


def _amount(value: object, bare_unit: str) -> float:
    """A time in seconds, or a size in bytes."""
    text = str(value).strip()
    if text.lower() in _UNLIMITED:
        return 0
    try:
        if re.fullmatch(r"\d+(\.\d+)?", text):
            amount = float(text) * {"seconds": 1, "minutes": 60, "megabytes": MIB}[bare_unit]
        else:
            amount = parse_size(text) if bare_unit == "megabytes" else parse_time(text)
    except ValueError as error:
        cause, _, fix = str(error).rpartition(": ")
        raise _Mistake(f"{cause}.", f"{fix[0].upper()}{fix[1:]}.") from None
    except OverflowError:
        amount = math.inf
    if amount > MAX_NUMBER:
        raise _Mistake("is too large.", "Write `unlimited` for no limit.")
    return int(amount) if bare_unit == "megabytes" else amount
