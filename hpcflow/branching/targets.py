"""Finding the function that a node names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hpcflow.branching.members import GENERATES
from hpcflow.branching.mistakes import Invalid, Mistake, users
from hpcflow.branching.nodes import Target
from hpcflow.pytask.importing import active_code, working_in
from hpcflow.util.errors import InputError, did_you_mean

TASKS = "tasks"
DEFINE = "define"


def define(obj: object) -> object:
    return obj


def is_users_own(name: str) -> bool:
    """Whether the name leads into the copied code. An installed package is imported only by its tasks."""
    code = active_code()
    top = name.replace(":", ".").partition(".")[0]
    if top == name or not code:
        return True
    starts = tuple(f"{root}/{top}{end}" for root in code.sources.roots for end in ("/", ".py"))
    return any(path.startswith(starts) for path in code.sources.files)


def find_target(name: str) -> Callable[..., Any]:
    if name == DEFINE:
        return define
    module_name, _, path = name.rpartition(":" if ":" in name else ".")
    module_name = module_name or TASKS
    try:
        found = sys.modules.get(module_name) or users(_imported, module_name)
    except InputError as error:
        raise Invalid(*error.problems) from None
    if found is None:
        cause = f"the target {name!r} was not found: there is no module {module_name!r}."
        fix = "Install it, or put it beside the workflow file."
        if path == name:
            fix = "Define the function in tasks.py beside the workflow file, or pass the function itself."
        raise Mistake(cause, fix)
    for attribute in path.split("."):
        if not callable(getattr(found, attribute, None)):
            known = (key for key in dir(found) if callable(getattr(found, key, None)))
            home = "tasks.py" if module_name == TASKS else module_name
            cause = f"the target {name!r} was not found: {home} has no function {attribute!r}."
            raise Mistake(
                cause, did_you_mean(attribute, known, "Define it there, or pass the function itself.")
            )
        found = getattr(found, attribute)
    function: Any = found
    return function  # type: ignore[no-any-return]


def _imported(module_name: str) -> object:
    code = active_code()
    try:
        with working_in(code.sources.cwd if code else "."):
            return import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            return None
        raise


def known_function(target: Target) -> Callable[..., Any] | None:
    """The target's function, unless finding it would import an installed package."""
    if not isinstance(target, str):
        return target
    return find_target(target) if is_users_own(target) else None


def check_role(function: object, label: str, as_generator: bool) -> None:
    if as_generator and not hasattr(function, GENERATES):
        fix = f"Put @tb.dynamical_workflow_generator_task above {label}."
        raise Mistake(f"its target {label!r} is not marked as a generator.", fix)
    if hasattr(function, GENERATES) and not as_generator:
        fix = "Use @tb.dynamical_workflow_generator({...}) in place of @tb.task."
        raise Mistake(f"its target {label!r} is a generator of tasks.", fix)
