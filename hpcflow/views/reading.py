"""A run as it stands, read from its instance."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from msgspec import Raw, json

from hpcflow.graph.front_end import open_front_end
from hpcflow.graph.model import NULL, REPLICA_MASK
from hpcflow.graph.values import END, Value
from hpcflow.instance.epochs import live_head
from hpcflow.instance.journal import MarkersRead
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.state.apply import apply
from hpcflow.state.loading import load_state, unread_markers
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import GraphNode
from hpcflow.views.skimming import skim_state

# A task with an output of the first name is a function. With both, it is a condition.
RETURN, BRANCH = "return", "branch"
UNREAD = Raw(b'"..."')


class Run:
    def __init__(self, layout: Layout, skim: bool = False) -> None:
        """`skim` is quicker for looking at a few tasks."""
        self.layout = layout
        self.manifest = read_manifest(layout)
        self.head = live_head(layout)  # first: a head that ends meanwhile must not look interrupted
        skimmed = skim_state(layout) if skim else None
        self.state, self.position = skimmed or load_state(layout)
        self.graph = self.state.graph
        self.unread_markers: list[MarkersRead] = []
        for heard in () if skimmed else unread_markers(layout, self.state):
            apply(self.state, heard)
            self.unread_markers.append(heard)

    @property
    def label(self) -> str:
        if self.state.ended:
            return self.state.ended.ending
        return "running" if self.head or self.state.successor else "interrupted"

    def describe(self, task: int) -> Mapping[str, str]:
        """A task's command or function under "run", and then its parameters."""
        group = self.graph.node_of(task).group
        return open_front_end(self.manifest.front_end).describe(self.layout.root, group, task & REPLICA_MASK)


def folder_of(layout: Layout, state: RunState, task: int) -> str:
    return f"{layout.root}/{state.graph.node_of(task).group.task_folder(task & REPLICA_MASK)}"


def json_of(layout: Layout, value: Value) -> Raw:
    """Null if JSON cannot hold it."""
    if value.json_blob:
        with contextlib.suppress(FileNotFoundError), open(f"{layout.blobs}/{value.json_blob}", "rb") as file:
            return Raw(file.read())
    return value.json


def output_of(layout: Layout, node: GraphNode, large: bool) -> Raw | dict[str, Raw]:
    """A function's value or a step's outputs. Without `large`, those in files of their own are not read."""
    outputs = {
        name: value.json if not value.json_blob else json_of(layout, value) if large else UNREAD
        for name, value in node.values.items()
        if name != END and type(value) is Value and not (node.group.spawns and value.json == NULL)
    }
    return outputs.get(RETURN) or outputs or NULL


def decision_of(node: GraphNode) -> str:
    """The way that a condition went, or nothing."""
    decision = node.values.get(BRANCH)
    if not isinstance(decision, Value) or RETURN not in node.values:
        return ""
    return "(nowhere)" if decision.data else json.decode(decision.json) or "(end)"


def json_text(value: Raw | dict[str, Raw]) -> str:
    return json.format(json.encode(value), indent=0).decode()
