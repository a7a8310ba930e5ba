"""Waiting for a run and cancelling it, from any process."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from hpcflow.backend import open_backend
from hpcflow.control.head_job import is_queued
from hpcflow.control.resume import take_over
from hpcflow.control.session import HeadAlive
from hpcflow.instance.epochs import list_heads, live_head, request_cancel
from hpcflow.instance.journal import Stopping
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import read_manifest
from hpcflow.instance.timing import pause_after
from hpcflow.state.loading import load_state
from hpcflow.state.run_state import RunState
from hpcflow.util.errors import HpcflowError
from hpcflow.util.processes import is_alive, pid_of
from hpcflow.views.console import say, shown_path
from hpcflow.views.ending import show_ending, show_root_output


def await_end(layout: Layout, timeout: float = float("inf")) -> RunState:
    """The state of a run once it has ended."""
    read_manifest(layout)
    began = time.monotonic()

    def pause() -> None:
        waited = time.monotonic() - began
        if waited > timeout:
            raise TimeoutError(f"the run in {layout.root} has not ended")
        time.sleep(max(0.02, pause_after(waited / 2)))

    while True:
        while live_head(layout):
            pause()
        epochs = list_heads(layout)
        state, _ = load_state(layout)
        if state.ended:
            return state
        if state.successor:
            site = state.settings.site
            with contextlib.closing(open_backend(site)) as backend:
                while list_heads(layout) == epochs and is_queued(state.successor, backend):
                    ask_at = time.monotonic() + site.timing.poll
                    while list_heads(layout) == epochs and time.monotonic() < ask_at:
                        pause()
        if list_heads(layout) == epochs and not live_head(layout):
            output = f" What it printed is in {layout.jobs}." if state.successor else ""
            raise HpcflowError(
                f"the head has gone.{output} Continue with: hpcflow resume {shown_path(layout.root)}"
            )


def wait(layout: Layout) -> int:
    """Print what a head on this terminal would have printed last, and return the exit code."""
    state = await_end(layout)
    show_root_output(layout, state)
    return show_ending(layout, state)


def follow(layout: Layout) -> int:
    """Stand in for a head that runs as a job: print how the run ends, and cancel it on Ctrl-C."""
    try:
        return wait(layout)
    except KeyboardInterrupt:
        cancel(layout)
        return 1


def cancel(layout: Layout) -> None:
    """Return once the run has ended and its jobs have left the queue."""
    read_manifest(layout)
    while True:
        while head := live_head(layout):
            request_cancel(layout, head[0])
            if head[1] and is_alive(head[1]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid_of(head[1]), signal.SIGCONT)  # in case of Ctrl-Z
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
        session.lead([Stopping("cancelled", "")], state.settings, "stopping")
