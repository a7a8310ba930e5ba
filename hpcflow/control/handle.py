"""Runs for Python programs and notebooks: `hpcflow.submit` and `hpcflow.open`."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hpcflow.control import control, errand, resume, start
from hpcflow.control.keywords import PathLike, Values, Workflow, front_end_of, request_for, run_options
from hpcflow.control.results import outputs_of, results_of
from hpcflow.graph.context import STDOUT
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import find_instance, read_manifest
from hpcflow.steps.naming import ROOT
from hpcflow.util.errors import HpcflowError
from hpcflow.views import loading as reading
from hpcflow.views.console import write
from hpcflow.views.ending import show_ending
from hpcflow.views.status import read_status, show_status


class RunFailed(HpcflowError):
    """The run has failed or was cancelled, and so has no results."""

    __module__ = "hpcflow"


class Run:
    """A run, by its instance. It keeps nothing in memory, so any number of processes may hold one."""

    def __init__(self, layout: Layout) -> None:
        read_manifest(layout)
        self._layout = layout
        self.instance = Path(layout.root)

    def __repr__(self) -> str:
        return f"hpcflow.open({self._layout.root!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows what `hpcflow status` prints."""
        with contextlib.redirect_stdout(io.StringIO()) as text:
            show_status(self._layout, every_group=False)
        printer.text(text.getvalue().rstrip())

    def status(self) -> dict[str, Any]:
        """Like `{"state": "running", "tasks": {"done": 3, "running": 1}}`."""
        return read_status(self._layout)

    def wait(self, timeout: float | None = None) -> str:
        """Wait for the end, print how it went, and return "done", "failed" or "cancelled".

        Raises TimeoutError after `timeout` seconds. Neither that nor an interrupt ends the run.
        """
        state = control.await_end(self._layout, float("inf") if timeout is None else timeout)
        assert state.ended
        if (root := state.graph.find(ROOT)) is not None:
            printed = Path(reading.folder_of(self._layout, state, root), STDOUT)
            with contextlib.suppress(FileNotFoundError):
                write(sys.stdout, printed.read_text(errors="replace"))
        show_ending(self._layout, state)
        return state.ended.ending

    def results(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the root step's outputs, a package's key-outputs or a branching workflow's results.

        Raises RunFailed, with the causes, unless the run succeeds.
        """
        state = control.await_end(self._layout, float("inf") if timeout is None else timeout)
        if state.ended and state.ended.ending != "done":
            with contextlib.redirect_stderr(io.StringIO()) as text, contextlib.redirect_stdout(io.StringIO()):
                show_ending(self._layout, state)
            raise RunFailed(text.getvalue().removeprefix("error: ").rstrip())
        return results_of(reading.LoadedRun(self._layout))

    def outputs(self, *patterns: str) -> dict[str, Any]:
        """Of the tasks that are done so far and match any pattern, like "trial*". It does not wait.

        For each name: a step's outputs as a dict, a function's value, or a FlowIR task's folder.
        """
        return outputs_of(reading.LoadedRun(self._layout), patterns)

    def cancel(self) -> None:
        """End the run, and return once its jobs have left the queue. It can be resumed."""
        errand.send(partial(control.cancel, self._layout))

    def resume(self, *, rerun: str | Iterable[str] = (), **options: Any) -> Run:
        """Continue in the background, as `hpcflow resume` does. The options are those of `submit`."""
        how = resume.Resumption(rerun=(rerun,) if isinstance(rerun, str) else tuple(rerun))
        errand.send(partial(resume.resume, self._layout, run_options(options, resuming=True), how))
        return self

    def update(
        self, step: Workflow | Values | None = None, values: Values | None = None, /, **keywords: Any
    ) -> Run:
        """Take up edits and new values, as `hpcflow resume --update` does. Other values stay.

        After editing the cells that define a run's steps, give its root step again.
        """
        if isinstance(step, Mapping):
            step, values = None, step
        manifest = read_manifest(self._layout)
        request, options, bundle = request_for(
            manifest.front_end, step, {} if values is None else values, keywords, manifest
        )
        errand.send(partial(resume.resume, self._layout, options, resume.Resumption(update=request)), bundle)
        return self


def submit(workflow: Workflow, values: Values | None = None, /, **keywords: Any) -> Run:
    """Start a run in the background, where it outlives this process.

    `workflow` is a Step class, or the path of a Python file or a FlowIR package. These keywords are the
    options of `hpcflow submit`:

        site, backend, instance, slots (-j), keep_going, retries; detach=False waits for the end
        for FlowIR: input_files (-i), data_files (-d), variable_files (-a), dependencies (-s),
        platform, manifest

    Any other keyword, and each key of `values`, is an input, a variable or a setting.
    Raises InputError, with nothing started, if any of it is wrong.
    """
    detach = keywords.pop("detach", True)
    front_end = front_end_of(workflow)
    request, options, bundle = request_for(front_end, workflow, {} if values is None else values, keywords)
    # A detached submit prints its instance last.
    printed = errand.send(partial(start.submit, front_end, request, options), bundle)
    run = open(options.instance or os.path.basename(printed.rstrip("\n")))
    if not detach:
        try:
            run.wait()
        except KeyboardInterrupt:
            run.cancel()
            raise
    return run


def open(instance: PathLike | None = None) -> Run:
    """The run in an instance, or else the newest one in the current folder."""
    return Run(find_instance(os.path.expanduser(instance) if instance else None))
