"""Finding references in a component's arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hpcflow.flowir.recipe import Reference
from hpcflow.flowir.text import Counters, render

METHOD = "loopoutput|loopref|copyout|output|extract|copy|link|ref"
_METHOD = re.compile(f":({METHOD})")
_NAME = re.compile(r"[\w./-]*")
_REPEATED_SUFFIX = re.compile(r"((?:/[\w.*-]+)+)(,?)")


class Mention(NamedTuple):
    start: int
    end: int
    reference: Reference | None  # None if it is not declared


def mentions(arguments: str, references: Sequence[Reference], counters: Counters) -> Iterator[Mention]:
    """Whole references only: `A:ref` is not found in `BA:ref`."""
    declared = {
        (render(spelling, counters), reference.method): reference
        for reference in references
        for spelling in reference.spellings
    }
    unusual = sorted((key for key in declared if not _NAME.fullmatch(key[0])), key=lambda key: -len(key[0]))
    position = 0
    for match in _METHOD.finditer(arguments):
        before, method = arguments[position : match.start()], match[1]
        name = next(
            (
                text
                for text, its_method in unusual
                if its_method == method and before.endswith(text) and not trailing_name(before[: -len(text)])
            ),
            trailing_name(before),
        )
        position = match.end()
        if name:
            yield Mention(match.start() - len(name), position, declared.get((name, method)))


def trailing_name(text: str) -> str:
    # Matched backwards: a search anchored at the end would take quadratic time.
    match = _NAME.match(text[::-1])
    return match[0][::-1] if match else ""


def substitute(
    arguments: str,
    references: Sequence[Reference],
    counters: Counters,
    write: Callable[[Reference, str], Iterable[str]],
) -> str:
    """Replace each reference by what `write` makes of it and its spelling: a text for each producer."""
    pieces, position = [], 0
    for start, end, reference in mentions(arguments, references, counters):
        if reference is None or start < position:
            continue
        texts = write(reference, arguments[start:end])
        pieces.append(arguments[position:start])
        if reference.gathered and (suffix := _REPEATED_SUFFIX.match(arguments, end)):
            pieces.append((suffix[2] or " ").join(text + suffix[1] for text in texts))
            position = suffix.end()
        else:
            pieces.append(" ".join(texts))
            position = end
    return "".join(pieces) + arguments[position:]


def planned_arguments(
    arguments: str, references: Sequence[Reference], counters: Counters, replica: int, iteration: int | None
) -> str:
    """The arguments as ST4SD's loader gives them: references stay text, and name their replicas."""

    def write(reference: Reference, spelling: str) -> Iterable[str]:
        path = render(reference.path, counters)
        if not reference.producer:
            return [f"{path}:{reference.method}" if reference.rebound else spelling]
        if reference.iteration == "last" or not (reference.each or reference.gathered or reference.rebound):
            return [spelling]
        tail = f"{'/' if path else ''}{path}:{reference.method}"
        return (producer.name + tail for producer in reference.producers(replica, iteration, {}))

    return substitute(arguments, references, counters, write)
