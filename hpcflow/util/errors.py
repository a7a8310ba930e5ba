"""Errors that reach the user as a message, never as a traceback."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Problem(NamedTuple):
    """One mistake in the user's input."""

    cause: str
    fix: str = ""
    where: str = ""  # "file:line", or the option that holds the mistake

    def __str__(self) -> str:
        text = f"{self.where}: {self.cause}" if self.where else self.cause
        return f"{text}\n  {self.fix}" if self.fix else text


class HpcflowError(Exception):
    """Something went wrong that the user can act on."""

    exit_code = 1


class InputError(HpcflowError):
    """Bad input, found before anything was started."""

    exit_code = 2

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """The fix for a mistyped name."""
    import difflib

    close = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else otherwise
