"""`clean`: freeing the files of a run that has ended, without harming `resume`."""

from __future__ import annotations

import os
import shutil

from hpcflow.control.resume import take_over
from hpcflow.graph.model import REPLICA_MASK
from hpcflow.instance.layout import Layout
from hpcflow.state.task_graph import DONE
from hpcflow.util.errors import InputError, Problem
from hpcflow.util.units import counted
from hpcflow.views.console import show


def clean(layout: Layout, dry_run: bool) -> None:
    state = take_over(layout).state
    if not state.ended or state.jobs:
        raise InputError(Problem("this run has not ended.", "Resume it or cancel it first."))
    # The journal has a copy of every marker.
    folders = [
        folder
        for folder in (layout.attempts, layout.runners, layout.inboxes, layout.parcels, layout.jobs)
        if os.path.isdir(folder)
    ]
    paths = [f"{folder}/{name}" for folder in folders for name in os.listdir(folder)]
    if os.path.isdir(layout.checkpoints):
        own = (
            state.graph.node_of(task).group.task_folder(task & REPLICA_MASK)
            for task in state.graph.tasks_in(DONE)
        )
        paths += filter(os.path.isdir, (f"{layout.checkpoints}/{folder}" for folder in own if folder))
    count = 0
    for path in paths:
        count += 1 + sum(len(inner) + len(files) for _, inner, files in os.walk(path))
        if not dry_run:
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
    verb = "Would remove" if dry_run else "Removed"
    show(f"{verb} {counted(count, 'file')}: earlier attempts, spent checkpoints and job logs.")
