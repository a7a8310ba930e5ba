"""The state of a run that has ended, with each group decoded only when it is looked at."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from msgspec import DecodeError, Raw, Struct, field, json

from hpcflow.instance.epochs import journal_path, list_heads
from hpcflow.instance.layout import Layout
from hpcflow.state.loading import SNAPSHOT_VERSION, Position
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import GraphNode, TaskGraph


class _Graph(TaskGraph):
    nodes: list[Raw] = field(default_factory=list)  # type: ignore[assignment]


class _State(RunState):
    graph: _Graph = field(default_factory=_Graph)


class _Snapshot(Struct):
    version: int
    position: Position
    state: _State


class _Nodes:
    def __init__(self, raws: list[Any]) -> None:
        self._items = raws
        self._decode = json.Decoder(GraphNode).decode

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, number: int) -> Any:
        if type(self._items[number]) is Raw:
            self._items[number] = self._decode(self._items[number])
        return self._items[number]


def skim_state(layout: Layout) -> tuple[RunState, Position] | None:
    """None unless the snapshot holds the whole journal, since applying a record may touch any group."""
    if not (epochs := list_heads(layout)[0]):
        return None
    end = Position(epochs[-1], os.path.getsize(journal_path(layout, epochs[-1])))
    with contextlib.suppress(OSError, DecodeError), open(layout.snapshot, "rb", buffering=0) as file:
        # The position is at the start, which saves reading a snapshot that will not do.
        if json.encode(end) in os.pread(file.fileno(), 100, 0):
            snapshot = json.decode(file.read(), type=_Snapshot)
            state = snapshot.state
            if (snapshot.version, snapshot.position) == (SNAPSHOT_VERSION, end) and state.ended:
                state.graph.nodes = _Nodes(state.graph.nodes)  # type: ignore[assignment]
                return state, end
    return None
