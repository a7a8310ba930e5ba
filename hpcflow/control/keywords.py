"""The arguments of `hpcflow.submit`, as the request and options that the command line would make."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from hpcflow.control.options import RunOptions
from hpcflow.control.workflows import front_end_for
from hpcflow.graph.front_end import Request
from hpcflow.graph.model import NULL
from hpcflow.instance.manifest import Manifest
from hpcflow.pytask.importing import active_code
from hpcflow.pytask.pickling import as_json
from hpcflow.steps.bundle import BUNDLED, Bundle, bundle_up
from hpcflow.steps.fields import fields_of
from hpcflow.steps.step import Step
from hpcflow.util.errors import InputError, Problem

PathLike = str | os.PathLike[str]
Workflow = type[Step] | PathLike
Values = Mapping[str, object]

_OPTIONS = ("site", "backend", "instance", "slots", "keep_going", "retries")
_LEAST = {"slots": 1, "retries": 0}
_FLOWIR_LISTS = {
    "input_files": "inputs",
    "data_files": "data",
    "variable_files": "variable_files",
    "dependencies": "dependencies",
}
_FLOWIR_WORDS = ("platform", "manifest")


def front_end_of(workflow: object) -> str:
    if isinstance(workflow, type) and issubclass(workflow, Step):
        return "steps"
    if isinstance(workflow, str | os.PathLike) and (source := _path(workflow)):
        return front_end_for(Request(source=source, cwd=os.getcwd()))
    fix = "Give a subclass of Step, as in submit(Main, n=3), or the path of a Python file or FlowIR package."
    raise InputError(Problem(f"{workflow!r} is not a workflow.", fix))


def request_for(
    front_end: str,
    workflow: Workflow | None,
    values: Values,
    keywords: Mapping[str, Any],
    updated: Manifest | None = None,
) -> tuple[Request, RunOptions, Bundle | None]:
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
        settings, bundle = {name: _text(name, value, front_end) for name, value in rest.items()}, None
    source = "" if workflow is None or isinstance(workflow, type) else _path(workflow)
    return (
        Request(source=source, cwd=os.getcwd(), settings=settings, **files),
        run_options(chosen, bool(updated)),
        bundle,
    )


def run_options(given: Mapping[str, object], resuming: bool) -> RunOptions:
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
    for name, least in _LEAST.items():
        if name in plain and getattr(options, name) < least:
            raise InputError(Problem(f"must be at least {least}.", where=name))
    return options


def _refuse_inside_a_workflow() -> None:
    """Every worker imports the workflow's files, and each would start a run of its own."""
    if (code := active_code()) and (code.importing or code.root):
        fix = 'Put it under `if __name__ == "__main__":`. In a step, call other steps.'
        raise InputError(Problem("a workflow cannot start a run with hpcflow.submit.", fix))


def _flowir_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Take them out of `keywords`."""
    options: dict[str, Any] = {name: _path(keywords.pop(name)) for name in _FLOWIR_WORDS if name in keywords}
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


def _text(name: str, value: object, front_end: str) -> str:
    """A value as it would be given to --set."""
    if front_end == "flowir" and isinstance(value, list | tuple):
        return " ".join(_text(name, item, front_end) for item in value)
    if isinstance(value, str | float):
        return str(value)
    if (text := as_json(value)) == NULL and value is not None:
        fix = "Give text, a number, a path, or a list or dict of those."
        raise InputError(Problem(f"a variable cannot be a {type(value).__name__}.", fix, name))
    plain = msgspec.json.decode(text)
    return plain if isinstance(plain, str) else bytes(text).decode()
