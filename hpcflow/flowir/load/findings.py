"""The errors and warnings of one load, so that the user gets them all at once."""

from __future__ import annotations

from typing import Any, NamedTuple

from hpcflow.util.errors import InputError, Problem

MAX_ERRORS = 100
MAX_WARNINGS = 20


class Located(NamedTuple):
    """A value from the user's files, with its "file:line" or option."""

    value: Any
    where: str


class PrintedScalar(Located):
    """A number or a boolean as text, which remembers the original."""

    original: object


def printed(value: object, where: str) -> PrintedScalar:
    item = PrintedScalar(str(value), where)
    item.original = value
    return item


def as_written(item: Located) -> object:
    """The value with its original type, which hooks and scripts that read variables rely on."""
    return item.original if isinstance(item, PrintedScalar) else item.value


class LoadFindings:
    """Collects errors and warnings, each once. Raises as soon as there are too many errors."""

    def __init__(self) -> None:
        self.errors: dict[Problem, None] = {}
        self.warnings: dict[str, None] = {}
        self.ignored: dict[str, None] = {}  # fields that are accepted, and not acted on

    def error(self, where: str, cause: str, fix: str = "") -> None:
        self.errors[Problem(cause, fix, where)] = None
        if len(self.errors) >= MAX_ERRORS:
            raise InputError(*self._in_order(), Problem(f"stopped looking after {MAX_ERRORS} errors."))

    def include(self, error: InputError) -> None:
        """Add the problems of an error that was raised elsewhere."""
        for problem in error.problems:
            self.error(problem.where, problem.cause, problem.fix)

    def warn(self, where: str, text: str) -> None:
        self.warnings[f"{where}: {text}"] = None

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError(*self._in_order())

    def all_warnings(self) -> list[str]:
        ignored = [f"these fields have no effect here: {', '.join(self.ignored)}."] if self.ignored else []
        shown = list(self.warnings)
        if len(shown) > MAX_WARNINGS:
            shown[MAX_WARNINGS:] = [f"and {len(shown) - MAX_WARNINGS:,} more warnings."]
        return shown + ignored

    def _in_order(self) -> list[Problem]:
        def position(problem: Problem) -> tuple[str, int]:
            file, _, line = problem.where.rpartition(":")
            return (file, int(line)) if line.isdecimal() else (problem.where, 0)

        return sorted(self.errors, key=position)
