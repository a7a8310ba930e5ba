"""Text, such as that of `--set NAME=VALUE`, to a value and back, for all front ends.

The values reach fingerprints, so text that is accepted must go on giving the same value of the same type.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from enum import Enum
from types import NoneType
from typing import Any

from msgspec import DecodeError, json

from hpcflow.graph.model import NULL
from hpcflow.util.errors import InputError, Problem

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_BOOL_OR_NUMBER = r"True|False|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?"


def parse_as(kind: Any, text: str) -> Any:
    """The instance of a class that `text` spells. Raises ValueError, or whatever the class raises."""
    if kind is bool:
        if (truth := _TRUTH.get(text.strip().lower())) is None:
            raise ValueError(f"{text!r} is neither true nor false.")
        return truth
    if kind is NoneType:
        return {"null": None}[text]
    if kind is bytes:
        return os.fsencode(text)
    if issubclass(kind, Enum):
        by_value = {str(member.value): member for member in kind}
        return {**by_value, **kind.__members__}[text]
    return getattr(kind, "fromisoformat", kind)(text)


def parse_like(present: object, text: str, parse_other: Callable[[str], object]) -> object:
    """The value that replaces `present`. A string, bool or path is replaced by one of its own type.

    For any other, `parse_other` reads the text, in the language in which `present` was written.
    """
    if isinstance(present, str):
        return text
    if isinstance(present, bool):
        return parse_as(bool, text)
    if hasattr(type(present), "joinpath"):
        return parse_as(type(present), text).absolute()
    return parse_other(text)


def parse_literal(text: str) -> object:
    """JSON or a Python literal, or else the text itself."""
    with contextlib.suppress(DecodeError):
        return json.decode(text)
    import ast

    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text.strip())
    return text


def parse_exact(text: str) -> object:
    """The bool or number that prints as exactly this text, or else the text itself. So 1.10 stays text."""
    value = parse_literal(text) if re.fullmatch(_BOOL_OR_NUMBER, text) else text
    return value if str(value) == text else text


def setting_text(name: str, value: object) -> str:
    """A value as it would be given to `--set`. Raises InputError if no text can stand for it."""
    from hpcflow.pytask.pickling import as_json  # slow to import, and FlowIR needs it only here

    if isinstance(value, str | float):
        return str(value)
    if (text := as_json(value)) == NULL and value is not None:
        fix = "Give text, a number, a path, or a list or dict of those."
        raise InputError(Problem(f"a variable cannot be a {type(value).__name__}.", fix, name))
    plain = json.decode(text)
    return plain if isinstance(plain, str) else bytes(text).decode()
