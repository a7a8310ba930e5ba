"""Finding tasks by what the user types."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from hpcflow.state.task_graph import GraphNode, TaskGraph
from hpcflow.util.errors import InputError, Problem, did_you_mean

MOST_GUESSES = 500  # comparing names is slow


def name_filter(patterns: Sequence[str]) -> Callable[[str], object]:
    """A pattern matches a whole name, or whole parts of one, between dots and slashes."""
    tidy = [pattern.removeprefix("tree/").rstrip("/") for pattern in patterns]
    # fnmatch anchors its expression at the end, with two characters.
    globs = "|".join(f"{fnmatch.translate(pattern)[:-2]}|{re.escape(pattern)}" for pattern in tidy)
    return re.compile(rf"(?:^|[./])(?:{globs})(?:[./]|$)").search


def find_task(graph: TaskGraph, typed: str) -> int:
    """By its name, or by the end of its name if no other ends so."""
    name = typed.removeprefix("tree/").rstrip("/")
    for spelling in (typed, name):
        if (task := graph.find(spelling)) is not None:
            return task
    found = list(islice(_ending_in(graph, name), 5))
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(map(graph.name_of, found[:4])) + (", ..." if found[4:] else "")
        raise InputError(Problem(f"{typed!r} stands for several tasks.", f"Name one of: {names}"))
    raise InputError(Problem(f"this run has no task {typed!r}.", suggestion(graph, name)))


def _ending_in(graph: TaskGraph, end: str) -> Iterator[int]:
    ends = (f".{end}", f"/{end}")
    stem = end.rstrip("0123456789")
    # A replica's number may follow its group's name after any digit.
    stems = tuple(f"{mark}{end[:cut]}" for cut in range(len(stem), len(end)) for mark in "./")
    for name in graph.numbers:
        if name == end or name.endswith(ends):
            node = graph.named(name)
            yield from graph.tasks_of(node) if node.listed else ()
        elif name.endswith(stems) and (node := graph.named(name)).group.replicas and node.listed:
            tasks = (
                graph.find(name + end[cut:]) for cut in range(len(stem), len(end)) if name.endswith(end[:cut])
            )
            yield from (task for task in tasks if task is not None and graph.node_of(task) is node)


def suggestion(graph: TaskGraph, typed: str) -> str:
    digits = typed[len(typed.rstrip("0123456789")) :]
    number = int(digits[:9] or 0)

    def nearest(node: GraphNode) -> str:
        return node.group.task_name(min(number, len(node.states) - 1))

    groups = list(graph.numbers)
    likely = [name for name in groups if name.endswith(digits)] if digits else []
    spread = groups[:: len(groups) // MOST_GUESSES + 1]
    nodes = map(graph.named, (*likely[:MOST_GUESSES], *groups[:MOST_GUESSES], *spread))
    names = [nearest(node) for node in nodes if node.states and node.listed]
    by_end = {re.split(r"[./]", name)[-1]: name for name in reversed(names)}
    return did_you_mean(typed, dict.fromkeys([*names, *by_end]), "`hpcflow ls` lists them.")


def names_starting(graph: TaskGraph, start: str) -> Iterator[str]:
    for group in graph.numbers:
        if (group.startswith(start) or start.startswith(group)) and (node := graph.named(group)).listed:
            names = map(node.group.task_name, range(len(node.states)))
            yield from (name for name in names if name.startswith(start))
