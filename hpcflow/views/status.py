"""`status`: where a run stands."""

from __future__ import annotations

from hpcflow.instance.epochs import live_head
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.state.loading import load_state, unheard
from hpcflow.views.counts import by_label


def read_status(layout: Layout) -> dict[str, object]:
    read_manifest(layout)
    alive = live_head(layout)  # first: a head that ends meanwhile must not look interrupted
    state, _ = load_state(layout)
    for heard in unheard(layout, state):
        state.apply(heard)
    label = state.ended.ending if state.ended else "running" if alive else "interrupted"
    return {
        "state": label,
        "tasks": {name: count for name, count in by_label(state.graph.counts).items() if count},
    }
