"""Which tasks `ls` lists, and in what order."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from hpcflow.graph.model import GROUP_SHIFT
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import GraphNode
from hpcflow.util.errors import InputError, Problem
from hpcflow.views.counts import LABELS
from hpcflow.views.names import name_filter, suggestion

_split_at_numbers = re.compile(r"(\d+)").split


def select_tasks(
    state: RunState, patterns: Sequence[str], states: Collection[str], by_name: bool
) -> list[int]:
    graph = state.graph
    nodes = [node for node in (graph.nodes if by_name else _producers_first(state)) if node.listed]
    if by_name:
        nodes.sort(key=lambda node: _natural(node.group.name))
    tasks: list[int] = []
    matches = name_filter(patterns) if patterns else None
    for node in nodes:
        if not matches or matches(node.group.name):
            tasks += graph.tasks_of(node)
        elif node.group.replicas:
            tasks += (task for task in graph.tasks_of(node) if matches(graph.name_of(task)))
    if patterns and not tasks:
        raise InputError(
            Problem(f"no task matches {' or '.join(map(repr, patterns))}.", suggestion(graph, patterns[0]))
        )
    return [task for task in tasks if LABELS[graph.state_of(task)] in states] if states else tasks


def _natural(name: str) -> str:
    """So that Row2 comes before Row10."""
    parts = _split_at_numbers(name)
    parts[1::2] = [number.zfill(20) for number in parts[1::2]]
    return "".join(parts)


def _producers_first(state: RunState) -> list[GraphNode]:
    """In order of creation, as far as that allows. Not by recursion, since a chain can be any length."""
    graph, children_of = state.graph, state.invalidator.children_of
    ordered: list[GraphNode] = []
    drivers: set[int] = set()
    met = bytearray(len(graph.nodes))
    stack = [(node, False) for node in reversed(graph.nodes)]
    while stack:
        node, due = stack.pop()
        if due:
            ordered.append(node)
        elif not met[number := node.first >> GROUP_SHIFT]:
            met[number] = True
            stack.append((node, True))
            for need in reversed(node.group.needs):
                producer = graph.named(need.producer)
                if (
                    producer.group.hidden and producer.number not in drivers
                ):  # a loop's, which stands for its turns
                    drivers.add(producer.number)
                    stack += ((child, False) for child in reversed(children_of(producer.first)))
                stack.append((producer, False))
    return ordered
