"""Waiting for a run and cancelling it, from any process."""

from __future__ import annotations

import time

from hpcflow.errors import HpcflowError
from hpcflow.instance.epochs import live_head, request_cancel
from hpcflow.instance.journal import Stopping
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.instance.pacing import pause_after
from hpcflow.run.resume import take_over
from hpcflow.run.session import HeadAlive
from hpcflow.state.loading import load_state
from hpcflow.state.run import RunState
from hpcflow.views.console import say, shown_path


def await_end(layout: Layout) -> RunState:
    """The state of a run once it has ended."""
    read_manifest(layout)
    began = time.monotonic()
    while live_head(layout):
        time.sleep(max(0.02, pause_after((time.monotonic() - began) / 2)))
    state, _ = load_state(layout)
    if not state.ended:
        raise HpcflowError(
            f"the head has gone. Continue the run with: hpcflow resume {shown_path(layout.root)}"
        )
    return state


def cancel(layout: Layout) -> None:
    """Return once the run has ended and its jobs have left the queue."""
    read_manifest(layout)
    while True:
        while head := live_head(layout):
            request_cancel(layout, head[0])
            while live_head(layout) == head:
                time.sleep(0.1)
        try:
            session = take_over(layout)
        except HeadAlive:
            continue
        break
    state = session.state
    if state.ended and not state.jobs:
        say(
            "The run is cancelled."
            if state.ended.ending == "cancelled"
            else f"The run had already ended: {state.ended.ending}."
        )
    else:
        session.lead([Stopping("cancelled", "")], state.settings)
