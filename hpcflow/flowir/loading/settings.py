"""A component's fields as typed values."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from hpcflow.flowir.loading.document import Draft
from hpcflow.flowir.loading.fields import TYPES
from hpcflow.flowir.loading.findings import Located
from hpcflow.flowir.loading.variables import Scope, Unresolved
from hpcflow.flowir.text import REPLICA, Text, render
from hpcflow.util.errors import HpcflowError


class Settings:
    """A value that is wrong is reported and read as absent, so that the search for errors goes on."""

    def __init__(self, draft: Draft, scope: Scope) -> None:
        self.draft, self.scope = draft, scope
        self.sound = True

    def where(self, name: str) -> str:
        return self.draft.fields[name].where if name in self.draft.fields else self.draft.where

    def refuse(self, name: str, cause: str, fix: str = "") -> None:
        self.scope.scopes.findings.error(self.where(name), cause, fix)

    def text(self, name: str) -> Text:
        try:
            return self.scope.fill(self.draft.fields[name]) if name in self.draft.fields else ""
        except Unresolved:
            self.sound = False
            return ""

    def get(self, name: str, default: Any = None) -> Any:
        item = self.draft.fields.get(name)
        return default if item is None else self.typed(name, item, TYPES[name], default)

    def all(self, name: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        if name not in self.draft.fields:
            return default
        return tuple(
            filter(None, (self.typed(name, item, TYPES[name]) for item in self.draft.fields[name].value))
        )

    def variable(self, name: str, convert: Any, default: Any) -> Any:
        """One of the variables that the runtime itself reads."""
        item = self.scope.definition(name)
        return (
            default
            if item is None
            else self.typed(name, Located(f"%({name})s", item.where), convert, default)
        )

    def largest(self, name: str, replicas: int) -> Any:
        """A resource. The replicas of a component share one request, so it covers the most demanding."""
        text = self.text(name)
        if isinstance(text, str):
            return self.get(name)
        try:
            values = {render(text, {REPLICA: replica}) for replica in range(replicas)}
        except HpcflowError as error:
            self.refuse(name, str(error))
        except KeyError:
            self.refuse(name, f"{name} cannot depend on the iteration.")
        else:
            self.scope.scopes.findings.warn(self.where(name), f"every replica gets the largest {name}.")
            typed = (self.typed(name, Located(value, self.where(name)), TYPES[name], 0) for value in values)
            return max(typed)
        return None

    def typed(self, name: str, item: Located, convert: Any, default: Any = None) -> Any:
        with suppress(Unresolved):
            text = self.scope.fixed(item)
            try:
                return convert(text)
            except ValueError as error:
                if not text:
                    return default
                self.scope.scopes.findings.error(item.where, f"{name} cannot be {text!r}.", str(error))
        self.sound = False
        return default
