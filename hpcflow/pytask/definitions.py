"""Which of the user's source a function or class depends on.

That is the top-level statement that defines it, those that define any name in it, and so on through the
copied modules; and each statement of those modules that may change anything, such as a bare call.
Comments, layout and docstrings do not count, nor do the definition's own `resources`. The source is
read rather than the live objects, which change as tasks run.
"""

from __future__ import annotations

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from hpcflow.pytask.importing import Code, active_code
from hpcflow.pytask.main_guard import DEFINITIONS, is_main_guard

if TYPE_CHECKING:
    from dis import Instruction

_ALL = "*"
_Dotted = tuple[str, ...]


class Reach(NamedTuple):
    digest: str
    names: frozenset[_Dotted]


def reach(definition: object) -> Reach | None:
    """What an importable function, class or module depends on. None if it is not the user's."""
    code = active_code()
    if not code:
        return None
    places = (_place(each) for each in getattr(definition, "__mro__", [definition]))
    own = frozenset(place for place in places if place[0] in code.sources.files)
    return _reach(code, own) if own else None


def imported_by(instructions: Iterable[Instruction]) -> str:
    """The digest of the user's modules that a function with no source imports as it runs."""
    code, names, module = active_code(), set(), ""
    for instruction in instructions:
        if instruction.opname == "IMPORT_NAME":
            names.add(module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            names.add(f"{module}.{instruction.argval}")
    paths = set(filter(None, map(code.sources.find_module, names))) if code else ()
    return _reach(code, frozenset((path, _ALL) for path in paths)).digest if code and paths else ""


def _place(definition: object) -> tuple[str, str]:
    whole = isinstance(definition, ModuleType)
    module = definition if whole else sys.modules.get(definition.__module__)
    file = getattr(module, "__file__", None) or ""
    code = active_code()
    path = code.sources.script if code and code.script is module else os.path.abspath(file)
    return path, _ALL if whole else getattr(definition, "__qualname__", _ALL).partition(".")[0]


@lru_cache(maxsize=4096)
def _reach(code: Code, own: frozenset[tuple[str, str]]) -> Reach:
    wanted: list[tuple[str, _Dotted]] = [(path, (name,)) for path, name in own]
    asked: set[tuple[str, _Dotted]] = set()
    taken: dict[str, dict[int, _Statement]] = {}
    while wanted:
        if (question := wanted.pop()) in asked:
            continue
        asked.add(question)
        path, dotted = question
        module = _module(code, path)
        wanted += module.follow(dotted)
        indexes = (
            module.defining(dotted[0]) if path in taken else [*module.defining(dotted[0]), *module.effects]
        )
        statements = taken.setdefault(path, {})
        for index in set(indexes) - statements.keys():
            node = module.body[index]
            is_own = (path, getattr(node, "name", "")) in own
            statements[index] = statement = _statement(node, is_own)
            wanted += [(path, name) for name in statement.names]
    texts = sorted("\n".join(found[index].text for index in sorted(found)) for found in taken.values())
    names = (each.names for found in taken.values() for each in found.values())
    return Reach(blake2b("\0".join(texts).encode(), digest_size=12).hexdigest(), frozenset().union(*names))


class _Statement(NamedTuple):
    text: str
    names: set[_Dotted]


@lru_cache(maxsize=65536)
def _statement(top: ast.AST, without_resources: bool) -> _Statement:
    words: list[str] = []
    names: set[_Dotted] = set()
    ignored = set(_resources(top)) if without_resources else set()
    inner: set[ast.AST] = set()  # the `a.b` of `a.b.c`
    stack: list[object] = [top]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            kept = [
                item
                for item in node
                if not (isinstance(item, ast.AST) and (item in ignored or _is_text(item)))
            ]
            words.append(str(len(kept)))
            stack += kept
        elif isinstance(node, ast.AST):
            words.append(type(node).__name__)
            stack += [getattr(node, field, None) for field in node._fields]
            if node not in inner and (dotted := _dotted(node)):
                names.add(dotted)
            if isinstance(node, ast.Attribute):
                inner.add(node.value)
        else:
            words.append(hex(node) if type(node) is int else ascii(node))
    if {("globals",), ("eval",), ("exec",)} & names:
        names.add((_ALL,))
    return _Statement(" ".join(words), names)


def _resources(node: ast.AST) -> Iterator[ast.AST]:
    """`resources = ...` in a class, and `resources=...` in a decorator."""
    if isinstance(node, ast.ClassDef):
        yield from (each for each in node.body if _assigned(each) in (["resources"], ["max_running"]))
    for decorator in getattr(node, "decorator_list", ()):
        yield from (each for each in getattr(decorator, "keywords", ()) if each.arg == "resources")


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dotted(node: ast.AST) -> _Dotted:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return (
        (node.id, *reversed(parts)) if isinstance(node, ast.Name) else ("", *reversed(parts)) if parts else ()
    )


def _assigned(node: ast.AST) -> list[str]:
    """The names that a statement assigns, if that is all that it does."""
    targets = (
        node.targets
        if isinstance(node, ast.Assign)
        else [node.target]
        if isinstance(node, ast.AnnAssign)
        else []
    )
    flat = [each for target in targets for each in getattr(target, "elts", [target])]
    names = [each.id for each in flat if isinstance(each, ast.Name)]
    return names if len(names) == len(flat) else []


def _is_launch(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return not node.orelse and is_main_guard(node)
    return isinstance(node, ast.Expr) and "'Automation'" in ast.dump(node)


class _Module:
    def __init__(self, code: Code, path: str) -> None:
        self.sources = code.sources
        self.path = path
        try:
            self.body = [node for node in ast.parse(self.sources.files[path]).body if not _is_launch(node)]
        except (SyntaxError, ValueError):  # whatever imports it will say so
            self.body = []
        self.effects: list[int] = []
        self.defined: dict[str, list[int]] = defaultdict(list)
        self.imported: dict[str, list[_Dotted]] = defaultdict(list)
        # Adding a name to an import line should change nothing, so each name is a statement.
        self.body = [each for node in self.body for each in _split_import(node)]
        for index, node in enumerate(self.body):
            names = [node.name] if isinstance(node, DEFINITIONS) else _assigned(node)
            for each in ast.walk(node):
                if isinstance(each, (ast.Import, ast.ImportFrom)):
                    bound = self._note_import(each)
                    names = bound if each is node and _ALL not in bound else names
            for name in names:
                self.defined[name].append(index)
            if not names and not _is_text(node):
                self.effects.append(index)
        self._note_registrations()

    def _note_import(self, node: ast.Import | ast.ImportFrom) -> list[str]:
        base: list[str] = []
        if isinstance(node, ast.ImportFrom):
            if node.level:
                root = max((root for root in self.sources.roots if self.path.startswith(root)), key=len)
                base = os.path.relpath(self.path, root).split("/")[: -node.level]
            base += node.module.split(".") if node.module else []
        bound = []
        for alias in node.names:
            parts = alias.name.split(".")
            bound.append(alias.asname or parts[0])
            self.imported[bound[-1]].append((*base, *(parts if alias.asname else parts[:1])))
        return bound

    def _note_registrations(self) -> None:
        """`@register` may put a function in any table that `register` names, and `@table.add` in `table`."""
        tables = {name for node in self.body for name in _assigned(node)}
        for index, node in enumerate(self.body):
            for decorator in getattr(node, "decorator_list", ()):
                dotted = _dotted(getattr(decorator, "func", decorator))
                makers = [self.body[at] for at in self.defined.get(dotted[0], ())] if dotted else []
                own = [maker for maker in makers if not isinstance(maker, (ast.Import, ast.ImportFrom))]
                names = {name[0] for maker in own for name in _statement(maker, False).names} & tables
                for name in names | ({dotted[0]} if own and len(dotted) > 1 else set()):
                    self.defined[name].append(index)

    def defining(self, name: str) -> list[int]:
        return list(range(len(self.body))) if name == _ALL else self.defined.get(name, [])

    def follow(self, dotted: _Dotted) -> Iterator[tuple[str, _Dotted]]:
        """Where a name leads in other copied modules."""
        if dotted[0] == _ALL:
            targets = [target for each in self.imported.values() for target in each]
        else:
            targets = [(*target, *dotted[1:]) for target in self.imported.get(dotted[0], ())]
            targets += [(*target[:-1], *dotted) for target in self.imported.get(_ALL, ())]
        for target in targets:
            # The bound stops modules that import each other from making ever longer names.
            for cut in range(1, min(len(target), 20) + 1):
                if path := self.sources.find_module(".".join(target[:cut])):
                    yield path, target[cut:20] or (_ALL,)


def _split_import(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [node]


@lru_cache(maxsize=8192)
def _module(code: Code, path: str) -> _Module:
    return _Module(code, path)
