"""What a written reference points to."""

from __future__ import annotations

import re
from typing import NamedTuple

from hpcflow.flowir.loading.document import Draft, Import
from hpcflow.flowir.loading.files import FIXED_FOLDERS
from hpcflow.flowir.loading.findings import Located
from hpcflow.flowir.loading.variables import Scope, Scopes
from hpcflow.flowir.recipe import STAGED, SUBSTITUTED
from hpcflow.flowir.text import Text, head, joined, without_head
from hpcflow.util.errors import did_you_mean

_PRODUCER = re.compile(r"(?:stage(\d{1,6})\.)?([^/]*)(/*)")
_METHODS = (*SUBSTITUTED, *STAGED)


class Target(NamedTuple):
    method: str
    producer: Draft | None
    path: Text
    spellings: list[Text]
    written: Located
    rebound: bool = False
    later: Target | None = None


class Targets:
    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes
        self.drafts: dict[tuple[int, str], Draft] = {}
        for draft in scopes.document.drafts:
            first = self.drafts.setdefault((draft.stage, draft.name), draft)
            if first is not draft:
                cause = f"{draft.id} is defined twice: also at {first.where}."
                scopes.findings.error(draft.where, cause, "Rename one, or move it to another stage.")
            if re.search(r"[/:#\s]|%\(|^\.|@repeat$", draft.name) or len(draft.name.encode()) > 200:
                fix = "Use up to 200 letters, digits, '-', '_' and '.'."
                scopes.findings.error(draft.where, f"{draft.name!r} cannot be a component's name.", fix)

    def resolve(self, item: Located, scope: Scope, stage: int, source: Import | None = None) -> Target:
        """Read a reference that is written in `stage`, inside the document `source` if there is one."""
        body, method = self._split(item, scope.fill(item))
        match = _PRODUCER.match(head(body))
        assert match
        prefix, name, slash = match.groups()
        path = _without_last_slash(without_head(body, match.end()))
        if path and not slash:
            cause = f"the producer in {item.value!r} cannot depend on the replica or the iteration."
            raise self.scopes.refuse(item.where, cause, "Name it plainly: replica i reads its replica i.")
        if source and not prefix and name in source.bindings:
            return self._bound(Target(method, None, path, [body], item, rebound=True), name, source)
        if not prefix and self._is_folder(head(body), stage, item.where):
            if method.startswith("loop"):
                raise self.scopes.refuse(
                    item.where, f"{item.value!r} does not name a component of a DoWhile."
                )
            return Target(method, None, _without_last_slash(body), [body], item)
        offset = source.stage if source else 0
        number = int(prefix) + offset if prefix else stage
        producer = self.drafts.get((number, name))
        if producer is None:
            cause = (
                f"{item.value!r} refers to stage{number}.{name}, and there is no such component or folder."
            )
            raise self.scopes.refuse(item.where, cause, self._advice(number, name))
        if method.startswith("loop") and not producer.loop:
            fix = f"Use :{method.removeprefix('loop')}."
            raise self.scopes.refuse(item.where, f"{producer.id} is not in a DoWhile.", fix)
        spellings = [body]
        if not prefix:
            spellings.append(joined(f"stage{number - offset}.", body))
        elif number == stage and name not in FIXED_FOLDERS:
            spellings.append(without_head(body, match.start(2)))
        return Target(method, producer, path, spellings, item, rebound=source is not None)

    def _is_folder(self, path: str, stage: int, where: str) -> bool:
        name = path.partition("/")[0]
        if not self.scopes.files.holds(path):
            return False
        if (stage, name) not in self.drafts or name in FIXED_FOLDERS:
            return True
        self.scopes.findings.warn(where, f"{name!r} is also a folder. As in ST4SD, this means the component.")
        return False

    def _split(self, item: Located, text: Text) -> tuple[Text, str]:
        last = text if isinstance(text, str) else text[-1]
        rest, colon, method = (last if isinstance(last, str) else "").strip().rpartition(":")
        body = rest if isinstance(text, str) else joined(text[:-1], rest)
        if not (colon and body and method in _METHODS):
            form = f"Write [stageN.]producer[/path]:method, with one of {', '.join(_METHODS)}."
            fix = did_you_mean(method, _METHODS, form) if colon and body else form
            raise self.scopes.refuse(item.where, f"{item.value!r} is not a reference.", fix)
        return body, method

    def _bound(self, use: Target, name: str, source: Import) -> Target:
        def through(binding: Located, inside: Import | None) -> Target:
            target = self.resolve(binding, self.scopes.stage(source.stage), source.stage, inside)
            if target.method != use.method:
                cause = f"the binding {name!r} has the type {target.method}, but is used with :{use.method}."
                raise self.scopes.refuse(use.written.where, cause, f"Write {name}:{target.method}.")
            path = joined(target.path, "/" if target.path and use.path else "", use.path)
            return use._replace(producer=target.producer, path=path)

        first = through(source.bindings[name], None)
        if name not in source.loop_bindings:
            return first
        # A loop binding may have the name of the component that it points to.
        binding = source.loop_bindings[name]
        if not re.match(r"stage\d+\.", binding.value):
            binding = Located(f"stage0.{binding.value}", binding.where)
        later = through(binding, source)
        if not later.producer or later.producer.source is not source:
            raise self.scopes.refuse(binding.where, "a loop binding must refer to a component of its loop.")
        return first._replace(later=later)

    def _advice(self, stage: int, name: str) -> str:
        for draft in self.drafts.values():
            if draft.name == name:
                return f"Did you mean {draft.id!r}?"
        if (stage, base := name.rstrip("0123456789")) in self.drafts:
            return f"Did you mean {base!r}? A reference names a component, never one of its replicas."
        known = [draft.name for draft in self.drafts.values() if draft.stage == stage]
        return did_you_mean(name, [*known, *self.scopes.files.folders], "Define it, or remove the reference.")


def _without_last_slash(path: Text) -> Text:
    return path.rstrip("/") if isinstance(path, str) else path
