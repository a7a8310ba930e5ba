"""The Python API for programs and notebooks: `hpcflow.submit`, `hpcflow.open` and `Run`."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hpcflow.control.background import call_isolated
from hpcflow.control.manage import await_end, cancel
from hpcflow.control.resume import ResumeOptions, resume
from hpcflow.control.submit import RunOptions
from hpcflow.control.submit import submit as submit_request
from hpcflow.control.workflows import front_end_for
from hpcflow.graph.context import STDOUT
from hpcflow.graph.front_end import Request
from hpcflow.graph.values import END, Value, walk_promises
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import Manifest, find_instance, read_manifest
from hpcflow.pytask.importing import active_code, with_run_code
from hpcflow.pytask.parse_value import setting_text
from hpcflow.pytask.pickling import unpack_whole
from hpcflow.state.task_graph import DONE, GraphNode
from hpcflow.steps.execution import ROOT
from hpcflow.steps.fields import fields_of
from hpcflow.steps.loading import BUNDLED, Bundle, bundle_up
from hpcflow.steps.step import Step
from hpcflow.util.errors import HpcflowError, InputError, Problem
from hpcflow.views.console import write
from hpcflow.views.loading import RETURN, LoadedRun, folder_of
from hpcflow.views.progress import show_ending
from hpcflow.views.selection import name_filter
from hpcflow.views.status import read_status, show_status

PathLike = str | os.PathLike[str]
WorkflowSource = type[Step] | PathLike
Values = Mapping[str, object]

_OPTIONS = ("site", "backend", "instance", "slots", "keep_going", "retries")
_MINIMUMS = {"slots": 1, "retries": 0}
_FLOWIR_LISTS = {
    "input_files": "inputs",
    "data_files": "data",
    "variable_files": "variable_files",
    "dependencies": "dependencies",
}
_FLOWIR_STRINGS = ("platform", "manifest")


class RunFailed(HpcflowError):
    """The run has failed or was cancelled, and so has no results."""

    __module__ = "hpcflow"


class Run:
    """A handle on a run. It holds only the instance's path, so any number of processes may have one."""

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
        """The state and the counts, like `{"state": "running", "tasks": {"done": 3, "running": 1}}`."""
        return read_status(self._layout)

    def wait(self, timeout: float | None = None) -> str:
        """Wait for the end, print how it went, and return "done", "failed" or "cancelled".

        Raises TimeoutError after `timeout` seconds. Neither that nor an interrupt ends the run.
        """
        state = await_end(self._layout, float("inf") if timeout is None else timeout)
        assert state.ended
        if (root := state.graph.find(ROOT)) is not None:
            printed = Path(folder_of(self._layout, state, root), STDOUT)
            with contextlib.suppress(FileNotFoundError):
                write(sys.stdout, printed.read_text(errors="replace"))
        show_ending(self._layout, state)
        return state.ended.ending

    def results(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the root step's outputs, a package's key-outputs or a branching workflow's results.

        Raises RunFailed, with the causes, unless the run succeeds.
        """
        state = await_end(self._layout, float("inf") if timeout is None else timeout)
        if state.ended and state.ended.ending != "done":
            with contextlib.redirect_stderr(io.StringIO()) as text, contextlib.redirect_stdout(io.StringIO()):
                show_ending(self._layout, state)
            raise RunFailed(text.getvalue().removeprefix("error: ").rstrip())
        return _results_of(LoadedRun(self._layout))

    def outputs(self, *patterns: str) -> dict[str, Any]:
        """The outputs of the tasks that are done and match any pattern, like "trial*". It does not wait.

        For each name: a step's outputs as a dict, a function's value, or a FlowIR task's folder.
        """
        return _outputs_of(LoadedRun(self._layout), patterns)

    def cancel(self) -> None:
        """End the run, and return once its jobs have left the queue. It can be resumed."""
        call_isolated(partial(cancel, self._layout))

    def resume(self, *, rerun: str | Iterable[str] = (), **options: Any) -> Run:
        """Continue in the background, as `hpcflow resume` does. The options are those of `submit`."""
        how = ResumeOptions(rerun=(rerun,) if isinstance(rerun, str) else tuple(rerun))
        call_isolated(partial(resume, self._layout, _run_options(options, resuming=True), how))
        return self

    def update(
        self, step: WorkflowSource | Values | None = None, values: Values | None = None, /, **keywords: Any
    ) -> Run:
        """Take up edits and new values, as `hpcflow resume --update` does. Other values stay.

        After editing the cells that define a run's steps, give its root step again.
        """
        if isinstance(step, Mapping):
            step, values = None, step
        manifest = read_manifest(self._layout)
        request, options, bundle = _request_for(
            manifest.front_end, step, {} if values is None else values, keywords, manifest
        )
        call_isolated(partial(resume, self._layout, options, ResumeOptions(update=request)), bundle)
        return self


def submit(workflow: WorkflowSource, values: Values | None = None, /, **keywords: Any) -> Run:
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
    front_end = _front_end_of(workflow)
    request, options, bundle = _request_for(front_end, workflow, {} if values is None else values, keywords)
    run = open(call_isolated(partial(submit_request, front_end, request, options), bundle).instance)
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


def _front_end_of(workflow: object) -> str:
    if isinstance(workflow, type) and issubclass(workflow, Step):
        return "steps"
    if isinstance(workflow, str | os.PathLike) and (source := _path(workflow)):
        return front_end_for(Request(source=source, cwd=os.getcwd()))
    fix = "Give a subclass of Step, as in submit(Main, n=3), or the path of a Python file or FlowIR package."
    raise InputError(Problem(f"{workflow!r} is not a workflow.", fix))


def _request_for(
    front_end: str,
    workflow: WorkflowSource | None,
    values: Values,
    keywords: Mapping[str, Any],
    updated: Manifest | None = None,
) -> tuple[Request, RunOptions, Bundle | None]:
    """Turn the arguments of `submit` into the request and options that the command line would make.

    A steps workflow also gets a bundle, with its root step and inputs. For `Run.update`, `updated` is
    the run's manifest.
    """
    _refuse_inside_a_workflow()
    step = workflow if isinstance(workflow, type) else None
    if updated and workflow is not None and (updated.request.source or not step):
        origin = updated.request.source or "a step class"
        fix = "Edit that, and give only new values." if updated.request.source else "Give that class."
        raise InputError(Problem(f"this run was started from {origin}.", fix, "update"))
    if not isinstance(values, Mapping):
        fix = "Give each input by name, as in submit(Main, n=3)."
        raise InputError(Problem(f"the values must be a dict, but are {type(values).__name__}.", fix))
    rest = dict(keywords)
    chosen = {name: rest.pop(name) for name in _OPTIONS if name in rest}
    for name in (chosen.keys() & fields_of(step).inputs.keys()) - values.keys() if step else ():
        fix = f"Give the input in a dict after the step, as in {{{name!r}: ...}}. A keyword is the option."
        raise InputError(Problem("this is both an input of the step and an option of the run.", fix, name))
    files = _flowir_options(rest) if front_end == "flowir" else {}
    rest = {**values, **rest}
    if front_end == "steps":
        settings, bundle = dict.fromkeys(rest, BUNDLED), bundle_up(step, rest)
    else:
        settings, bundle = {name: _setting_text(name, value, front_end) for name, value in rest.items()}, None
    source = "" if workflow is None or isinstance(workflow, type) else _path(workflow)
    return (
        Request(source=source, cwd=os.getcwd(), settings=settings, **files),
        _run_options(chosen, bool(updated)),
        bundle,
    )


def _run_options(given: Mapping[str, object], resuming: bool) -> RunOptions:
    """Check the keywords that are options of the run. The run is always detached."""
    known = [name for name in _OPTIONS if not (resuming and name == "instance")]
    for name in given.keys() - known:
        fix = f"Choose from: {', '.join(known)}. Inputs and variables are changed with update()."
        raise InputError(Problem("a run that has started has no such option.", fix, name))
    plain = {
        name: _path(value) if isinstance(value, str | os.PathLike) else value
        for name, value in given.items()
        if value is not None
    }
    try:
        options = msgspec.convert({**plain, "detach": True}, RunOptions)
    except msgspec.ValidationError as error:
        raise InputError(Problem(str(error).replace("`$.", "`"))) from None
    for name, least in _MINIMUMS.items():
        if name in plain and getattr(options, name) < least:
            raise InputError(Problem(f"must be at least {least}.", where=name))
    return options


def _refuse_inside_a_workflow() -> None:
    """Every worker imports the workflow's files, and each would start a run of its own."""
    if (code := active_code()) and (code.importing or code.root):
        fix = 'Put it under `if __name__ == "__main__":`. In a step, call other steps.'
        raise InputError(Problem("a workflow cannot start a run with hpcflow.submit.", fix))


def _flowir_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove FlowIR's options from `keywords`, and return them as fields of a Request."""
    options: dict[str, Any] = {
        name: _path(keywords.pop(name)) for name in _FLOWIR_STRINGS if name in keywords
    }
    for keyword, field in _FLOWIR_LISTS.items():
        given = keywords.pop(keyword, ())
        if isinstance(given, Mapping):  # by the name that each has in the package
            form = "{name}={path}" if field == "dependencies" else "{path}:{name}"
            given = [form.format(name=name, path=_path(path)) for name, path in given.items()]
        several = isinstance(given, Iterable) and not isinstance(given, str)
        options[field] = tuple(map(_path, given if several else [given]))
    return options


def _path(value: object) -> str:
    return os.path.expanduser(str(value))


def _setting_text(name: str, value: object, front_end: str) -> str:
    """A value as it would be given to --set."""
    if front_end == "flowir" and isinstance(value, list | tuple):
        return " ".join(_setting_text(name, item, front_end) for item in value)
    return setting_text(name, value)


def _results_of(run: LoadedRun) -> dict[str, Any]:
    """The results of a run that has succeeded, as Python objects."""
    root, graph = run.layout.root, run.graph
    if run.manifest.front_end == "flowir":
        from hpcflow.flowir.front_end import key_outputs

        return {name: Path(path) for name, path in key_outputs(root).items()}
    with with_run_code(root):
        if run.manifest.front_end == "steps":
            return _unpacked_outputs(run, graph.named(ROOT))
        from hpcflow.branching.front_end import result_names

        return {name: _unpacked_outputs(run, graph.named(name)).get(RETURN) for name in result_names(graph)}


def _outputs_of(run: LoadedRun, patterns: Sequence[str]) -> dict[str, Any]:
    """The outputs of the tasks that are done and match a pattern, by the tasks' names."""
    graph, matches = run.graph, name_filter(patterns or ["*"])
    done = {
        name: task
        for task in graph.tasks_in(DONE)
        if graph.node_of(task).listed and matches(name := graph.name_of(task))
    }

    def output(task: int) -> object:
        node = graph.node_of(task)
        if node.group.front_end == "flowir":
            return Path(folder_of(run.layout, run.state, task))
        values = _unpacked_outputs(run, node)
        return values.get(RETURN) if run.manifest.front_end == "branching" else values

    if run.manifest.front_end == "flowir":
        return {name: output(task) for name, task in done.items()}
    with with_run_code(run.layout.root):
        return {name: output(task) for name, task in done.items()}


def _unpacked_outputs(run: LoadedRun, node: GraphNode) -> dict[str, Any]:
    """A group's outputs as objects. One that holds a promise is left out until the promise has a value."""
    names = [RETURN] if run.manifest.front_end == "branching" else node.values
    values = {}
    for name in names:
        if name != END and isinstance(value := node.values.get(name), Value):
            inner = dict(walk_promises(value.needs, run.graph.value))
            if all(isinstance(each, Value) for each in inner.values()):
                values[name] = unpack_whole(run.layout.root, value, inner)
    return values
