"""Groups that are alike, taken as one: a parent's children of one kind, or the turns of a loop."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from hpcflow.graph.model import GROUP_SHIFT, TaskState
from hpcflow.state.task_graph import NO_PARENT, GraphNode, TaskGraph

SAMPLES = 8


class Fold:
    def __init__(self, kind: str, parent: Fold | None, hidden: bool) -> None:
        self.kind, self.parent, self.hidden = kind, parent, hidden
        self.nodes: list[GraphNode] = []
        self.states: list[bytearray] = []  # those of the nodes themselves, which change in place

    @property
    def name(self) -> str:
        nodes = [*self.nodes[:: len(self.nodes) // SAMPLES + 1], self.nodes[-1]]
        return pattern_for([node.group.name for node in nodes])

    @property
    def title(self) -> str:
        """The name, and the kind where a pattern leaves it unclear."""
        name, kind = self.name, self.kind.rpartition(".")[2]
        return f"{name} ({kind})" if name.endswith("*") and kind not in name else name

    def counts(self) -> list[int]:
        return count_states(b"".join(self.states))


class Folds:
    """Follows a graph as it grows."""

    def __init__(self, graph: TaskGraph) -> None:
        self._graph = graph
        self._rebuilds = graph.rebuilds
        self._by_key: dict[object, Fold] = {}
        self.by_number: list[Fold] = []  # of each group
        self.update()

    def update(self) -> None:
        graph, by_key, by_number = self._graph, self._by_key, self.by_number
        if self._rebuilds != graph.rebuilds:
            self._rebuilds = graph.rebuilds
            by_key.clear()
            by_number.clear()
        for node in graph.nodes[len(by_number) :]:
            group = node.group
            parent = None if node.parent == NO_PARENT else by_number[node.parent >> GROUP_SHIFT]
            while parent and parent.hidden:
                parent = parent.parent
            key = (parent, group.kind or self._own_name(node), group.origin, group.hidden)
            fold = by_key.get(key)
            if fold is None:
                fold = by_key[key] = _ancestor(parent, group.kind) or Fold(group.kind, parent, group.hidden)
            by_number.append(fold)
            if not node.removed:
                fold.nodes.append(node)
                fold.states.append(node.states)

    def _own_name(self, node: GraphNode) -> str:
        """Without its parent's."""
        return node.group.name.removeprefix(
            "" if node.parent == NO_PARENT else self._graph.name_of(node.parent)
        )

    def listed(self) -> list[Fold]:
        return [fold for fold in dict.fromkeys(self._by_key.values()) if fold.nodes and not fold.hidden]


def _ancestor(fold: Fold | None, kind: str) -> Fold | None:
    """Recursion makes one fold, however deep it goes."""
    while fold and fold.kind != kind:
        fold = fold.parent
    return fold


def count_states(states: bytes) -> list[int]:
    return [states.count(state) for state in range(len(TaskState))]


def pattern_for(names: Sequence[str]) -> str:
    """The names, with * where they differ."""
    if len(set(names)) == 1:
        return names[0]
    split = [re.findall(r"\d+|[^\W\d]+|.", name, re.DOTALL) for name in names]
    if len(set(map(len, split))) == 1:
        words = [column[0] if len(set(column)) == 1 else "*" for column in zip(*split, strict=True)]
    else:
        start = _common_start(split)
        end = _common_start([words[len(start) :][::-1] for words in split])
        words = [*start, "*", *reversed(end)]
    return re.sub(r"\*+", "*", "".join(words))


def _common_start(lists: list[list[str]]) -> list[str]:
    return [
        column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    ]
