"""Arguments on their way from a method to a task."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hpcflow.branching.mistakes import Mistake, users
from hpcflow.branching.payloads import Operand
from hpcflow.branching.plain import plain
from hpcflow.branching.references import Reference, brief, holes
from hpcflow.graph.values import Value
from hpcflow.pytask.fingerprints import fingerprint, fingerprint_plain
from hpcflow.pytask.pickling import Unsendable, pack

_TEXT_LIMIT = 200


class Template(NamedTuple):
    """A packed object, with a numbered hole for each reference in it."""

    value: Value
    digest: str
    text: str
    holes: tuple[Reference, ...]


def template(root: str, given: object, what: str, *, data: bool = True, text: str = "") -> Template:
    """Pack an argument. Without an instance to keep it in, only its references are found.

    What is not `data`, such as a function or the steps from a reference, arrives unchanged.
    """
    return users(_template, root, given, what, data, text or brief(given))


def _template(root: str, given: object, what: str, data: bool, text: str) -> Template:
    met: dict[int, tuple[int, Reference]] = {}
    token = holes.set(met)
    try:
        sent = plain(given) if data else given
        value = pack(root, sent) if root else Value()
        digest = fingerprint(sent, root)
    except Unsendable as error:
        fix = "Pass what it is made from, and make it in the task's function."
        raise Mistake(f"{what} cannot be sent to a task: {error}.", fix) from None
    finally:
        holes.reset(token)
    return Template(value, digest, text, tuple(reference for _, reference in met.values()))


class Term:
    """An argument whose references have been traced to tasks. Terms share their parts."""

    __slots__ = ("base", "digest", "parts", "task", "text", "value")

    def __init__(
        self,
        task: str = "",
        packed: Template | None = None,
        parts: Sequence[Term] = (),
        base: Term | None = None,
    ) -> None:
        self.task, self.parts, self.base = task, parts, base
        self.value = packed.value if packed else None
        text = packed.text if packed else task
        self.text: str = (base.text + text if base else text)[-_TEXT_LIMIT:]
        self.digest: str = fingerprint_plain(
            (task, packed and packed.digest, [part.digest for part in parts], base and base.digest)
        )


def flatten(terms: Iterable[Term]) -> tuple[list[Operand], dict[Term, int]]:
    """The operands that compute these terms, and the position of each."""
    operands: list[Operand] = []
    position: dict[Term, int] = {}
    stack = list(terms)[::-1]
    while stack:
        term = stack.pop()
        if term in position:
            continue
        if earlier := [each for each in (term.base, *term.parts) if each and each not in position]:
            stack += [term, *reversed(earlier)]
            continue
        position[term] = len(operands)
        parts = tuple(position[part] for part in term.parts)
        base = position[term.base] if term.base else None
        operands.append(Operand(term.text, term.task, term.value, parts, base))
    return operands, position
