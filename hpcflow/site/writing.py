"""A Site as the text of a site file."""

from __future__ import annotations

from typing import Annotated, Any, get_args, get_origin

import msgspec
import yaml

from hpcflow.site.backend_keys import declared_keys, file_keys
from hpcflow.site.model import UNITS, Site
from hpcflow.util.errors import InputError, Problem
from hpcflow.util.units import GIB, MIB


def site_text(site: Site) -> str:
    """What the site states, as a file that reads back to the same site."""
    return "".join(key_texts(site).values())


def key_texts(site: Site) -> dict[str, str]:
    """The YAML for each top-level key that the site states."""
    declared = declared_keys(site.backend)

    def stated(struct: msgspec.Struct) -> dict[str, Any]:
        values = {}
        for key, field in file_keys(type(struct), declared, site.backend).items():
            default = field.default_factory() if callable(field.default_factory) else field.default
            if field.name in struct.__struct_fields__:
                value = getattr(struct, field.name)
            elif key in (added := getattr(struct, "backend_keys", {})):
                try:
                    value = msgspec.convert(added[key], field.type)
                except msgspec.ValidationError as error:  # reading checks only the chosen backend's keys
                    raise InputError(Problem(f"{key}: {error}", "Correct it in the site file.")) from None
            else:
                continue
            # A file's other keys can imply a backend, so it is always stated.
            if value != default or (struct is site and key == "backend"):
                values[key] = plain(value, field.type)
        return values

    def plain(value: object, kind: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            return stated(value)
        if isinstance(value, dict):
            return {key: plain(item, kind) for key, item in value.items()}
        if isinstance(value, (tuple, list)):
            return [plain(item, kind) for item in value]
        if isinstance(value, (int, float)) and (unit := _unit_of(kind)):
            return _size(value) if unit == "megabytes" else _time(value)
        return value

    return {key: _dump(key, value) for key, value in stated(site).items()}


def _unit_of(kind: Any) -> str:
    """The unit of a time or a size, or of those in a collection. Empty for any other type."""
    arguments = get_args(kind)
    if get_origin(kind) is Annotated and arguments[1] in UNITS:
        return str(arguments[1])
    return next(filter(None, map(_unit_of, arguments)), "")


def _dump(key: str, value: Any) -> str:
    nested = isinstance(value, dict) and any(isinstance(item, (dict, list)) for item in value.values())
    style = None if nested else False
    return yaml.safe_dump(
        {key: value}, sort_keys=False, default_flow_style=style, allow_unicode=True, width=110
    )


def _size(size: float) -> str:
    return f"{size / GIB:.0f}G" if size % GIB == 0 else f"{size / MIB:.12g}M"


def _time(seconds: float) -> str:
    unit, scale = next((pair for pair in (("h", 3600), ("m", 60)) if seconds % pair[1] == 0), ("s", 1))
    return f"{seconds / scale:.12g}{unit}"
